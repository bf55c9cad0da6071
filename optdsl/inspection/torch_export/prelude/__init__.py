"""Helpers for exported modules, which copy the source of those that they use."""

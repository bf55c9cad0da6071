"""Passes that rewrite matrix products."""

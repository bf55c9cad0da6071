"""Adapters for the array libraries."""

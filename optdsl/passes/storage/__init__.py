"""Chooses how each state is stored under a `state_dtype`, and rewrites programs to match."""

"""Translates declarations to Python functions, and infers what their values can be."""

"""Resolves and checks the declarations of a syntax tree."""

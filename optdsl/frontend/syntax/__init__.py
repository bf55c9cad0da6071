"""Converts rule text into a syntax tree."""

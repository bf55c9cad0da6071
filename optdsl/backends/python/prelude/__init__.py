"""Numeric functions whose source text is copied into generated Python modules."""

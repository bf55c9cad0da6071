"""Repeats an eager step without walking its trees in Python."""

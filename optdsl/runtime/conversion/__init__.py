"""Converts the state of another rule, release or library into a state of the running rule."""

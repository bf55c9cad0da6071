"""Prints a rule, from its syntax tree, as a Python module that needs only PyTorch."""

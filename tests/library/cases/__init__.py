"""Modules of comparison cases, as `declarations.py` describes. See also `recordings/`."""

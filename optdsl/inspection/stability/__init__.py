"""Linearizes a rule at the minimum of a quadratic."""

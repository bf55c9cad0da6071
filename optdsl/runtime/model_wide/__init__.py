"""Checks global states across groups, and reads the values that a rule reports."""

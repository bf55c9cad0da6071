"""Diagnostics, exceptions and source locations, and their rendering as text."""

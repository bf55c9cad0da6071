"""Runs the plans that have extern calls or large temporaries."""

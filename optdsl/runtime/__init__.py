"""Runs compiled rules on trees of arrays. `Engine.run_step` is the entry point."""

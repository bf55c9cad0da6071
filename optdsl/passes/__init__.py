"""Optimization passes: pure functions from `Program` to `Program`."""

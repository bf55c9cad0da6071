"""Runs an update whose rule evaluates the model, through the caller's closure."""

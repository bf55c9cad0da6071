"""Lowers what concerns the whole model: global states, metrics, inputs and overrides."""

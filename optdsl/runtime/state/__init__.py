"""Optimizer state: its layout in memory, its storage formats and its checkpoints."""

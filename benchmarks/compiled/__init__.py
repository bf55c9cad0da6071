"""Measures `update` inside `mx.compile` against MLX's optimizers, on MLX's default device."""

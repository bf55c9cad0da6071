"""Replacements for `mlx.optimizers` and `mlx.nn.init` that run on optdsl's kernels."""

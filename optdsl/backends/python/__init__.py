"""The `numpy` and `mlx` backends, which generate readable Python source for an array library."""

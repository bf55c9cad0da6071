"""Tables of the names in MLX, PyTorch, optax and NumPy, and what each corresponds to here."""

"""The `cuda` backend on PyTorch's tensors."""

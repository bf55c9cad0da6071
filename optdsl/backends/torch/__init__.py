"""The `torch` backend: one PyTorch operation for each IR node, on any device and on DTensors."""

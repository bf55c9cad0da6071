"""Lowers the operations that create, reshape, join, sort, reduce and multiply tensors."""

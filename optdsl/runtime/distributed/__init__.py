"""Optimizer state that is sharded over the ranks of `mx.distributed`."""

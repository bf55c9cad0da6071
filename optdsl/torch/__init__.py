"""Runs optimizer rules in PyTorch."""

from optdsl.torch.optimizer import Optimizer

__all__ = ["Optimizer"]

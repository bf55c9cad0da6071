"""Races and searches over the arguments of optimizers."""

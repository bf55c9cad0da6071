"""The benchmark of the standard library against the optimizers that its rules come from."""

"""Candidates that optdsl is compared with. Each module imports its library on first use."""

"""Converts programs into plans: phases, fused kernels and temporaries."""

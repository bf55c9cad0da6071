"""Code generation that the C, Metal and CUDA emitters share."""

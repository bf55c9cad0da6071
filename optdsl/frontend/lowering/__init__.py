"""Lowers a checked rule to IR by inlining it, for given arguments and one parameter."""

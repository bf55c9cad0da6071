"""Records the intermediate values of optimizer updates."""

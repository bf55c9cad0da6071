"""Problems to optimize: the user's own, 2-D test functions and small neural networks."""

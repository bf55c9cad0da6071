"""A small parameter tree, and the comparison of two runs on it."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten


def create_tree(seed, dtype=mx.float32):
    generator = np.random.default_rng(seed)

    def sample_array(*shape):
        return mx.array(generator.standard_normal(shape), dtype)

    layer = {"weight": sample_array(5, 3), "bias": sample_array(5)}
    return {"layers": [layer, {"weight": sample_array(2, 4, 3)}], "scale": sample_array()}


def run_steps(optimizer, steps, parameters=None, dtype=mx.float32):
    """Return the parameters after the gradients of `steps`."""
    parameters = parameters or create_tree(0, dtype)
    for step in steps:
        parameters = optimizer.apply_gradients(create_tree(step + 1, dtype), parameters)
    return parameters


def describe_layout(tree):
    return {name: (array.shape, array.dtype) for name, array in tree_flatten(tree)}


def assert_trees_close(actual, expected):
    assert describe_layout(actual) == describe_layout(expected)
    actual_arrays = dict(tree_flatten(actual))
    for name, array in tree_flatten(expected):
        np.testing.assert_allclose(actual_arrays[name], array, rtol=2e-5, atol=2e-6, err_msg=name)

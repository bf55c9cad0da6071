"""The shapes and values of the matrix views, with batch axes and in each layout."""

import numpy as np
import pytest

import optdsl


def evaluate_expression(expression, x, **options):
    rule = optdsl.loads(f"transform view(g):\n    return {expression}").view
    return rule(backend="numpy", **options).transform({"w": x})[0]["w"]


@pytest.mark.parametrize(
    ("expression", "shape", "options", "expected"),
    [
        ("as_matrix(g)", (2, 3, 4), {}, (2, 12)),
        ("as_matrix(g)", (2, 3, 4), {"batch_axes": 1}, (2, 3, 4)),
        ("as_matrix(g)", (2, 3, 4, 2), {"batch_axes": 1}, (2, 3, 8)),
        ("as_matrix(g)", (3, 4), {"layout": "jax"}, (3, 4)),
        ("as_matrix(reshape(g, 2, 3, 4))", (6, 4), {}, (2, 3, 4)),
        ("as_matrices(g)", (5,), {}, (5, 1)),
        ("as_matrices(g)", (2, 3, 4, 5), {"layout": "jax"}, (5, 24)),
        ("as_matrices(g, 2)", (3, 4, 6), {"layout": "jax", "batch_axes": 1}, (3, 2, 3, 4)),
        ("eye_like(as_matrices(g))", (2, 3, 4), {"batch_axes": 1}, (3, 4)),
    ],
)
def test_view_has_expected_shape(expression, shape, options, expected):
    lengths = [f"length({expression}, {axis})" for axis in range(len(expected) - 2)]
    lengths += [f"rows({expression})", f"cols({expression})", f"len(shape({expression}))"]
    encoded = " + ".join(f"{length} * 100^{index}" for index, length in enumerate(lengths))
    actual = evaluate_expression(encoded, np.zeros(shape), **options).flat[0]
    assert actual == sum(x * 100**index for index, x in enumerate([*expected, len(expected)]))


@pytest.mark.parametrize(
    ("name", "layout", "axes"),
    [
        ("matrix_axes", "mlx", (1, 2, 3)),
        ("fan_in_axes", "mlx", (2, 3)),
        ("fan_out_axes", "mlx", (1, 2)),
        ("fan_out_axes", "torch", (1, 3)),
        ("fan_in_axes", "jax", (1, 2)),
    ],
)
def test_axis_list_reduces_within_each_matrix(name, layout, axes):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    actual = evaluate_expression(f"g - sum(g, axis = {name})", x, batch_axes=1, layout=layout)
    np.testing.assert_allclose(actual, x - x.sum(axes, keepdims=True))

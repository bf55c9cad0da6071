"""`Parameters.clip_grad_norm`, against the formula that PyTorch documents."""

import math

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from optdsl import Parameters
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import parametrize_backends
from tests.support.parameters import (
    concatenate_leaves,
    make_tree,
    make_vector,
    parametrize_libraries,
)


@parametrize_backends
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
def test_clip_grad_norm_matches_formula(config, p):
    params, grads = Parameters(make_tree(0, config), backend=config.backend), make_tree(1, config)
    expected_norm = np.linalg.norm(concatenate_leaves(grads).astype(np.float64), p)
    for max_norm in (0, 0.5, 1e3, math.inf):
        clipped, norm = params.clip_grad_norm(grads, max_norm, p)
        assert (norm.shape, norm.item()) == ((), pytest.approx(expected_norm, rel=1e-6))
        expected = concatenate_leaves(make_tree(1)) * min(1, max_norm / (expected_norm + 1e-6))
        np.testing.assert_allclose(concatenate_leaves(clipped), expected, rtol=2e-6)
    np.testing.assert_array_equal(concatenate_leaves(grads), concatenate_leaves(make_tree(1)))


@parametrize_libraries
def test_clip_grad_norm_covers_selected_parameters_with_gradients(config):
    parameters = Parameters({name: make_vector(config, 0) for name in "abcde"})
    grads = {
        "b": make_vector(config, 3),
        "c": None,
        "d": make_vector(config, 4),
        "e": make_vector(config, 12),
    }
    assert parameters.clip_grad_norm(grads, 1)[1].item() == pytest.approx(13)
    clipped, norm = parameters[:4].clip_grad_norm(grads, 1)
    assert (norm.item(), clipped.pop("c")) == (5, None)
    np.testing.assert_allclose(concatenate_leaves(clipped), [0.6, 0.8, 12], rtol=1e-6)
    assert parameters["e"].clip_grad_norm(grads, 1)[1].item() == 12
    assert parameters["a"].clip_grad_norm(grads, 1)[1].item() == 0


@parametrize_backends
@pytest.mark.parametrize(
    ("dtype", "value", "p"),
    [(np.float16, 6e4, 2), (ml_dtypes.bfloat16, 1e30, 2), (np.float32, 1e3, 40)],
)
def test_powers_do_not_overflow(config, dtype, value, p):
    grads = [make_vector(config, value, -value, dtype=dtype)]
    clipped, norm = Parameters(grads, backend=config.backend).clip_grad_norm(grads, 1, p)
    assert clipped[0].dtype == grads[0].dtype
    assert norm.item() == pytest.approx(float(dtype(value)) * 2 ** (1 / p), rel=1e-6)
    np.testing.assert_allclose(
        concatenate_leaves(clipped).astype(float), np.array([1, -1]) / 2 ** (1 / p), 4e-3
    )


@parametrize_libraries
def test_norms_are_summed_in_float32_across_arrays(config):
    grads = [make_vector(config, 1, dtype=ml_dtypes.bfloat16) for _ in range(1024)]
    assert Parameters(grads).clip_grad_norm(grads, 1)[1].item() == 32


@parametrize_backends
@pytest.mark.parametrize("p", [2, "inf"])
@pytest.mark.parametrize(
    ("values", "norm", "expected"),
    [
        ((0, 0), 0, [0, 0]),
        ((math.nan, 1), math.nan, [math.nan, math.nan]),
        ((math.inf, 1), math.inf, [math.nan, 0]),
    ],
)
def test_zero_and_nonfinite_norms(config, p, values, norm, expected):
    grads = [make_vector(config, value) for value in values]
    clipped, actual_norm = Parameters(grads, backend=config.backend).clip_grad_norm(grads, 1, p)
    np.testing.assert_array_equal(
        [actual_norm.item(), *concatenate_leaves(clipped)], [norm, *expected]
    )


def test_compiled_clip_handles_tensors_unsorted_by_size():
    """MLX can drop a node when it merges each parameter's copy of the same arithmetic."""
    grads = [mx.ones(size) for size in (4, 3, 2)]
    parameters = Parameters(grads)
    clipped = mx.compile(lambda grads: parameters.clip_grad_norm(grads, 1.5)[0])(grads)
    assert_allclose(mx.concatenate(clipped), 0.5)

"""Sums stay accurate over many elements, and reductions propagate NaN."""

import numpy as np
import pytest

from tests.emulator import HAS_METAL
from tests.support.backend_configs import parametrize_backends, to_numpy
from tests.support.programs import build_optimizer


@parametrize_backends
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_long_sums_are_accurate(config, axis):
    # The emulator checks each access, and is too slow for more elements.
    is_emulated = config.backend == "metal" and not HAS_METAL
    element_count = 2_000_000 if is_emulated else 100_000_000 if axis is None else 20_000_000
    shape = {None: (element_count,), 0: (element_count // 40, 40), 1: (4, element_count // 4)}[axis]
    reduction = "sum(grad)" if axis is None else f"sum(grad, axis = {axis})"
    optimizer = build_optimizer(f"state s = 0\ns = {reduction}\nevaluate s", backend=config.backend)
    grads = config.copy_arrays({"w": np.full(shape, 0.1, np.float32)})
    optimizer.apply_gradients(grads, grads)
    state = to_numpy(optimizer.state_dict())
    expected = float(np.float32(0.1)) * (element_count if axis is None else shape[axis])
    np.testing.assert_allclose(state["w@s" if axis is None else "w:s"], expected, rtol=3e-6)


@parametrize_backends
@pytest.mark.parametrize("function", ["sum", "amax", "amin", "global_max", "global_sum"])
@pytest.mark.parametrize("nan_index", [0, 37, 16999])
def test_reductions_propagate_nan(config, function, nan_index):
    grad = np.ones(17000, np.float32)
    grad[nan_index] = np.nan
    optimizer = build_optimizer(f"param = {function}(grad)", backend=config.backend)
    actual = config.make_step_function(optimizer)({"w": np.zeros_like(grad)}, {"w": grad})
    assert np.isnan(actual["w"]).all()


@parametrize_backends
@pytest.mark.parametrize("shape", [(3, 5, 7, 2), (2, 300, 3, 130), (70, 1, 2100, 2), (1, 1, 9, 1)])
def test_reductions_over_all_axes_in_one_rule_match_numpy(config, shape):
    terms = [
        "amax(grad, axis = 0)",
        "sum(grad, axis = 1)",
        "amin(grad, axis = 2)",
        "mean(grad, axis = 3)",
    ]
    optimizer = build_optimizer(f"param = {' + '.join(terms)}", backend=config.backend)
    grad = np.random.default_rng(0).standard_normal(shape, np.float32)
    functions = (np.max, np.sum, np.min, np.mean)
    expected = sum(
        function(grad.astype(float), axis, keepdims=True) for axis, function in enumerate(functions)
    )
    actual = config.make_step_function(optimizer)({"w": grad}, {"w": grad})
    np.testing.assert_allclose(actual["w"], expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("column_count", [2, 3, 8, 12, 17, 43, 64, 65, 128, 130, 2051])
def test_row_and_column_reductions_match_numpy_for_any_row_length(column_count, dtype):
    body = """
by_row = sum(grad, axis = -1) + amax(grad, axis = -1)
by_column = sum(grad, axis = -2) - amin(grad, axis = -2)
param = by_row * grad + by_column + sum(by_row * by_column * grad) + uniform()
"""
    rng = np.random.default_rng(0)
    shapes = [(2, column_count), (40_003 // column_count, column_count), (3, 67, column_count)]
    # Small integers, whose sums are exact in any order.
    grads = [rng.integers(-1, 2, shape).astype(dtype) for shape in shapes]
    actual, expected = (
        build_optimizer(body, backend=backend, seed=0).apply_gradients(grads, grads)
        for backend in ("native", "numpy")
    )
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_many_random_samples_match_numpy_bitwise():
    grads = [np.zeros(size, np.float32) for size in (1, 127, 16_500)]
    actual, expected = (
        build_optimizer(
            "repeat 11:\n    param += uniform()", backend=backend, seed=0
        ).apply_gradients(grads, grads)
        for backend in ("native", "numpy")
    )
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair)

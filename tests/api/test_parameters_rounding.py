"""`Parameters.lerp` on 16-bit and infinite weights."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from optdsl import Parameters, std
from optdsl.api import rounding_counter
from tests.support.backend_configs import to_mlx, to_numpy

parametrize_dtypes = pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])


def make_trees(dtype, size):
    return {"w": np.full(size, 1, dtype)}, {"w": np.full(size, 1.25, dtype)}


def assert_mean_follows_formula(average, weight, call_count, tolerance):
    actual = to_numpy(average)["w"].astype(np.float64).mean()
    assert actual == pytest.approx(1.25 - 0.25 * (1 - weight) ** call_count, abs=tolerance)


@parametrize_dtypes
@pytest.mark.parametrize("convert", [dict, to_mlx], ids=["numpy", "mlx"])
def test_small_weight_moves_average(dtype, convert):
    average, other = map(convert, make_trees(dtype, 1024))
    parameters = Parameters(average)
    for _ in range(3000):
        parameters.lerp(0.001, other)
    assert_mean_follows_formula(average, 0.001, 3000, 0.002)


def test_new_object_for_each_call_moves_average():
    average, other = make_trees(ml_dtypes.bfloat16, 1024)
    for _ in range(100):
        Parameters(average, backend="numpy").lerp(0.01, other)
    assert_mean_follows_formula(average, 0.01, 100, 0.004)


def run_compiled_lerp(size, weight, call_count, shapeless=False):
    average, other = map(to_mlx, make_trees(ml_dtypes.bfloat16, size))
    parameters = Parameters(average)
    run_step = mx.compile(
        lambda other: parameters.lerp(weight, other), average, average, shapeless=shapeless
    )
    for _ in range(call_count):
        run_step(other)
        mx.eval(average)
    return average


@pytest.mark.parametrize("shapeless", [False, True])
def test_compiled_average_moves_after_calls_that_change_nothing(shapeless):
    # Most of these calls change none of the 8 elements.
    assert_mean_follows_formula(run_compiled_lerp(8, 0.001, 3000, shapeless), 0.001, 3000, 0.016)


def test_compiled_average_moves_without_call_counter(monkeypatch):
    monkeypatch.setattr(rounding_counter, "load_call_counter", lambda: None)
    assert_mean_follows_formula(run_compiled_lerp(1024, 0.01, 100), 0.01, 100, 0.004)


@parametrize_dtypes
def test_end_points_and_equal_operands_are_exact(dtype):
    first, second = np.random.default_rng(0).standard_normal((2, 256), np.float32)
    first[0], second[1] = -np.inf, np.inf
    average = {"w": first.astype(dtype)}
    parameters = Parameters(average, backend="numpy")
    parameters.lerp(0, {"w": second})
    parameters.lerp(0.3, {"w": first.astype(dtype)})
    np.testing.assert_array_equal(average["w"], first.astype(dtype))
    parameters.lerp(1, {"w": second})
    np.testing.assert_array_equal(average["w"], second.astype(dtype))


@pytest.mark.parametrize("weight", [0.25, 0.75])
def test_infinite_weights_follow_formula(weight):
    first, second = np.float32([[-np.inf, -np.inf, 1, 1, 3e38], [-np.inf, 1, -np.inf, 2, -3e38]])
    expected = (1 - weight) * first + weight * second
    Parameters([first], backend="numpy").lerp(weight, [second])
    np.testing.assert_allclose(first, expected, rtol=1e-6)


def test_bfloat16_state_of_transform_does_not_stall():
    transform, state = std.scale_by_rms(0.999, state_dtype="bfloat16", backend="numpy"), None
    for _ in range(600):
        result, state = transform.transform({"w": np.ones(256, np.float32)}, state)
    assert result["w"].mean() == pytest.approx((1 - 0.999**600) ** -0.5, rel=0.005)

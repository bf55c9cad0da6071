"""Updates compute in float32, round once and preserve the parameter's dtype."""

import numpy as np
from ml_dtypes import bfloat16

from optdsl import std
from tests.support.assertions import assert_allclose, make_float32
from tests.support.backend_configs import parametrize_configs
from tests.support.training_run import TrainingRun

# Stochastic rounding is unbiased. Each tolerance is about four standard errors.
ELEMENT_COUNT = 256


def make_filled_array(value, dtype):
    return np.full(ELEMENT_COUNT, value, dtype)


def compute_mean(array):
    return array.astype(np.float64).mean()


@parametrize_configs
def test_eps_and_small_squares_do_not_underflow_float16(config):
    grad = np.repeat([0, 1e-3], ELEMENT_COUNT // 2).astype(np.float16)
    unchanged, updated = np.split(
        TrainingRun(config, std.adamw, make_filled_array(1, np.float16), weight_decay=0)(grad), 2
    )
    assert_allclose(unchanged, 1, 0, 0)
    assert_allclose(compute_mean(updated), 0.999, 0, 4e-5)


@parametrize_configs
def test_second_moment_is_not_stored_in_float16(config):
    assert_allclose(
        compute_mean(
            TrainingRun(config, std.adamw, make_filled_array(0, np.float16), weight_decay=0)(
                1e-3, 100
            )
        ),
        -0.1,
        0,
        1e-4,
    )


@parametrize_configs
def test_squared_gradient_does_not_overflow_float16(config):
    run = TrainingRun(config, std.adamw, make_filled_array(1, np.float16), weight_decay=0)
    first = run(300)
    assert_allclose(run.get_state("v"), 90)
    assert_allclose(compute_mean(first) - compute_mean(run(300, 5)), 5e-3, 0.05)


@parametrize_configs
def test_bfloat16_accumulates_small_steps(config):
    assert_allclose(
        compute_mean(TrainingRun(config, std.sgd, make_filled_array(1, bfloat16), 1e-3)(1, 100)),
        0.9,
        0,
        0.005,
    )


@parametrize_configs
def test_bfloat16_accumulates_weight_decay(config):
    run = TrainingRun(config, std.adamw, make_filled_array(1, bfloat16), 1e-3, weight_decay=0.1)
    assert_allclose(compute_mean(run(0, 1000)), (1 - 1e-4) ** 1000, 0, 0.005)


@parametrize_configs
def test_moments_of_bfloat16_parameters_converge(config):
    run = TrainingRun(config, std.adamw, np.ones(8, bfloat16))
    run(1, 2000)
    assert_allclose(run.get_state("v"), 0.865, 1e-3)
    run(0, 1000)
    assert_allclose(run.get_state("v"), 0.318, 1e-3)


@parametrize_configs
def test_bias_correction_avoids_cancellation(config):
    assert_allclose(
        TrainingRun(config, std.adamw, make_float32(0, 0), 1, beta2=0.99999)(1), -1, 1e-6
    )


@parametrize_configs
def test_wider_gradient_and_learning_rate_preserve_parameter_dtype(config):
    run = TrainingRun(config, std.sgd, make_filled_array(1, bfloat16), np.float64(0.25))
    actual = run(make_filled_array(1, np.float32), 2)
    assert actual.dtype == bfloat16
    assert_allclose(actual, 0.5, 0, 0)

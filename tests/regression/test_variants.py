"""Where one name denotes several algorithms, the library follows the paper and PyTorch."""

import numpy as np
import pytest

from optdsl import std
from tests.support.assertions import assert_allclose, make_float32
from tests.support.backend_configs import parametrize_configs
from tests.support.training_run import TrainingRun


@parametrize_configs
@pytest.mark.parametrize("name", ["adam", "adamax"])
def test_bias_correction_is_enabled_by_default(config, name):
    assert_allclose(TrainingRun(config, std[name], make_float32(0, 0), 0.1)(1), -0.1)


@parametrize_configs
def test_sgd_first_step_is_not_dampened(config):
    assert_allclose(
        TrainingRun(config, std.sgd, make_float32(0, 0), 0.1, momentum=0.9, dampening=0.5)(1), -0.1
    )


@parametrize_configs
@pytest.mark.parametrize("name", ["muon", "lion"])
def test_weight_decay_is_outside_sign_and_orthogonalization(config, name):
    assert_allclose(
        TrainingRun(config, std[name], np.eye(3, dtype="f"), 0.1, weight_decay=0.01)(0),
        0.999 * np.eye(3),
    )


@parametrize_configs
def test_weight_decay_precedes_update(config):
    assert_allclose(
        TrainingRun(config, std.adamw, make_float32(1, 1), 0.1, weight_decay=0.1)(1), 0.89
    )


@parametrize_configs
def test_muon_flattens_convolution_kernel_to_matrix(config):
    grad = np.random.default_rng(0).normal(size=(64, 9)).astype("f")
    u, s, vt = np.linalg.svd(grad / np.linalg.norm(grad), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    grads = [grad, grad.reshape(64, 3, 3, 1)]
    for actual in TrainingRun(config, std.muon, [0 * gradient for gradient in grads], 1)(grads):
        assert_allclose(actual.reshape(64, 9), -np.sqrt(64 / 9) * (u * s) @ vt, 0, 1e-4)


@parametrize_configs
def test_adopt_divides_by_previous_second_moment(config):
    run = TrainingRun(config, std.adopt, make_float32(0, 0), 1, beta2=0.5)
    assert_allclose(run(4), 0)
    assert_allclose(run(2), -0.1 * 2 / 4)


@parametrize_configs
def test_schedule_free_has_training_and_evaluation_parameters(config):
    run = TrainingRun(config, std.schedule_free_sgd, make_float32(0, 0), 0.1, momentum=0.9)
    assert_allclose(run(1, 3), -0.21)
    assert_allclose(run.get_evaluation_parameters(), -0.20)

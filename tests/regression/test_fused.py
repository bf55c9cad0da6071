"""Known failure modes of generated kernels."""

import numpy as np
from ml_dtypes import bfloat16

import optdsl
from optdsl import std
from tests.support.assertions import (
    assert_allclose,
    make_float32,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.backend_configs import parametrize_configs
from tests.support.training_run import TrainingRun

RULES = optdsl.loads("optimizer thirds():\n    param = grad * (1 / 3)\n")


@parametrize_configs
def test_kernel_handles_sizes_around_vector_widths(config):
    params = [np.ones(width + extra, bfloat16) for width in (8, 16, 32, 64) for extra in (-1, 0, 1)]
    assert_allclose(np.concatenate(TrainingRun(config, std.sgd, params, 0.5)(1)), 0.5, 0, 0)


@parametrize_configs
def test_kernel_reads_transposed_gradient(config):
    run = TrainingRun(config, std.sgd, np.zeros((2, 3), "f"), 1)
    assert_allclose(
        run.run_steps(config.copy_arrays(np.arange(6, dtype="f").reshape(3, 2)).T),
        [[0, -2, -4], [-1, -3, -5]],
    )


@parametrize_configs
def test_constants_round_trip_exactly(config):
    assert snapshot_bytes(
        TrainingRun(config, RULES.thirds, make_float32(0, 0))(1)
    ) == snapshot_bytes(make_float32(1 / 3, 1 / 3))


@parametrize_configs
def test_one_step_updates_100_parameters(config):
    grads = [make_float32(index - 49.5, 1) for index in range(100)]
    actual = TrainingRun(config, std.adamw, [make_float32(index, 1) for index in range(100)], 0.1)(
        grads
    )
    assert_allclose(actual, run_reference_adamw([[index, 1] for index in range(100)], [grads], 0.1))


@parametrize_configs
def test_sgd_without_momentum_has_no_tensor_state(config):
    run = TrainingRun(config, std.sgd, np.ones(1000, "f"))
    run(1)
    assert sum(len(data) for _, _, data in snapshot_bytes(run.optimizer.state).values()) < 100

"""Clipping, accumulation and non-finite gradients."""

import gc
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
from ml_dtypes import bfloat16

from optdsl import std
from tests.support.assertions import (
    assert_allclose,
    make_float32,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.backend_configs import parametrize_configs
from tests.support.training_run import TrainingRun


@parametrize_configs
def test_norms_are_summed_in_float32_across_arrays(config):
    run = TrainingRun(
        config, std.clipped, [np.zeros(1, bfloat16)] * 1024, std.sgd(1), rounding="nearest"
    )
    assert_allclose(np.stack(run(1)), -1 / 32, 0, 0)


@parametrize_configs
def test_norm_of_float16_does_not_overflow(config):
    assert_allclose(
        TrainingRun(config, std.clipped, np.zeros(2, np.float16), std.sgd(1))(6e4),
        -(0.5**0.5),
        1e-3,
    )


@parametrize_configs
def test_gradients_accumulate_in_float32(config):
    assert_allclose(
        TrainingRun(config, std.accumulate, np.zeros(2, bfloat16), std.sgd(1), k=512)(1, 512),
        -1,
        0,
        0,
    )


@parametrize_configs
def test_clipping_applies_after_averaging(config):
    run = TrainingRun(
        config, std.accumulate, make_float32(0), std.clipped(std.sgd(1), max_norm=1), k=2
    )
    assert_allclose(run(10), 0)
    assert_allclose(run(-8), -1)


@parametrize_configs
def test_accumulation_memory_is_independent_of_batch_count(config):
    size = 1 << 14
    optimizer = std.accumulate(std.sgd(1), k=1000, backend=config.backend)
    library = mx if config.library == "mlx" else np
    params = config.copy_arrays([np.zeros(size, "f")])

    def update(grad):
        optimizer.update(params, [grad])

    state = [params, optimizer.state]
    update = mx.compile(update, inputs=state, outputs=state) if config.compiled else update

    def measure_peak_memory(batch_count):
        gc.collect()
        mx.reset_peak_memory()
        tracemalloc.start()
        for index in range(batch_count):
            update(library.full(size, index, library.float32))
            # As in an MLX loop. Evaluating the weights alone must suffice outside a trace.
            if config.library == "mlx":
                mx.eval(state if config.compiled else params)
        host_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return mx.get_peak_memory() if config.library == "mlx" else host_peak

    measure_peak_memory(3)
    assert measure_peak_memory(100) < measure_peak_memory(2) + 2 * size * 4


@parametrize_configs
def test_lion_propagates_nan(config):
    run = TrainingRun(config, std.lion, np.ones((3, 3), "f"))
    run(np.nan)
    assert np.isnan(run(1)).all()


@parametrize_configs
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_skipped_step_preserves_parameters_and_state(config, nonfinite_value):
    run = TrainingRun(
        config, std.skip_nonfinite, [make_float32(1, 1), make_float32(1, 1)], std.adamw(0.1)
    )

    def take_snapshot():
        inner = {key: x for key, x in run.optimizer.state_dict().items() if "inner" in key}
        assert inner
        return snapshot_bytes([run.params, inner])

    run(1)
    before = take_snapshot()
    run([make_float32(1, 1), make_float32(1, nonfinite_value)])
    assert take_snapshot() == before
    assert_allclose(run(-2), run_reference_adamw(1, [1, -2], 0.1))

"""Schedules, parameter groups and compiled steps."""

import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.assertions import (
    assert_allclose,
    assert_rejected,
    make_float32,
    run_reference_adamw,
)
from tests.support.backend_configs import parametrize_configs
from tests.support.training_run import TrainingRun

ZEROS = make_float32(0, 0)
RULES = optdsl.loads("schedule delayed(t):\n    return 0.1 * max(t - 5, 0)\n")


@parametrize_configs
@pytest.mark.parametrize("schedule", [RULES.delayed(), lambda t: 0.05 * (t - 5 + abs(t - 5))])
def test_step_counter_is_signed(config, schedule):
    run = TrainingRun(config, std.sgd, ZEROS, schedule)
    assert_allclose(run(1, 6), 0)
    assert_allclose(run(1), -0.1)


@parametrize_configs
def test_schedule_may_return_python_float(config):
    assert_allclose(TrainingRun(config, std.sgd, ZEROS, lambda step: 0.1)(1, 3), -0.3)


@parametrize_configs
def test_learning_rate_is_not_captured_as_constant(config):
    assert_allclose(TrainingRun(config, std.sgd, ZEROS, lambda step: 0.5 * step)(1, 3), -1.5)
    run = TrainingRun(config, std.sgd, ZEROS, 0.1)
    run(1)
    run.optimizer.learning_rate = 1
    assert_allclose(run(1), -1.1)


@parametrize_configs
def test_new_weight_decay_and_loaded_state_take_effect(config):
    run = TrainingRun(config, std.adamw, ZEROS + 1, 0.1, weight_decay=0)
    initial_state = run.optimizer.state_dict()
    before = run(0, 3)
    run.optimizer.weight_decay = 0.5
    assert_allclose(run(0), 0.95 * before)
    run.optimizer.load_state_dict(initial_state)
    assert run.optimizer.weight_decay == 0
    run.optimizer.weight_decay = 0.5
    before, saved = run(1), run.optimizer.state_dict()
    assert_allclose(before, run_reference_adamw(0.95, [1], 0.1, 0.5))
    later = run(-5, 3)
    run.optimizer.load_state_dict(saved)
    # With the saved moments, a second gradient of 1 gives a direction of 1.
    assert_allclose(run(1), 0.95 * later - 0.1)


@parametrize_configs
def test_parameter_group_keeps_its_learning_rate(config):
    run = TrainingRun(
        config, std.sgd, {"w": ZEROS, "b": ZEROS}, 0.02, param_groups={"b": {"lr": 0.001}}
    )
    run(1, 2)
    run.optimizer.learning_rate = 0.01
    actual = run(1)
    assert_allclose(actual["w"], -0.05)
    assert_allclose(actual["b"], -0.003)


@parametrize_configs
def test_wrapped_schedule_counts_updates_not_batches(config):
    run = TrainingRun(config, std.accumulate, ZEROS, std.sgd(std.linear(0, 1, 100)), k=4)
    assert_allclose(run(1, 400), -np.arange(100).sum() / 100)
    assert_allclose(run.optimizer.learning_rate, 0.99)
    run(1, 4)
    assert_allclose(run.optimizer.learning_rate, 1)


@parametrize_configs
def test_schedule_stays_finite_at_and_after_last_step(config):
    run = TrainingRun(config, std.sgd, ZEROS, std.warmup_cosine(1, 10, warmup=10))
    assert_allclose(run(1, 10), -4.5)
    assert np.isfinite(run(1, 2)).all()
    run = TrainingRun(config, std.sgd, ZEROS, std.cosine(1, 10, floor=0.1))
    before = run(1, 20)
    assert_allclose(run(1) - before, -0.1, 1e-4)


@parametrize_configs
def test_constant_learning_rate_replaces_schedule(config):
    run = TrainingRun(config, std.sgd, ZEROS, lambda step: 0.1)
    run(1, 2)
    run.optimizer.learning_rate = 1
    assert_allclose(run(1, 2), -2.2)


@parametrize_configs
def test_adafactor_uses_learning_rate(config):
    assert_allclose(TrainingRun(config, std.adafactor, ZEROS + 1, 0.25)(1), 0.75)


@pytest.mark.parametrize(
    ("make_optimizer", "name", "value"),
    [
        (std.sgd, "lr", -0.1),
        (std.adam, "beta1", 1.5),
        (lambda **arguments: std.ema(std.sgd(), **arguments), "decay", 1.5),
    ],
)
def test_out_of_range_values_are_rejected(make_optimizer, name, value):
    with assert_rejected(name):
        make_optimizer(**{name: value})
    optimizer = make_optimizer()
    for _ in range(2):
        with assert_rejected(name, optimizer):
            optimizer.hyper[name] = value
        optimizer.apply_gradients(ZEROS, ZEROS)

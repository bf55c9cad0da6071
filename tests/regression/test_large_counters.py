"""Arithmetic on counters gives the host's results up to 2^31 on backends with float32 scalars."""

import math

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.arrays.mlx_adapter import MlxAdapter
from optdsl.runtime.state.tree import SCALARS
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import BACKENDS, GPU_BACKENDS, make_config_mark
from tests.support.programs import build_optimizer, emit_optimizer_source

PERIODS = [1, 3, 7, 2.5, 1000, 2**24 - 1, 2**24 + 1, 10**9 + 7]
FORMULAS = {
    "t % k": lambda t, k: t % k,
    "(t - 1000) % k == 0": lambda t, k: (t - 1000) % k == 0,
    "(3 * t) % 7": lambda t, k: 3 * t % 7,
    "floor(t / k) % 2": lambda t, k: t // k % 2,
    "ceil(t / k) % 5": lambda t, k: np.ceil(t / k) % 5,
    "round(t / 2) % 4": lambda t, k: np.round(t / 2) % 4,
    "t / k >= 1": lambda t, k: t >= k,
    "t > k": lambda t, k: t > k,
    "t == 16777217": lambda t, k: t == 16777217,
    "abs(k - t)": lambda t, k: abs(k - t),
    "max(t, k) % 3 + min(t, k) % 3": lambda t, k: np.maximum(t, k) % 3 + np.minimum(t, k) % 3,
    "t % (k * inf) - floor(t / (k * inf))": lambda t, k: t,
    "(-1)^t": lambda t, k: 1 - t % 2 * 2,
    "cos(t * 0.1)": lambda t, k: np.cos(t * 0.1),
}


@pytest.fixture
def float32_device(monkeypatch):
    """Make schedules avoid float64, as they do on a GPU."""
    monkeypatch.setattr(MlxAdapter, "get_device", lambda self: "metal")


def list_steps(*centers):
    steps = np.add.outer(np.array(centers, np.int64), np.arange(-3, 4)).ravel()
    return steps[(steps >= 0) & (steps < 2**31)]


@pytest.mark.parametrize("expression", FORMULAS)
def test_schedule_matches_integer_formula(expression, float32_device):
    rules = optdsl.loads(f"schedule formula(t, k):\n    require k > 0\n    return {expression}\n")
    random_steps = np.random.default_rng(0).integers(0, 2**31, 50)
    for period in PERIODS:
        multiples = np.array([1, 2, 2**30 // period, (2**31 - 1) // period]) * period
        steps = list_steps(0, 128, 1000, 2**24, 2**31, *multiples, *random_steps)
        actual = rules.formula(period)(mx.array(steps, mx.int32))
        assert_allclose(actual, FORMULAS[expression](steps, period), 2e-7, 3e-5)


@pytest.mark.parametrize(("length", "multiplier"), [(10, 3), (1, 2), (7, 1.5), (10**6, 1.01)])
def test_cosine_restarts_restarts_on_time(length, multiplier, float32_device):
    starts = np.cumsum([0, *(length * float(multiplier) ** np.arange(320))])
    steps = list_steps(*starts[starts < 2**31], *(starts[starts < 2**31] * 1.003), 2**31)
    cycles = np.searchsorted(starts, steps + 0.01, "right") - 1
    progress = np.maximum(steps - starts[cycles], 0) / np.diff(starts)[cycles]
    expected = (1 + np.cos(math.pi * progress)) / 2
    schedule = std.cosine_restarts(1, length, multiplier=multiplier)
    assert_allclose(schedule(steps), expected, 0, 1e-9)
    assert_allclose(schedule(mx.array(steps, mx.int32)), expected, 0, 1e-6)


def test_compiled_schedule_resolves_single_steps():
    steps = list_steps(2**30 + 1)
    schedule = mx.compile(std.linear(0, 1, 2, delay=2**30 + 1).__call__)
    assert_allclose(schedule(mx.array(steps, mx.int32)), [0, 0, 0, 0, 0.5, 1, 1])
    restarts = std.cosine_restarts(1, 10, multiplier=3)
    assert_allclose(restarts(mx.array([885_729, 885_730])), [0, 1])


def run_from_step(config, start):
    body = "param = (1 if step % k == 0 else 0) + uniform() / 2 + 0 * grad"
    optimizer = build_optimizer(body, "k = 4", backend=config.backend, seed=0)
    step, params = config.make_step_function(optimizer), {"w": np.ones(2, np.float32)}
    step(params, params)
    state = optimizer.state
    state["step"] = state["step"] + (start - 1)
    state[SCALARS]["step"] = state[SCALARS]["step"] + (start - 1)
    return np.array([step(params, params)["w"] for _ in range(5)])


@make_config_mark([BACKENDS[2], *GPU_BACKENDS])
def test_condition_and_random_numbers_match_host(config):
    for start in (2**24 - 2, 2**31 - 10):
        actual = run_from_step(config, start)
        assert np.floor(actual[:, 0]).tolist() == [0, 1, 0, 0, 0]
        assert_allclose(actual, run_from_step(BACKENDS[0], start))


def test_smooth_uses_of_counter_stay_in_float32():
    for optimizer in (std.adamw(), std.sgd(momentum=0.9), std.adafactor(), std.radam()):
        assert "split_count" not in emit_optimizer_source(optimizer, "mlx")

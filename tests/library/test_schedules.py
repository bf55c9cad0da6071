"""The standard schedules, against MLX's and against the formulas of PyTorch and the papers."""

import copy
import math
import pickle
from itertools import pairwise

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest

import optdsl
from optdsl import join_schedules, std
from optdsl.arrays.mlx_adapter import MlxAdapter
from tests.support.backend_configs import parametrize_configs

STEPS = list(range(130))


def interpolate_cosine(start, end, progress):
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


def interpolate_linear(start, end, progress):
    return start + (end - start) * min(max(progress, 0), 1)


def compute_restarts(t, length, multiplier):
    while t >= length:
        t, length = t - length, length * multiplier
    return interpolate_cosine(2, 0.1, t / length)


def compute_one_cycle(t, curve, *breakpoints):
    """Evaluate PyTorch's `OneCycleLR`, which interpolates between (step, rate) breakpoints."""
    for (start_step, start), (end_step, end) in pairwise(breakpoints):
        if t <= end_step:
            return curve(start, end, (t - start_step) / (end_step - start_step))
    return breakpoints[-1][1]


def compute_stable_decay(t, decay_function):
    return (
        2 * t / 10
        if t < 10
        else 0.1 + 1.9 * decay_function(interpolate_linear(0, 1, (t - 80) / 20))
    )


CASES = [
    (std.constant_schedule, (0.1,), lambda t: 0.1),
    (std.linear, (1, 0.1, 50), lambda t: interpolate_linear(1, 0.1, t / 50)),
    (std.linear, (0, 1, 50, 20), lambda t: interpolate_linear(0, 1, (t - 20) / 50)),
    (std.linear, (0, 1, 0, 20), lambda t: float(t >= 20)),
    (std.polynomial, (1, 0.1, 50, 2.5), lambda t: 0.1 + 0.9 * max(1 - t / 50, 0) ** 2.5),
    (std.exponential, (2, 0.97), lambda t: 2 * 0.97**t),
    (std.exponential, (2, 0.5, 30), lambda t: 2 * 0.5 ** (t / 30)),
    (std.step_decay, (1, 400, 2), lambda t: 2.0 ** (t // 400)),
    (std.step_decay, (2, 41), lambda t: 2 * 0.1 ** (t // 41)),
    (std.cosine, (2, 10, 0.1), lambda t: interpolate_cosine(2, 0.1, t / 10)),
    (std.cosine_restarts, (2, 7, 0.1), lambda t: compute_restarts(t, 7, 1)),
    (std.cosine_restarts, (2, 7, 0.1, 2), lambda t: compute_restarts(t, 7, 2)),
    (std.cosine_restarts, (2, 1, 0.1, 3), lambda t: compute_restarts(t, 1, 3)),
    (std.inverse_sqrt, (2, 16), lambda t: t and 2 * 16**0.5 * min(t**-0.5, t * 16**-1.5)),
    (std.inverse_sqrt, (2,), lambda t: 2 / math.sqrt(max(t, 1))),
    (
        std.one_cycle,
        (1, 100),
        lambda t: compute_one_cycle(t, interpolate_cosine, (0, 0.04), (29, 1), (99, 4e-6)),
    ),
    (
        std.one_cycle,
        (1, 100, 0.25, 10, 100, "linear", True),
        lambda t: compute_one_cycle(
            t, interpolate_linear, (0, 0.1), (24, 1), (48, 0.1), (99, 1e-3)
        ),
    ),
    (
        std.warmup_cosine,
        (2, 100, 10, 0.1, 0.5),
        lambda t: (
            interpolate_linear(0.5, 2, t / 10)
            if t < 10
            else interpolate_cosine(2, 0.1, (t - 10) / 90)
        ),
    ),
    (std.warmup_cosine, (2, 100, 0), lambda t: interpolate_cosine(2, 0, t / 100)),
    (std.warmup_cosine, (2, 100, 100, 0.1), lambda t: 2 * t / 100 if t < 100 else 0.1),
    (
        std.warmup_stable_decay,
        (2, 100, 10, 20, 0.1),
        lambda t: compute_stable_decay(t, lambda x: 1 - x),
    ),
    (
        std.warmup_stable_decay,
        (2, 100, 10, 20, 0.1, "sqrt"),
        lambda t: compute_stable_decay(t, lambda x: 1 - math.sqrt(x)),
    ),
    (
        std.warmup_stable_decay,
        (2, 100, 10, 20, 0.1, "cosine"),
        lambda t: compute_stable_decay(t, lambda x: interpolate_cosine(1, 0, x)),
    ),
    (std.warmup_stable_decay, (2, 100, 0, 0), lambda t: 2.0 * (t < 100)),
]


def assert_matches_formula(schedule, formula, compiled=False):
    expected = [formula(t) for t in STEPS]
    scalar_results = [schedule(t) for t in STEPS]
    assert {type(value) for value in scalar_results} == {float}
    np.testing.assert_allclose(scalar_results, expected, rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(schedule(np.array(STEPS, np.uint64)), expected, 1e-12, 1e-14)
    actual = (mx.compile(schedule) if compiled else schedule)(mx.array(STEPS, mx.uint64))
    assert actual.dtype == mx.float32
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=3e-7)


@pytest.mark.parametrize(
    ("rule", "arguments", "formula"),
    CASES,
    ids=[f"{rule.name}{arguments}" for rule, arguments, _ in CASES],
)
def test_schedule_matches_formula(rule, arguments, formula):
    assert_matches_formula(rule(*arguments), formula)


@pytest.mark.parametrize(
    ("optdsl_schedule", "mlx_schedule"),
    [
        (std.linear(1, 0.1, 50), optim.linear_schedule(1, 0.1, 50)),
        (std.exponential(1, 0.97), optim.exponential_decay(1, 0.97)),
        (std.step_decay(1, 10, 0.5), optim.step_decay(1, 0.5, 10)),
        (std.cosine(1, 50, 0.1), optim.cosine_decay(1, 50, 0.1)),
        (
            join_schedules([std.linear(0, 1, 9), optim.cosine_decay(1, 50)], [20]),
            optim.join_schedules([optim.linear_schedule(0, 1, 9), optim.cosine_decay(1, 50)], [20]),
        ),
    ],
)
def test_schedule_matches_mlx(optdsl_schedule, mlx_schedule):
    steps = mx.arange(100)
    np.testing.assert_allclose(optdsl_schedule(steps), mlx_schedule(steps), rtol=1e-5, atol=2e-7)
    assert optdsl_schedule(30) == pytest.approx(mlx_schedule(mx.array(30)).item(), rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", "metal"])
def test_float32_is_accurate_at_large_steps(device, monkeypatch):
    monkeypatch.setattr(MlxAdapter, "get_device", lambda self: device)

    def evaluate_schedule(schedule, step):
        return schedule(mx.array(step, mx.uint64)).item()

    assert evaluate_schedule(std.exponential(1, 0.999999), 10**6) == pytest.approx(
        0.999999**10**6, rel=1e-6
    )
    assert evaluate_schedule(std.linear(1, 1e-9, 10**6), 10**6) == pytest.approx(
        1e-9, rel=1e-6, abs=0
    )
    assert evaluate_schedule(std.linear(1e-9, 1, 10**6), 0) == pytest.approx(1e-9, rel=1e-6, abs=0)
    for cycle in range(1, 10):
        restart, schedule = 1000 * (2**cycle - 1), std.cosine_restarts(1, 1000, multiplier=2)
        assert [
            evaluate_schedule(schedule, restart - 1),
            evaluate_schedule(schedule, restart),
        ] == pytest.approx([0, 1], abs=1e-5)


@pytest.mark.parametrize("three_phase", [False, True])
@pytest.mark.parametrize(("steps", "pct_start"), [(1, 0.3), (10, 0), (10, 0.1), (10, 0.5)])
def test_one_cycle_stays_in_range_with_empty_phase(steps, pct_start, three_phase):
    values = std.one_cycle(1, steps, pct_start, three_phase=three_phase)(np.arange(20))
    assert np.all((values > 0) & (values <= 1))
    assert values[-1] == pytest.approx(4e-6)


def test_unsigned_step_array_is_treated_as_signed():
    late = optdsl.loads("schedule late(t):\n    return 0.1 * max(t - 5, 0)\n").late()
    assert_matches_formula(late, lambda t: 0.1 * max(t - 5, 0))


def test_result_has_type_and_shape_of_step():
    for schedule in (std.constant_schedule(2), join_schedules([2], [])):
        assert schedule(np.int64(3)) == schedule(2.5) == 2.0
        for step in (np.array(3), np.zeros((2, 0)), mx.array(3), mx.zeros((2, 3), mx.float16)):
            assert (type(schedule(step)), schedule(step).shape) == (type(step), step.shape)


def make_joined_schedule():
    inner = join_schedules([0.5, std.exponential(1, 0.9)], [30])
    return join_schedules([std.linear(0, 1, 10), 7, std.cosine(1, 40), inner], [10, 10, 60])


def compute_joined_schedule(t):
    if t < 60:
        return t / 10 if t < 10 else interpolate_cosine(1, 0, (t - 10) / 40)
    return 0.5 if t < 90 else 0.9 ** (t - 90)


def test_join_restarts_step_at_each_boundary():
    assert_matches_formula(make_joined_schedule(), compute_joined_schedule, compiled=True)


def test_schedule_is_copyable_after_use():
    for schedule in (make_joined_schedule(), std.cosine(std.linear(0, 1, 5), 100)):
        schedule(mx.array(3))
        for duplicate in (copy.deepcopy(schedule), pickle.loads(pickle.dumps(schedule))):
            assert (repr(duplicate), duplicate(17)) == (repr(schedule), schedule(17))


def test_schedules_compose_in_rule_source():
    rules = optdsl.loads(
        "schedule custom(t, peak, warmup = 10):\n"
        "    if t < warmup:\n"
        "        return linear(t, 0, peak, warmup)\n"
        "    return cosine(t - warmup, peak, 40)\n"
    )
    assert_matches_formula(
        rules.custom(1), lambda t: t / 10 if t < 10 else interpolate_cosine(1, 0, (t - 10) / 40)
    )


def test_schedule_argument_accepts_schedule():
    schedule = std.cosine_restarts(std.exponential(1, 0.99), 10)
    assert_matches_formula(schedule, lambda t: interpolate_cosine(0.99**t, 0, t % 10 / 10))
    with pytest.raises(optdsl.RuleError, match="steps > 0"):
        std.cosine(1, lambda t: 5 - t)(5)


@pytest.mark.parametrize("compiled", [False, True])
def test_schedule_in_mlx_optimizer(compiled):
    optimizer = optim.SGD(join_schedules([std.linear(0, 1, 2), std.step_decay(1, 1, 0.5)], [2]))
    params = {"w": mx.zeros(2)}
    optimizer.init(params)

    def run_step(params):
        return optimizer.apply_gradients({"w": mx.ones(2)}, params)

    if compiled:
        run_step = mx.compile(run_step, inputs=optimizer.state, outputs=optimizer.state)
    for _ in range(5):
        params = run_step(params)
    np.testing.assert_allclose(params["w"], -(0 + 0.5 + 1 + 0.5 + 0.25), rtol=1e-6)


@parametrize_configs
def test_schedule_in_optdsl_optimizer(config):
    schedule = join_schedules([std.linear(0, 1, 2), lambda t: 1.0], [2])
    step, params = (
        config.make_step_function(std.sgd(schedule, backend=config.backend)),
        {"w": np.zeros(2, "f")},
    )
    for _ in range(3):
        params = step(params, {"w": np.ones(2, "f")})
    assert params["w"].tolist() == [-1.5, -1.5]


def test_warmup_counts_updates_not_batches():
    optimizer, w = std.accumulate(std.sgd(std.linear(0, 1, 2)), k=4), np.zeros(1, "f")
    for _ in range(12):
        optimizer.update(w, np.ones(1, "f"))
    assert w.tolist() == [-1.5]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: std.cosine(1, 0), "steps > 0"),
        (lambda: std.cosine(1), "needs `steps`"),
        (lambda: std.linear(0, 1, -1), "0 <= steps"),
        (lambda: std.exponential(1, -0.5), "0 < gamma"),
        (lambda: std.step_decay(1, 0.9, 10), "step_size >= 1"),
        (lambda: std.warmup_cosine(1, 10, 100), "warmup <= steps"),
        (lambda: std.warmup_stable_decay(1, 10, 6, 6), "warmup \\+ decay <= steps"),
        (lambda: std.one_cycle(1, 10, anneal_strategy="cosine"), '"cos", "linear"'),
        (lambda: std.cosine_restarts(1, 10, multiplier=0.5), "1 <= multiplier"),
        (lambda: std.cosine(1, 10)("3"), "one real number"),
        (lambda: std.cosine(1, 10)(np.array(["3"])), "cannot have dtype"),
        (lambda: join_schedules([1, 2], []), "one boundary fewer"),
        (lambda: join_schedules([], []), "one boundary fewer"),
        (lambda: join_schedules([1, 2, 3], [5, 4]), "must increase"),
        (lambda: join_schedules([1, 2], [-1]), "must increase"),
        (lambda: join_schedules([1, 2], 5), "list of integers"),
        (lambda: join_schedules([1, "2"], [5]), "one real number"),
        (lambda: join_schedules([1, std.cosine], [5]), "call it"),
        (lambda: join_schedules([1, std.zeros()], [5]), "not a schedule"),
    ],
)
def test_invalid_arguments_are_rejected(action, message):
    with pytest.raises(optdsl.Error, match=message):
        action()

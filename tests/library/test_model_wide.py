"""Windows and estimates belong to the model, whichever parameters have gradients."""

import numpy as np
import pytest

from optdsl import std
from tests.support.backend_configs import BackendConfig, make_config_mark

NUMPY = BackendConfig("numpy", "numpy")
ESTIMATORS = {
    "prodigy": {"safeguard_warmup": True, "estim_lr0": 0.01},
    "dadapt_adam": {"estim_lr0": 0.01},
    "dog": {"init_step": 0.01},
    "dowg": {},
    "momo": {"adapt_lower_bound": True, "weight_decay": 0.1},
    "polyak": {},
}


def run_unit_gradients(step, params, schedule):
    """Return the weights after each step. Each item of `schedule` names those with gradients."""
    history = []
    for names in schedule:
        params = step(params, {name: np.ones(1, np.float32) for name in names})
        history.append([float(x[0]) for x in params.values()])
    return history


def make_zeros(names):
    return {name: np.zeros(1, np.float32) for name in names}


@make_config_mark([NUMPY, BackendConfig("auto", "mlx", compiled=True)])
def test_accumulated_gradients_share_one_clip(config):
    optimizer = std.accumulate(std.clipped(std.sgd(1, backend=config.backend)), k=2)
    step = config.make_step_function(optimizer)
    history = run_unit_gradients(step, make_zeros("ab"), ["a", "ab", "ab", "ab"])
    first = -np.array([1, 0.5]) / np.hypot(1, 0.5)
    np.testing.assert_allclose(history, [[0, 0], first, first, first - 0.5**0.5], atol=1e-5)


def test_sum_carries_over_if_the_last_gradient_is_missing():
    step = NUMPY.make_step_function(std.accumulate(std.sgd(1, backend="numpy"), k=2))
    history = run_unit_gradients(step, make_zeros("ab"), ["ab", "a", "ab", "ab"])
    assert history == [[0, 0], [-1, 0], [-1, 0], [-2, -1.5]]


def test_lookahead_synchronizes_all_parameters_together():
    step = NUMPY.make_step_function(std.lookahead(std.sgd(1, backend="numpy"), k=2))
    history = run_unit_gradients(step, make_zeros("ab"), ["a", "ab", "ab", "ab"])
    assert history == [[-1, 0], [-1, -0.5], [-2, -1.5], [-2, -1.5]]


@pytest.mark.parametrize("name", ["accumulate", "lookahead"])
def test_new_window_length_counts_from_the_latest_window(name):
    optimizer, params = std[name](std.sgd(1, backend="numpy"), k=3), make_zeros("a")
    last_steps, previous = [], 0
    for step in range(1, 15):
        optimizer.k = 3 if step <= 6 else 4
        optimizer.update(params, {"a": np.ones(1, np.float32)})
        if (weight := optimizer.evaluation_parameters(params)["a"][0]) != previous:
            last_steps.append(step)
        previous = weight
    assert last_steps == [3, 6, 10, 14]


def test_skipped_updates_are_counted_for_the_model():
    optimizer, params = (
        std.skip_nonfinite(std.sgd(1, backend="numpy"), patience=1),
        make_zeros("ab"),
    )
    optimizer.update(params, {"a": np.float32([np.inf])})
    optimizer.update(params, {"a": np.float32([np.inf]), "b": np.float32([1])})
    assert params["b"] == -1


def train_quadratic(name, params, step_count=12, optimizer=None, **options):
    optimizer = optimizer or std[name](**ESTIMATORS[name], backend="numpy", **options)
    for _ in range(step_count):
        inputs = {"loss": (params["w"] ** 2).sum() / 2} if name in ("momo", "polyak") else {}
        params = optimizer.apply_gradients(params, params, **inputs)
    return params


@pytest.mark.parametrize("name", ESTIMATORS)
def test_frozen_group_does_not_affect_the_estimate(name):
    weight, frozen = np.array([1.0, -2.0]), np.array([30.0, 40.0])
    expected = train_quadratic(name, {"w": weight})
    groups = {"frozen": {"lr": 0}}
    actual = train_quadratic(name, {"w": weight, "frozen": frozen}, param_groups=groups)
    np.testing.assert_allclose(actual["w"], expected["w"], rtol=1e-12)
    np.testing.assert_array_equal(actual["frozen"], frozen)


def test_late_parameter_starts_at_the_estimated_rate():
    optimizer = std.prodigy(estim_lr0=0.01, eps=0, backend="numpy")
    params = train_quadratic("prodigy", {"w": np.array([1.0, -2.0])}, optimizer=optimizer)
    estimate = optimizer.state_dict()["w@(global)/d"]
    params = train_quadratic("prodigy", params | {"late": np.ones(1)}, 1, optimizer)
    assert estimate > 0.02 and params["late"][0] == pytest.approx(1 - estimate)

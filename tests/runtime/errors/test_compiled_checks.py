"""A compiled step makes the checks of an eager one, and follows the same changes."""

import math

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.runtime import step_errors
from tests.support.assertions import snapshot_bytes
from tests.support.training import cpu_device  # noqa: F401

pytestmark = pytest.mark.usefixtures("cpu_device")


def make_training_step(optimizer, mode):
    """Return a model, and a function that takes a step with gradients of 1 and evaluates it."""
    model = {"a": mx.zeros((2, 3)), "b": mx.zeros(5)}
    captured, gradients = [model, optimizer.state], {k: mx.ones_like(x) for k, x in model.items()}

    def update_model(gradients):
        optimizer.update(model, gradients)

    if mode != "eager":
        update_model = mx.compile(update_model, captured, captured, shapeless=mode == "shapeless")

    def run_step():
        update_model(gradients)
        mx.eval(captured)

    return model, run_step


@pytest.mark.parametrize(
    ("backend", "mode"),
    [("auto", "eager"), ("auto", "compiled"), ("auto", "shapeless"), ("mlx", "compiled")],
)
@pytest.mark.parametrize(("value", "pattern"), [(-1.0, "lr >= 0"), (math.nan, "`lr` returned NaN")])
def test_invalid_schedule_value_raises_and_takes_no_step(backend, mode, value, pattern):
    optimizer = std.sgd(lambda step: mx.where(step == 3, value, 1.0), 0.5, backend=backend)
    model, run_step = make_training_step(optimizer, mode)
    for _ in range(3):
        run_step()
    before = snapshot_bytes([model, optimizer.state_dict()])
    for _ in range(2):
        with pytest.raises(optdsl.Error if mode == "eager" else RuntimeError, match=pattern):
            run_step()
        assert snapshot_bytes([model, optimizer.state_dict()]) == before
    optimizer.learning_rate = 1.0
    run_step()
    assert model["b"].tolist() == [-(1 + 1.5 + 1.75 + 1.875)] * 5


def test_error_reaches_user_without_cpp_compiler(monkeypatch):
    monkeypatch.setattr(step_errors, "load_error_raiser", lambda: None)
    model, run_step = make_training_step(std.sgd(lambda step: 1.0 - step, 0.5), "compiled")
    run_step(), run_step()
    with pytest.raises(RuntimeError, match="LU factorization"):
        run_step()
    assert model["b"].tolist() == [-1] * 5


def test_requirement_follows_changed_argument():
    rules = optdsl.loads("""
optimizer bounded(lr = 1, limit = 2):
    require lr <= limit
    param -= lr * grad
""")
    optimizer = rules.bounded(lambda step: 1.0 + 0 * step)
    _, run_step = make_training_step(optimizer, "compiled")
    run_step(), run_step()
    optimizer.limit = 0.5
    with pytest.raises(RuntimeError, match=r"update 3 was skipped.*`lr <= limit`"):
        run_step()


def test_failed_requirement_of_schedule_gives_nan_for_array_steps():
    rules = optdsl.loads("""
schedule scaled(t, base = 1):
    require base >= 0
    return 2 * base
""")
    values = rules.scaled(lambda step: 1.0 - step)(mx.arange(3))
    np.testing.assert_array_equal(values, [2, 0, np.nan])


def test_functional_api_raises_under_grad():
    optimizer, weights = std.sgd(lambda step: -1.0 - step), {"w": mx.ones(2)}

    def compute_loss(gradient):
        return optimizer.apply({"w": gradient}, weights, optimizer.init_state(weights))[0][
            "w"
        ].sum()

    with pytest.raises(optdsl.Error, match="lr >= 0"):
        mx.grad(compute_loss)(mx.ones(2))


@pytest.mark.parametrize("mode", ["compiled", "shapeless"])
def test_changes_reach_compiled_step(mode):
    optimizer = std.sgd(lambda step: 1.0 + 0 * step)
    model, run_step = make_training_step(optimizer, mode)
    run_step(), run_step()
    optimizer.maximize = True
    run_step()
    optimizer.learning_rate = lambda step: 10.0 + 0 * step
    run_step()
    assert model["b"].tolist() == [-1 - 1 + 1 + 10] * 5


def test_compiled_update_without_gradients_advances_schedule():
    idle = std.sgd(lambda step: 1.0 + step)
    optimizer = mlx.optimizers.MultiOptimizer([idle, std.sgd()], [lambda name, _: False])
    _, run_step = make_training_step(optimizer, "compiled")
    for _ in range(5):
        run_step()
    assert (idle.step.item(), idle.learning_rate.item()) == (5, 5)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_mlx_schedule_that_ends_below_zero_by_rounding_is_accepted(mode):
    schedules = (mlx.optimizers.linear_schedule(index / 100, 0, 3) for index in range(1, 100))
    schedule = next(schedule for schedule in schedules if schedule(mx.array(3)) < 0)
    model, run_step = make_training_step(std.sgd(schedule, 0.5), mode)
    for _ in range(3):
        run_step()
    before = snapshot_bytes(model)
    run_step()
    assert snapshot_bytes(model) == before

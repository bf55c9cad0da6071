"""Optimizers inside `mx.compile`: settings stay changeable, and retracing is rare."""

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.assertions import assert_allclose, assert_rejected, run_reference_adamw

RULES = optdsl.loads("""
optimizer scaled(lr = 1, double = false):
    input loss
    param -= (2 if double else 1) * lr * (loss / 3) * grad

optimizer shifted(lr = 1, shift = 0):
    param -= lr * grad
    evaluate param + shift
""")


class CompiledLoop:
    """Parameters start at 0 and gradients are 1. The state is captured empty, as in mlx-lm."""

    def __init__(self, optimizer):
        self.optimizer, self.trace_count = optimizer, 0
        self.params = {"w": mx.zeros(3), "bias": mx.zeros(3)}
        state = [self.params, optimizer.state]
        self.compiled = mx.compile(self._update_parameters, inputs=state, outputs=state)

    def _update_parameters(self, grads, inputs):
        self.trace_count += 1
        self.optimizer.update(self.params, grads, **inputs)

    def __call__(self, step_count=1, names=("w", "bias"), **inputs):
        for _ in range(step_count):
            self.compiled({name: mx.ones(3) for name in names}, inputs)
        return self.params["w"]


def test_compiled_and_eager_steps_alternate():
    loop = CompiledLoop(optimizer := std.adamw(0.1))
    for _ in range(3):
        loop(2)
        optimizer.update(loop.params, {"w": mx.ones(3), "bias": mx.ones(3)})
    assert_allclose(loop.params["w"], run_reference_adamw(0, [1] * 9, 0.1))
    assert optimizer.step.item() == 9
    assert loop.trace_count == 2


def test_scalar_hyperparameters_change_without_retrace():
    loop = CompiledLoop(optimizer := std.sgd(0.1, param_groups={"bias": {}}))
    loop(2)
    trace_count = loop.trace_count
    optimizer.learning_rate = 1
    assert_allclose(loop(), -1.2)
    optimizer.hyper["lr"] = mx.array(2.0)
    assert_allclose(loop(), -3.2)
    optimizer.param_groups["bias"]["lr"] = 10
    assert_allclose(loop(), -5.2)
    assert_allclose(loop.params["bias"], -13.2)
    assert loop.trace_count == trace_count


def test_inner_optimizer_change_reaches_compiled_wrapper():
    loop = CompiledLoop(std.accumulate(inner := std.sgd(1), k=2))
    loop(2)
    inner.learning_rate = 10
    assert_allclose(loop(2), -11)
    loop.optimizer.hyper["k"] = 1
    assert_allclose(loop(), -21)
    assert loop.trace_count == 2


def test_static_condition_change_causes_retrace():
    loop = CompiledLoop(optimizer := std.sgd(1))
    loop(2)
    optimizer.maximize = True
    assert_allclose(loop(3), 1)
    optimizer.maximize = False
    assert_allclose(loop(3), -2)


def test_change_of_required_states_is_rejected():
    loop = CompiledLoop(optimizer := std.sgd(1))
    loop(2)
    with assert_rejected(r"`momentum`.*states", optimizer):
        optimizer.momentum = 0.9
    assert_allclose(loop(), -3)


@pytest.mark.parametrize("glob", [None, "w"])
def test_schedules_and_constants_replace_each_other(glob):
    loop = CompiledLoop(optimizer := std.sgd(1, param_groups={"w": {}}))
    hyper = optimizer.param_groups[glob] if glob else optimizer.hyper
    total = 0
    for rate in [
        1,
        lambda step: 2.0,
        lambda step: 3.0,
        std.linear(4, 4, 1),
        std.linear(5, 5, 1),
        6,
    ]:
        hyper["lr"] = rate
        total -= 3 * (rate(0) if callable(rate) else rate)
        assert_allclose(loop(3), total)


@pytest.mark.parametrize(
    "schedule",
    [
        std.cosine(1, 4),
        mlx.optimizers.cosine_decay(1.0, 4),
        lambda step: (1 + mx.cos(mx.minimum(step, 4).astype(mx.float32) * mx.pi / 4)) / 2,
    ],
    ids=["rule", "mlx", "python"],
)
def test_schedule_runs_in_graph(schedule):
    loop = CompiledLoop(std.sgd(schedule))
    rates = (1 + np.cos(np.pi * np.arange(4) / 4)) / 2
    assert_allclose(loop.optimizer.learning_rate, 1)
    assert_allclose(loop(4), -rates.sum())
    assert_allclose(loop.optimizer.learning_rate.item(), rates[-1])
    assert loop.trace_count == 2


def test_schedule_reading_step_on_host_is_rejected():
    with assert_rejected(r"`lr`.*MLX operations"):
        CompiledLoop(std.sgd(lambda step: 1 if step < 5 else 0.1))(2)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.int32], ids=str)
def test_traced_input_is_promoted(dtype):
    loop = CompiledLoop(RULES.scaled())
    for loss in (1, 2, 4):
        loop(loss=mx.array(loss, dtype))
    assert_allclose(loop.params["w"], -7 / 3)


def test_hyperparameter_change_inside_trace_is_rejected():
    optimizer = std.sgd()
    optimizer.init({"w": mx.zeros(3)})

    def set_learning_rate():
        optimizer.learning_rate = 0.5

    with assert_rejected("`lr`"):
        mx.compile(set_learning_rate, inputs=optimizer.state, outputs=optimizer.state)()


def test_hyperparameter_change_after_compiling_apply_is_rejected():
    optimizer, params = std.sgd(1), {"w": mx.zeros(3)}
    apply, state = mx.compile(optimizer.apply), optimizer.init_state(params)
    for _ in range(3):
        params, state = apply({"w": mx.ones(3)}, params, state)
    assert_allclose(params["w"], -3)
    assert state["step"].item() == 3
    with assert_rejected("`lr`", optimizer):
        optimizer.learning_rate = 2


def test_uncaptured_state_is_rejected_after_trace():
    optimizer = std.sgd(1, backend="mlx")
    mx.compile(optimizer.apply_gradients)(mx.ones(3), mx.ones(3))
    for _ in range(2):
        with assert_rejected("inputs=opt.state"):
            optimizer.learning_rate = 2
        optimizer.apply_gradients(mx.ones(3), mx.ones(3))
    optimizer = std.adamw()
    mx.compile(optimizer.apply_gradients)(mx.ones(3), mx.ones(3))
    with pytest.raises(optdsl.Error, match=r"inputs=opt\.state"):
        optimizer.learning_rate = 2
    for action in (optimizer.state_dict, lambda: optimizer.apply_gradients(mx.ones(3), mx.ones(3))):
        with assert_rejected("inputs=opt.state"):
            action()


def test_compiled_reads_of_hyperparameters_stay_current():
    loop = CompiledLoop(optimizer := RULES.shifted())
    loop(2)
    rate = mx.compile(lambda: optimizer.learning_rate, inputs=optimizer.state)
    evaluate = mx.compile(optimizer.evaluation_parameters, inputs=optimizer.state)
    for value in (1, 2, 3):
        optimizer.shift = value
        assert_allclose(evaluate(loop.params)["w"], value - 2)
    for value in (1, 2, 3):
        optimizer.learning_rate = value
        assert_allclose(rate(), value)


def test_cleared_state_restarts_from_step_zero():
    loop = CompiledLoop(optimizer := std.sgd(lambda step: step + 1.0))
    assert_allclose(loop(3), -6)
    optimizer.state = {}
    assert_allclose(loop(3), -12)
    assert optimizer.step.item() == 3


def test_state_moves_back_from_numpy():
    loop = CompiledLoop(optimizer := std.sgd(lambda step: step + 1.0))
    assert_allclose(loop(2), -3)
    optimizer.update({"w": np.zeros(3, np.float32)}, {"w": np.ones(3, np.float32)})
    assert_allclose(loop(2), -3 - 4 - 5)


def test_traces_for_different_gradients_share_one_state():
    loop = CompiledLoop(optimizer := std.adamw(0.1))
    for _ in range(2):
        loop(2, ["w"])
        loop(1, ["bias", "w"])
        loop(1, [])
    assert_allclose(loop.params["w"], run_reference_adamw(0, [1] * 6, 0.1))
    assert_allclose(loop.params["bias"], run_reference_adamw(0, [1] * 2, 0.1))
    assert optimizer.step.item() == 8


def test_steps_on_empty_tensors_are_counted():
    optimizer = std.sgd()
    step = mx.compile(optimizer.apply_gradients, inputs=optimizer.state, outputs=optimizer.state)
    for _ in range(4):
        assert step(mx.zeros((0, 3)), mx.zeros((0, 3))).shape == (0, 3)
    assert optimizer.step.item() == 4


def test_numpy_backend_is_rejected_inside_compile():
    with assert_rejected("`numpy`.*mx.compile"):
        CompiledLoop(std.sgd(backend="numpy"))()


@pytest.mark.parametrize("backend", ["auto", "mlx"])
def test_loss_may_close_over_batch(backend):
    optimizer, params = std.adamw(0.1, backend=backend), {"w": mx.ones(3)}

    def run_step(x):
        optimizer.update(params, mx.grad(lambda p: (p["w"] * x).sum())(params))

    state = [params, optimizer.state]
    run_step = mx.compile(run_step, inputs=state, outputs=state)
    for x in (1.0, -2.0):
        run_step(mx.full(3, x))
    assert_allclose(params["w"], run_reference_adamw(1, [1, -2], 0.1))

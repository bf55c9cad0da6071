"""`check_finite=True`: a step that would store a NaN or an infinity stores nothing."""

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.assertions import snapshot_bytes
from tests.support.backend_configs import parametrize_configs

RULES = optdsl.loads("""
optimizer root(lr = 0.5):
    state total = 0
    total += grad
    ratio = 1 / (0 * grad) if step > 100 else 1
    direction = sqrt(total)
    param -= lr * ratio * direction
""")


def make_tree(a, b, dtype=np.float32):
    return {"a": np.full((2, 3), a, dtype), "b": np.full((5, 2), b, dtype)}


@parametrize_configs
def test_failed_step_changes_nothing_and_names_line_and_parameter(config):
    optimizer = RULES.root(backend=config.backend, check_finite=True)
    model = config.copy_arrays(make_tree(0, 0))
    captured = [model, optimizer.state]

    def update_model(gradients):
        optimizer.update(model, gradients)

    if config.compiled:
        update_model = mx.compile(update_model, inputs=captured, outputs=captured)

    def run_step(a, b):
        update_model(config.copy_arrays(make_tree(a, b)))
        mx.eval(captured)

    for _ in range(3):
        run_step(1, 1)
    before = snapshot_bytes([model, optimizer.state_dict()])
    expected = r"update 4 was skipped.*`b`: a NaN arises at <string>:6: `direction = sqrt\(total\)`"
    with pytest.raises(RuntimeError if config.compiled else optdsl.Error, match=expected):
        run_step(1, -4)
    assert snapshot_bytes([model, optimizer.state_dict()]) == before
    run_step(1, 1)
    assert optimizer.step == 4
    np.testing.assert_allclose(np.array(model["b"]), -0.5 * np.sqrt([1, 2, 3, 4]).sum(), 1e-6)


def test_gradient_is_named_although_global_clipping_spreads_it():
    optimizer = std.clipped(std.adamw(), check_finite=True, backend="numpy")
    with pytest.raises(
        optdsl.Error, match=r"`b`: the gradient is not finite, and is read at .*opt:"
    ):
        optimizer.update(make_tree(0, 0), make_tree(1, np.inf))


def test_overflow_of_float16_is_detected():
    optimizer, model = std.sgd(1.0, check_finite=True), make_tree(0, -60000, np.float16)
    with pytest.raises(optdsl.Error, match=r"`b`: the new `param`.* is not finite in float16"):
        optimizer.update(model, make_tree(1, 10000, np.float16))
    assert not model["a"].any()


def test_unchanged_infinity_is_allowed():
    model = make_tree(0, -np.inf)
    std.sgd(1.0, check_finite=True, backend="numpy").update(model, make_tree(1, 0))
    assert (model["a"] == -1).all()


def test_compiled_error_reaches_loop_that_evaluates_only_weights():
    optimizer, model = RULES.root(check_finite=True), {"b": mx.zeros((5, 2))}
    captured = [model, optimizer.state]
    mx.compile(lambda x: optimizer.update(model, {"b": x}), captured, captured)(-mx.ones((5, 2)))
    with pytest.raises(RuntimeError, match="update 1 was skipped"):
        mx.eval(model)


def test_trace_reports_nan_of_checked_optimizer():
    trace = optdsl.trace(RULES.root(check_finite=True), make_tree(0, 0), make_tree(1, -1))
    assert (trace.fault.parameter, trace.fault.line) == ("b", 6)

"""A failed evaluation raises a clear error, and changes neither the weights nor the state."""

import signal

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl.frontend import limits
from tests.runtime.closures.problem import Run, compute_loss_and_gradients, make_weights
from tests.support.assertions import assert_rejected, snapshot_bytes
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer, emit_optimizer_source

BODY = """
state m = 0
m += 0.1 * gradient_at(param + 0.1 * grad)
param -= 0.1 * gradient_at(param - m)
"""
NUMPY_CONFIG = BackendConfig("numpy", "numpy")


def make_run(config=NUMPY_CONFIG, step_count=1, **options):
    run = Run(build_optimizer(BODY, "rho = 1", backend=config.backend, **options), config)
    run.run_steps(step_count)
    return run


def raise_value_error():
    raise ValueError


@pytest.mark.parametrize("config", [NUMPY_CONFIG, BackendConfig("native", "mlx")], ids=str)
@pytest.mark.parametrize("step_count", [0, 3])
@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (raise_value_error, ValueError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
    ids=["error", "interrupt"],
)
def test_failure_in_second_evaluation_changes_nothing(config, step_count, fail, error):
    run, unbroken, calls = make_run(config, step_count), make_run(config, step_count + 1), []

    def closure():
        if calls:
            fail()
        calls.append(snapshot_bytes(run.params))
        return run.call_closure()

    before = snapshot_bytes(run.params), snapshot_bytes(run.optimizer.state)
    with pytest.raises(error):
        run.optimizer.update(run.params, run.call_closure()[1], closure=closure)
    assert len(calls) == 1 and calls[0] != before[0]
    assert (snapshot_bytes(run.params), snapshot_bytes(run.optimizer.state)) == before
    run.run_steps(1)
    assert snapshot_bytes(run.params) == snapshot_bytes(unbroken.params)


@pytest.mark.parametrize(
    ("closure", "pattern"),
    [
        (
            None,
            r"`rule` evaluates the model, with `gradient_at` at .*; pass closure=f, where f\(\)",
        ),
        (3, "`closure` must be a function, not a int"),
        (lambda params: None, "`closure` must take no arguments"),
        (lambda: None, r"must return a pair \(loss, gradients\), but it returned: NoneType"),
        (lambda: (1, 2, 3), "returned: tuple of length 3"),
        (lambda: (make_weights(), 1), "must be a real scalar, but it has type dict"),
        (lambda: (np.ones(2), make_weights()), r"real scalar, but it has shape \(2,\)"),
        (lambda: (1, {"bias": np.ones(3)}), "closure's gradient of parameter `scale` is missing"),
        (lambda: (1, make_weights() | {"bias": np.ones(2)}), r"`bias` has shape \(2,\), but"),
        (lambda: (1, make_weights() | {"bias": mx.ones(3)}), "`bias` is an MLX array, but"),
        (lambda: (1, make_weights() | {"other": np.ones(2)}), "closure's gradient.*`other`"),
    ],
)
def test_invalid_closure_is_rejected(closure, pattern):
    run = make_run()
    with assert_rejected(pattern, run.optimizer, run.params):
        run.optimizer.update(run.params, make_weights(), closure=closure)


def test_functional_closure_must_take_parameters():
    run = make_run()
    with assert_rejected("must take one argument, the parameters", run.optimizer, run.params):
        run.optimizer.apply_gradients(make_weights(), run.params, closure=run.call_closure)


def test_reentrant_update_is_rejected():
    run = make_run()
    with assert_rejected("must not update with the optimizer", run.optimizer, run.params):
        run.optimizer.update(run.params, make_weights(), closure=lambda: run.run_steps(1))


def test_closure_cannot_assign_arguments():
    run = Run(build_optimizer("param -= lr * gradient_at(param)", backend="numpy"), NUMPY_CONFIG)

    def closure():
        run.optimizer.lr = 0.25
        return run.call_closure()

    with pytest.raises(optdsl.Error, match="must not change the optimizer's arguments or state"):
        run.optimizer.update(run.params, make_weights(), closure=closure)
    assert snapshot_bytes(run.params) == snapshot_bytes(make_weights())


def test_check_finite_names_line_of_failed_evaluation():
    run, gradients = make_run(check_finite=True), make_weights()
    assert snapshot_bytes(run.params) == snapshot_bytes(make_run().params)

    def closure():
        return 0, gradients | {"bias": np.full(3, np.nan, np.float32)}

    with assert_rejected(r"`bias`.*`m \+= 0.1", run.optimizer, run.params):
        run.optimizer.update(run.params, gradients, closure=closure)


def test_transform_and_standalone_module_cannot_evaluate():
    transform = optdsl.loads("transform f(g):\n    return gradient_at(g)").f()
    with pytest.raises(optdsl.Error, match=r"`f` evaluates the model.*only an optimizer"):
        transform.transform(make_weights(), params=make_weights())
    with pytest.raises(optdsl.Error, match="no standalone `numpy` source, because `gradient_at`"):
        emit_optimizer_source(build_optimizer(BODY), "numpy")


def test_initializer_cannot_evaluate():
    with pytest.raises(optdsl.RuleError, match="an initializer runs outside an update"):
        optdsl.loads("initializer f():\n    return gradient_at(param)").f().sample((2,))


def test_trace_needs_closure():
    with pytest.raises(optdsl.Error, match=r"pass closure=f, where f\(parameters\)"):
        optdsl.trace(
            build_optimizer(BODY), make_weights(), compute_loss_and_gradients(make_weights())[1]
        )


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("schedule f(t):\n    return loss_at(t)", "a schedule belongs to no parameter"),
        ("optimizer f():\n    param -= grad\n    evaluate gradient_at(param)", "`evaluate` runs"),
        ("optimizer f():\n    param -= gradient_at(eye(7))", "argument of `gradient_at` has shape"),
        ("optimizer f():\n    input closure\n    param -= closure", "`closure`"),
        (
            f"optimizer f():\n    repeat {limits.MAX_MODEL_EVALUATIONS + 1}:\n"
            "        param -= gradient_at(param)",
            f"evaluates the model more than {limits.MAX_MODEL_EVALUATIONS} times",
        ),
    ],
)
def test_misplaced_evaluation_is_diagnosed(source, pattern):
    with pytest.raises(optdsl.RuleError, match=pattern):
        optdsl.loads(source).f().update(np.ones(2), np.ones(2))

"""`training_parameters` inverts `evaluation_parameters`."""

import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.runtime.closures.problem import Run, concatenate_weights, make_weights
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer

NUMPY_CONFIG = BackendConfig("numpy", "numpy")


def train_with_evaluate(expression):
    body = f"state m = 1\nm += grad^2\nparam -= 0.1 * grad\nevaluate {expression}"
    run = Run(build_optimizer(body, backend="numpy"), NUMPY_CONFIG, make_weights(np.float64))
    run.run_steps(2)
    return run


def assert_inverts(run, tolerance):
    evaluation = run.optimizer.evaluation_parameters(run.params)
    assert not np.allclose(concatenate_weights(evaluation), concatenate_weights(run.params))
    restored = run.optimizer.training_parameters(evaluation)
    assert_allclose(concatenate_weights(restored), concatenate_weights(run.params), 0, tolerance)


@pytest.mark.parametrize(
    "expression",
    [
        "m - param / lr",
        "lerp(param, m, 1 / (step + 1)) - 3 * param",
        "param + (2 * param if m > 1.01 else -m)",
        "2 * param if step > 5 else -param",
        "m / (2 + tanh(param))",
        "sqrt(exp(m * param)) * norm(m)",
        "as_param(as_matrix(param).T.T * 2)",
    ],
)
def test_inverse_restores_weights(expression):
    assert_inverts(train_with_evaluate(expression), 1e-12)


@pytest.mark.parametrize("config", [NUMPY_CONFIG, BackendConfig("native", "mlx")], ids=str)
def test_schedule_free_weights_are_restored(config):
    run = Run(std.schedule_free_sgd(lr=0.3, backend=config.backend), config)
    run.run_steps(4)
    assert_inverts(run, 1e-6)


def test_functional_state_and_masked_weight():
    optimizer, params = std.schedule_free_sgd(backend="numpy"), np.array([1, -np.inf])
    state = optimizer.init_state(params)
    for _ in range(3):
        params, state = optimizer.apply(np.array([0.5, 0]), params, state)
    evaluation = optimizer.evaluation_parameters(params, state)
    assert evaluation[0] != params[0]
    assert_allclose(optimizer.training_parameters(evaluation, state), params)


def test_rule_without_evaluate_returns_weights():
    run = Run(std.sgd(backend="numpy"), NUMPY_CONFIG)
    expected = run.run_steps(1)
    assert_allclose(concatenate_weights(run.optimizer.training_parameters(run.params)), expected)


@pytest.mark.parametrize(
    ("expression", "pattern"),
    [
        ("m", "the state `m` does not depend on `param`"),
        ("2 * m", r"`2 \* m` at .* does not depend on `param`"),
        ("1 + param * param", r"`param \* param` at .* is not invertible in `param`"),
        ("param if param > 0 else 2 * param", "is not invertible"),
        ("param if step < 9 else m", "the state `m` does not depend"),
        ("lerp(param, m, 2 * lr)", "those of parameter `bias` are not finite"),
        ("param - param", "are not finite"),
    ],
)
def test_expression_without_inverse_is_rejected(expression, pattern):
    run = train_with_evaluate(expression)
    with pytest.raises(optdsl.Error, match=f"do not determine its training weights: .*{pattern}"):
        run.optimizer.training_parameters(run.params)

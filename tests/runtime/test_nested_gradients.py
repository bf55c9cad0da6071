"""`mx.grad` differentiates through updates whose gradients come from an inner `mx.grad`."""

import mlx.core as mx
import pytest

from optdsl import std
from tests.support.assertions import assert_allclose
from tests.support.programs import build_optimizer


@pytest.mark.parametrize("evaluates_model", [False, True])
def test_derivative_includes_second_order_terms(evaluates_model):
    rule = build_optimizer("param -= lr * gradient_at(param)", lr=0.1)
    optimizer = rule if evaluates_model else std.sgd(lr=0.1)
    closure = mx.value_and_grad(lambda params: (params["w"] ** 3).sum())

    def train_weights(w):
        params = {"w": w}
        state = optimizer.init_state(params)
        for _ in range(3):
            params, state = optimizer.apply(closure(params)[1], params, state, closure=closure)
        return params["w"].sum()

    w, expected = 0.5, 1
    for _ in range(3):
        w, expected = w - 0.3 * w**2, expected * (1 - 0.6 * w)
    assert_allclose(mx.grad(train_weights)(mx.array([0.5])), [expected])

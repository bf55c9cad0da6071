"""Values that a rule discards, and norms and roots at zero, leave its derivatives finite."""

import mlx.core as mx
import numpy as np
import pytest

from optdsl import std
from tests.support.assertions import assert_allclose
from tests.support.programs import build_optimizer

POINT = np.array([[0, 4], [0, 0]], np.float32)
ZERO = 0 * POINT
NEGATIVE_INFINITY = np.array([[-np.inf, 4], [0, 0]], np.float32)
# The new parameter, a gradient, and the derivative of the parameter's sum at that gradient.
CASES = [
    ("log(grad) if grad > 0 else grad", POINT, [[1, 0.25], [1, 1]]),
    ("grad / norm(grad) if norm(grad) > 0 else 2 * grad", ZERO, 2),
    ("grad / global_norm(grad) if global_norm(grad) > 0 else 2 * grad", ZERO, 2),
    ("grad^2 if isfinite(sum(grad)) else 0", NEGATIVE_INFINITY, 0),
    ("rsqrt(grad) if step > 1 else grad", POINT, 1),
    ("log(grad) @ grad if step > 1 else grad", POINT, 1),
    ("1 / sum(grad, axis = 1) if grad > 0 else 0", POINT, [[-1 / 16, -1 / 16], [0, 0]]),
    ("log(grad) if amax(grad) > 5 else log(grad) * 2 if grad > 1 else 0", POINT, POINT / 8),
    ("grad * min(1, 1 / norm(grad))", ZERO, 1),
    ("max(log(grad), 0)", POINT, POINT / 16),
    ("grad + sign(1 / grad) + floor(sqrt(grad))", POINT, 1),
    ("grad + rms(grad)", ZERO, 1),
    ("grad / (sqrt(grad^2) + 0.5)", POINT, [[2, 0.5 / 4.5**2], [2, 2]]),
    ("grad^0.25", POINT, POINT / 16 * 4**-0.75),
]


def make_loss(expression):
    optimizer = build_optimizer(f"param = {expression}", "")
    return lambda grad: optimizer.apply(grad, mx.zeros((2, 2)), None)[0].sum()


@pytest.mark.parametrize(("expression", "grad", "expected"), CASES, ids=[c[0] for c in CASES])
def test_derivative_matches_formula(expression, grad, expected):
    compute_loss, grad = make_loss(expression), mx.array(grad)
    expected = np.broadcast_to(expected, (2, 2))
    assert_allclose(mx.grad(compute_loss)(grad), expected)
    assert_allclose(mx.vmap(mx.grad(compute_loss))(mx.stack([grad, grad])), [expected] * 2)
    assert_allclose(mx.jvp(compute_loss, [grad], [mx.ones((2, 2))])[1][0], expected.sum())


def test_counter_condition_inside_compile():
    optimizer = build_optimizer("param = rsqrt(grad) if step > 2 else grad", "")
    _, state = optimizer.apply(mx.ones(2), mx.ones(2), None)
    derivative = mx.grad(lambda grad, state: optimizer.apply(grad, grad, state)[0].sum())
    assert_allclose(mx.compile(derivative)(mx.zeros(2), state), 1)


def test_second_derivative_matches_formula():
    derivative = mx.grad(make_loss("log(grad) if grad > 0 else 0"))
    assert_allclose(mx.grad(lambda grad: derivative(grad).sum())(mx.array(POINT)), -POINT / 64)


def test_lamb_at_zero_weight_has_the_derivative_of_adam():
    """The trust ratio is 1 there, as in optax."""
    grad, optimizer = np.array([1.0, -2.0]), std.lamb(0.1, eps=0.5, weight_decay=0)
    derivatives = mx.grad(lambda g, p: optimizer.apply(g, p, None)[0].sum(), argnums=(0, 1))
    by_grad, by_param = derivatives(mx.array(grad, mx.float32), mx.zeros(2))
    assert_allclose(by_grad, -0.1 * 0.5 / (np.abs(grad) + 0.5) ** 2, 1e-4)
    assert_allclose(by_param, 1)

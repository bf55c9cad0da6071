"""Derivatives with respect to a rule's arguments, against float64 finite differences."""

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std

WEIGHTS, TARGET, *NOISE = np.random.default_rng(0).normal(size=(6, 4, 3)).astype(np.float32)
RULES = optdsl.loads("""
optimizer rooted(lr = 0.1, shift = 0.5):
    param -= lr * grad * (sqrt(shift - 1) if shift > 1 else shift)

optimizer decayed(lr = 0.1, decay = 0):
    sgd(lr, weight_decay = lr * decay)

optimizer rotated(shift = 0.5):
    _, q = eigh(grad.T @ grad + shift)
    param -= grad @ q

optimizer solved(lr = 0.1):
    param -= solve_triangular(2 * eye(rows(grad)), lr * grad, true)
""")
FACTORIES = {
    "lr": (lambda x: std.adamw(lr=x), 0.1),
    "beta1": (lambda x: std.adamw(lr=0.1, beta1=x), 0.9),
    "beta2": (lambda x: std.adamw(lr=0.1, beta2=x), 0.9),
    "eps": (lambda x: std.adam(lr=0.1, eps=x), 0.1),
    "momentum": (lambda x: std.sgd(lr=0.1, momentum=x), 0.5),
    "weight_decay": (lambda x: std.sgd(lr=0.1, weight_decay=x), 0.1),
    "muon": (lambda x: std.muon(lr=0.3, momentum=x), 0.5),
    "wrapper": (lambda x: std.lookahead(std.adamw(), k=2, lr=x), 0.1),
    "group": (lambda x: std.adamw(param_groups={"w": {"lr": x}}), 0.1),
    "schedule": (lambda x: std.sgd(lr=std.warmup_cosine(x, 10, 2)), 0.2),
    "joined": (lambda x: std.sgd(lr=optdsl.join_schedules([0.1, std.cosine(x, 9)], [2])), 0.2),
    "constant comparison": (lambda x: RULES.decayed(lr=x), 0.1),
    "constant factor": (lambda x: RULES.solved(lr=x), 0.1),
    "unselected NaN": (lambda x: RULES.rooted(shift=x), 0.5),
}


def compute_final_loss(optimizer, convert_array=mx.array, state_source=None):
    params, target = {"w": convert_array(WEIGHTS)}, convert_array(TARGET)
    state = (state_source or optimizer).init_state(params)
    for noise in NOISE:
        gradients = {"w": params["w"] - target + convert_array(noise)}
        params, state = optimizer.apply(gradients, params, state)
    return ((params["w"] - target) ** 2).sum() / 2


def compute_finite_difference(create_optimizer, value, delta=1e-6):
    above, below = (
        compute_final_loss(create_optimizer(x), lambda array: array.astype(np.float64))
        for x in (value + delta, value - delta)
    )
    assert abs(above - below) > 1e-3 * delta
    return (above - below) / (2 * delta)


@pytest.mark.parametrize("name", FACTORIES)
def test_derivative_matches_finite_difference(name):
    create_optimizer, value = FACTORIES[name]
    actual = mx.grad(lambda x: compute_final_loss(create_optimizer(x)))(mx.array(value))
    assert actual.item() == pytest.approx(compute_finite_difference(*FACTORIES[name]), rel=2e-3)


def test_other_transformations_reach_an_argument():
    create_optimizer, value = FACTORIES["momentum"]

    def compute_loss(x):
        return compute_final_loss(create_optimizer(x), state_source=create_optimizer(value))

    x, expected = mx.array(value), compute_finite_difference(create_optimizer, value)
    assert mx.compile(mx.grad(compute_loss))(x).item() == pytest.approx(expected, rel=2e-3)
    assert mx.jvp(compute_loss, [x], [mx.array(1.0)])[1][0].item() == pytest.approx(expected, 2e-3)
    losses = [compute_final_loss(create_optimizer(x)).item() for x in (0.0, 0.5)]
    assert mx.vmap(compute_loss)(mx.array([0.0, 0.5])).tolist() == pytest.approx(losses, rel=1e-5)


def test_argument_has_no_derivative_where_it_switches_a_branch():
    differentiate = mx.grad(lambda x: compute_final_loss(std.sgd(lr=0.1, weight_decay=x)))
    with pytest.raises(optdsl.Error, match=r"`weight_decay` has no derivative at 0.*\.opt:\d+"):
        differentiate(mx.array(0.0))
    assert mx.isnan(mx.compile(differentiate)(mx.array(0.0)))


def test_argument_has_no_derivative_where_a_function_of_it_switches_a_branch():
    differentiate = mx.grad(lambda x: compute_final_loss(RULES.decayed(decay=x)))
    with pytest.raises(optdsl.Error, match="`decay` has no derivative at 0"):
        differentiate(mx.array(0.0))
    assert mx.isnan(mx.compile(differentiate)(mx.array(0.0)))


def test_derivative_of_decomposition_names_the_line():
    def compute_loss(x):
        return compute_final_loss(RULES.rotated(shift=x))

    x, message = mx.array(0.5), r"cannot differentiate the decomposition .* at <string>:9:12"
    with pytest.raises(optdsl.Error, match=message):
        mx.grad(compute_loss)(x)
    with pytest.raises(optdsl.Error, match=message):
        mx.jvp(compute_loss, [x], [x])


@pytest.mark.parametrize(
    ("use_value", "message"),
    [
        (lambda x: compute_final_loss(std.sgd(lr=-x)), "lr >= 0"),
        (lambda x: compute_final_loss(std.muon(ns_steps=x)), "must be known before the update"),
        (lambda x: setattr(std.sgd(), "lr", x), "pass the array to a new optimizer"),
    ],
)
def test_invalid_traced_argument_raises(use_value, message):
    with pytest.raises(optdsl.Error, match=message):
        mx.grad(use_value)(mx.array(5.0))

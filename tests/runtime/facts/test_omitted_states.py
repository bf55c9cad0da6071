"""A running average whose coefficient is 0 takes no memory, until the coefficient changes."""

from functools import partial

import numpy as np
import pytest

import optdsl
from optdsl import std

SHAPE = (4, 3)
GRADIENTS = np.random.default_rng(0).normal(size=(4, *SHAPE)).astype(np.float32)
RULES = optdsl.loads("""
optimizer old_first(beta = 0):
    state m = 0
    m = lerp(m, grad, 1 - beta)
    param -= m

optimizer old_last(beta = 0):
    state m = 0
    m = lerp(grad, m, beta)
    param -= m

optimizer anchored(pull = 0):
    state anchor = 0
    if step == 1:
        anchor = param
    param -= grad + pull * (anchor - param)
""")


def count_bytes_per_weight(optimizer, shape=SHAPE):
    states = optimizer.explain({"w": np.zeros(shape, np.float32)}).states
    return sum(state.bytes for state in states if state.shape) / np.prod(shape)


def compute_adam_weights(beta1_values, restart_step=None):
    w = m = v = 0
    for t, (beta1, g) in enumerate(zip(beta1_values, GRADIENTS, strict=True), 1):
        m, v = beta1 * m * (t != restart_step) + (1 - beta1) * g, 0.999 * v + 0.001 * g**2
        w -= 0.1 * m / (1 - beta1**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w


@pytest.mark.parametrize(
    ("create_optimizer", "expected"),
    [
        (partial(std.adamw, beta1=0), 4),
        (partial(std.muon, momentum=0), 0),
        (partial(std.lars, momentum=0), 0),
        (partial(std.accumulate, std.adamw(beta1=0)), 8),
        (partial(std.adamw, beta1=0, check_finite=True), 4),
        (RULES.old_first, 0),
        (RULES.old_last, 0),
        # These would be wrong if they restarted from 0.
        (partial(std.adamw, beta2=0), 8),
        (partial(std.adamw, lr=0), 8),
        (RULES.anchored, 4),
    ],
)
def test_state_size(create_optimizer, expected):
    assert count_bytes_per_weight(create_optimizer(backend="numpy")) == expected


@pytest.mark.parametrize("shape", [(128, 128, 1, 1), (128, 1), (1, 128), (8, 1, 1, 16)])
def test_adafactor_never_exceeds_one_state(shape):
    assert count_bytes_per_weight(std.adafactor(backend="numpy"), shape) == 4


@pytest.mark.parametrize("mode", ["update", "resume", "functional", "compiled"])
@pytest.mark.parametrize(
    ("beta1_values", "restart_step"), [((0, 0, 0.9, 0.9), 3), ((0.9, 0, 0.9, 0.9), None)]
)
def test_coefficient_changes_during_run(mode, beta1_values, restart_step):
    def create_optimizer():
        return std.adam(0.1, beta1_values[0], backend="auto" if mode == "compiled" else "numpy")

    xp = pytest.importorskip("mlx.core") if mode == "compiled" else np
    optimizer, params = create_optimizer(), {"w": xp.zeros(SHAPE, xp.float32)}
    state = optimizer.init_state(params)

    def run_step(grads):
        optimizer.update(params, grads)

    if mode == "compiled":
        captured = [params, optimizer.state]
        run_step = xp.compile(run_step, inputs=captured, outputs=captured)
    for beta1, gradient in zip(beta1_values, GRADIENTS, strict=True):
        optimizer.beta1 = beta1
        if mode == "resume":
            saved, optimizer = optimizer.state_dict(), create_optimizer()
            optimizer.load_state_dict(saved)
        if mode == "functional":
            params, state = optimizer.apply({"w": gradient}, params, state)
        else:
            run_step({"w": xp.array(gradient)})
    expected = compute_adam_weights(beta1_values, restart_step)
    np.testing.assert_allclose(np.array(params["w"]), expected, atol=1e-5)


def test_missing_state_is_an_error_unless_declared_omitted():
    optimizer, params = std.adam(0.1, 0, backend="numpy"), {"w": np.zeros(SHAPE, np.float32)}
    optimizer.update(params, {"w": GRADIENTS[0]})
    state = {name: entry for name, entry in optimizer.state.items() if name != "facts"}
    with pytest.raises(optdsl.Error, match="expected `scale_by_adam/m`"):
        std.adam(0.1, 0.9, backend="numpy").apply({"w": GRADIENTS[1]}, params, state)

"""A wrapper reads and overrides the arguments of its inner optimizer."""

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.language.helpers import NUMPY_CONFIG
from tests.support.backend_configs import CONFIGS, make_config_mark

RULES = optdsl.loads("""
optimizer halving(inner):
    global state scale = 2
    scale /= 2
    inner(lr = scale * inner.lr)

optimizer swapped(inner):
    inner(gain = inner.lr, lr = inner.gain)

optimizer base(lr = 3, gain = 2 * lr):
    param -= 10 * gain + lr

optimizer composed():
    swapped(base())
""")


def run_unit_gradients(optimizer, config, step_count, names="w"):
    """Return each step's displacements, and `learning_rate` after it."""
    step, history = config.make_step_function(optimizer), []
    zeros = {name: np.zeros(2, np.float32) for name in names}
    for _ in range(step_count):
        results = step(zeros, {name: x + 1 for name, x in zeros.items()})
        history.append([*(-float(x[0]) for x in results.values()), float(optimizer.learning_rate)])
    return history


@make_config_mark([NUMPY_CONFIG, *CONFIGS[-2:]])
def test_override_scales_a_schedule_and_is_reported(config):
    optimizer = RULES.halving(std.sgd(lambda t: 8 + 8 * t, backend=config.backend))
    assert optimizer.learning_rate == 8
    assert run_unit_gradients(optimizer, config, 4) == [[8, 8], [8, 8], [6, 6], [4, 4]]


def test_override_reaches_a_nested_optimizer_and_reports_its_latest_run():
    optimizer = RULES.halving(std.accumulate(RULES.halving(std.sgd(64, backend="numpy")), k=2))
    assert run_unit_gradients(optimizer, NUMPY_CONFIG, 4) == [[0, 64], [32, 32], [0, 32], [4, 4]]


def test_groups_scale_their_own_rates_and_the_default_is_reported():
    inner = std.sgd(4, backend="numpy", param_groups={"b": {"lr": 16}})
    optimizer = RULES.halving(inner)
    assert run_unit_gradients(optimizer, NUMPY_CONFIG, 2, "wb") == [[4, 16, 4], [2, 8, 2]]
    resumed = RULES.halving(std.sgd(4, param_groups={"b": {"lr": 16}}))
    resumed.load_state_dict(optimizer.state_dict())
    assert (resumed.learning_rate, resumed.lr) == (2, 4)


def test_learning_rate_is_reported_inside_compile():
    optimizer = RULES.halving(std.sgd(4))

    def update(params):
        optimizer.update(params, {"w": mx.ones(2)})
        return optimizer.learning_rate

    compiled = mx.compile(update, inputs=optimizer.state, outputs=optimizer.state)
    assert [compiled({"w": mx.zeros(2)}).item() for _ in range(3)] == [4, 2, 1]


def test_defaults_are_readable():
    for optimizer in (RULES.composed(backend="numpy"), RULES.swapped(RULES.base(backend="numpy"))):
        assert optimizer.apply_gradients(np.zeros(1), np.zeros(1)) == -36


def test_unknown_argument_is_rejected():
    with pytest.raises(optdsl.Error, match=r"(?s)E109.*`sgd` has no argument `gain`"):
        RULES.swapped(std.sgd())
    rules = optdsl.loads("optimizer typo(inner):\n    inner(momentun = 0.5)")
    with pytest.raises(optdsl.Error, match=r"(?s)no argument `momentun`.*`momentum`"):
        rules.typo(std.sgd())

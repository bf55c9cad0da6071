"""An input with a default may be passed in some updates and omitted in others."""

import numpy as np
import pytest

import optdsl
from tests.language.helpers import NUMPY_CONFIG, run_rule
from tests.support.backend_configs import CONFIGS, make_config_mark
from tests.support.programs import build_optimizer

PARAMS = {"w": np.zeros(2, np.float32)}


@make_config_mark([NUMPY_CONFIG, *CONFIGS[-2:]])
def test_updates_with_and_without_the_input_share_one_state(config):
    body = "input gain = 2\nstate total = 0\nif gain != 2:\n    total += gain\nparam = total + gain"
    step = config.make_step_function(build_optimizer(body, "", backend=config.backend))
    inputs = [*[{}] * 4, *[{"gain": np.float32(10)}] * 4, {}]
    assert [step(PARAMS, PARAMS, **x)["w"][0] for x in inputs] == [2, 2, 2, 2, 20, 30, 40, 50, 42]


def test_tensor_default_reads_a_state():
    body = "state v = 0\nv += grad\ninput h like param = 3 * v\nparam = h"
    optimizer, grads = build_optimizer(body, "", backend="numpy"), {"w": np.ones(2, np.float32)}
    assert optimizer.apply_gradients(grads, PARAMS, h=grads)["w"][0] == 1
    assert optimizer.apply_gradients(grads, PARAMS)["w"][0] == 6


def test_scalar_input_rejects_a_tensor_default():
    with pytest.raises(optdsl.Error, match="default of the scalar input `gain` is a tensor"):
        run_rule("input gain = grad\nparam = gain")


def test_trace_uses_the_given_input():
    optimizer = build_optimizer("input gain = 2\nresult = 3 * gain\nparam = result", "")
    text = str(optdsl.trace(optimizer, PARAMS, PARAMS, gain=7))
    assert "21" in next(line for line in text.splitlines() if "result" in line)

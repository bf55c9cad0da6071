"""The values that `evaluate` reads, and which `evaluate` takes precedence."""

import numpy as np
import pytest

from optdsl import std
from tests.language.helpers import run_rule
from tests.support.backend_configs import parametrize_configs, to_numpy
from tests.support.programs import build_optimizer

SCALED = "optimizer scaled(k):\n    param += grad\n    evaluate k * param"


@parametrize_configs
def test_evaluate_reads_step_of_latest_update_through_local(config):
    body = """
state average = 0
correction = 1 - 0.5^step
param += grad
average = lerp(average, param, 0.5)
evaluate average / correction
"""
    expected = [0.5 / 0.5, 1.25 / 0.75, 2.125 / 0.875]
    assert run_rule(body, config=config, steps=3, use_evaluation_weights=True) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("param += grad\nevaluate 10 * step", [10, 20, 30]),
        ("scaled(step)", [1, 4, 9]),
        ("scaled(2)\nif step > 1:\n    scaled(10)", [2, 30, 50]),
        ("param += grad\nevaluate 10 * param if step > 2 else param", [1, 2, 30]),
    ],
)
def test_evaluate_result(body, expected):
    assert run_rule(body, SCALED, steps=3, use_evaluation_weights=True) == expected


@parametrize_configs
@pytest.mark.parametrize(("k", "expected"), [(1, [10, 11, 12, 13]), (2, [0, 10, 10, 11])])
def test_evaluate_reads_schedule_value_of_latest_update(config, k, expected):
    inner = build_optimizer("param += lr * grad\nevaluate lr", lr=lambda t: 10.0 + t)
    optimizer = std.accumulate(inner, k=k, backend=config.backend)
    step, params = config.make_step_function(optimizer), {"w": np.zeros(2, np.float32)}
    for rate in expected:
        params = step(params, {"w": np.ones(2, np.float32)})
        assert to_numpy(optimizer.evaluation_parameters(config.copy_arrays(params)))["w"][0] == rate

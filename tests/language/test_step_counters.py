"""Each call has separate step counters and states."""

import pytest

from tests.language.helpers import run_rule
from tests.support.backend_configs import parametrize_configs

HELPERS = """
transform counted(g):
    state n = 0
    n += 1
    return n + 10 * step + 0 * g

optimizer odd_steps_skipped():
    if step % 2 == 1:
        return
    param = counted(grad) + 100 * step

optimizer add(k):
    param += k * step * grad

optimizer twice(inner):
    grad *= 10
    inner()
    if step > 1:
        inner()
"""


@parametrize_configs
def test_step_counters_under_nested_branches_and_early_returns(config):
    actual = run_rule("if step % 2 == 0:\n    odd_steps_skipped()", HELPERS, config, steps=8)
    assert actual == [0, 0, 0, 211, 211, 211, 211, 422]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("param = counted(grad) if step != 2 else 0", [11, 0, 22]),
        ("if step == 1:\n    param = 0\nelif amax(counted(grad)) > 15:\n    param = 1", [0, 0, 1]),
        ("param = 0\nrepeat 2:\n    if step > 1:\n        param += counted(grad)", [0, 22, 44]),
        ("twice(add(step))", [10, 10 + 40 + 20, 70 + 90 + 60]),
        ("state first = step + param\nparam += first\nfirst *= 2", [1, 3, 7]),
    ],
)
def test_step_counter_values(body, expected):
    assert run_rule(body, HELPERS, steps=3) == expected

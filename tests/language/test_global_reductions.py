"""A global reduction includes exactly the parameters that reach it."""

import pytest

from tests.language.helpers import VECTOR_AND_MATRIX, run_rule
from tests.support.backend_configs import parametrize_configs


@parametrize_configs
def test_shared_global_reduction_after_different_global_reductions(config):
    body = "first = global_sum(grad) if ndim == 2 else global_max(2 * grad)\n"
    body += "param += first + 10 * global_sum(grad)"
    assert run_rule(body, config=config, params=VECTOR_AND_MATRIX) == [62, 64]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if sum(grad) > 3:\n    param += global_sum(grad)", [0, 4]),
        ("if sum(grad) < 3:\n    return\nparam += global_sum(grad)", [0, 4]),
        ("total = global_sum(grad)\nparam += total if ndim == 2 else 1", [1, 6]),
        ("if grad > 0:\n    param += global_sum(grad)", [6, 6]),
        ("param += global_sum(1) + 10 * global_sum(size)", [62, 62]),
    ],
)
def test_global_reduction_includes_parameters_that_reach_it(body, expected):
    assert run_rule(body, params=VECTOR_AND_MATRIX) == expected

"""Static conditions, and short-circuiting of `and` and `or`."""

import pytest

import optdsl
from tests.language.helpers import VECTOR_AND_MATRIX, run_rule
from tests.support.programs import build_optimizer

HELPERS = """
def has_inputs(g):
    return fan_in > 0 and norm(g.T) > 0

def inverse(k):
    require k > 0
    return 1 / k

transform with_loss(g):
    input loss
    return loss * sum(g)
"""


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("ndim == 2 and norm(grad.T) > 0", [0, 1]),
        ("ndim == 2 and has_inputs(grad)", [0, 1]),
        ("has_inputs(grad) and ndim == 2", [0, 1]),
        ("ndim < 2 or not has_inputs(grad)", [1, 0]),
        ("ndim == 2 and global_sum(grad) == 4", [0, 1]),
        ("global_sum(grad) == 6 and ndim == 2", [0, 1]),
        ("ndim > 0 or inverse(0) > 1", [1, 1]),
        ("ndim > 2 and with_loss(grad) > 0", [0, 0]),
    ],
)
def test_dead_operand_has_no_side_effects(condition, expected):
    assert run_rule(f"param += {condition}", HELPERS, params=VECTOR_AND_MATRIX) == expected


def test_error_in_dead_operand_is_reported_where_live():
    body = "param += has_inputs(grad) and ndim == 2\nparam += ndim == 1 and has_inputs(grad)"
    with pytest.raises(optdsl.RuleError, match="`fan_in` needs two axes"):
        run_rule(body, HELPERS)


def test_argument_change_makes_dead_operand_live():
    optimizer = build_optimizer("param += k > 0 and inverse(k) > 1", "k = 1", HELPERS, k=0)
    params = {"b": VECTOR_AND_MATRIX["b"].copy()}
    for k, expected in [(0, 0), (0.5, 1), (2, 1), (-1, 1), (0.25, 2)]:
        optimizer.hyper["k"] = k
        optimizer.update(params, {"b": 0 * params["b"]})
        assert params["b"][0] == expected


@pytest.mark.parametrize("expression", ["rows(param)", "length(grad, -1)"])
def test_require_reads_tensor_shape(expression):
    assert run_rule(f"require {expression} == 2\nparam += grad") == [1]
    with pytest.raises(optdsl.RuleError, match="does not hold"):
        run_rule(f"require {expression} == 3\nparam += grad")


def test_repeat_count_accepts_ndim():
    assert run_rule("repeat ndim:\n    param += grad", params=VECTOR_AND_MATRIX) == [1, 2]

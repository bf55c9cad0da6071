"""`check` tries small sample shapes, and must not reject a rule that needs real ones."""

import pytest

from optdsl.compiler.validate import find_definite_errors, find_probable_errors
from optdsl.frontend.semantic.modules import load_text
from tests.frontend.invalid_rules import make_rule_source

BLOCKS = "x = reshape(grad, rows(grad) / 256, 256, -1)"


def list_codes(lines, shapes=()):
    module = load_text(make_rule_source(*lines))
    assert find_definite_errors(module) == []
    return [error.code for error in find_probable_errors(module, shapes)]


@pytest.mark.parametrize(
    "lines",
    [
        [BLOCKS, "param -= lr * as_param(x @ x.T @ x)"],
        ["x = reshape(grad @ grad.T @ grad, 7, -1)", "param -= lr * as_param(x)"],
        ["require rows(param) % 256 == 0", BLOCKS, "param -= lr * as_param(x)"],
        ["require size > 1000", "param -= lr * sum(eye(size))"],
        ["param -= lr * grad[100, 100]"],
    ],
)
def test_rule_that_needs_other_lengths_is_accepted(lines):
    assert list_codes(lines) == []


def test_error_after_a_reshape_into_large_blocks_is_reported():
    assert list_codes([BLOCKS, "param -= lr * as_param(x @ x)"]) == ["E302"]


def test_given_shape_that_does_not_divide_is_reported():
    assert list_codes([BLOCKS, "param -= lr * as_param(x)"], [(300, 8)]) == ["E309"]


def test_shape_can_be_unpacked_and_required():
    lines = ["require shape(param)[0] > 1", "m, n = shape(grad)", "param -= lr * grad * m / n"]
    assert list_codes(lines) == []

"""Operator precedence, argument binding and shadowing."""

import math

import pytest

from tests.language.helpers import run_rule
from tests.support.backend_configs import parametrize_backends
from tests.support.programs import build_optimizer

HELPERS = """
def first(a = size, size = 3):
    return a + 10 * size

def floor(x):
    return 100 * x
"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-2^2 + 2^3^2 + 2^-1", -4 + 512 + 0.5),
        ("-7 % 3 + 10 * (7 % -3)", 2 - 20),
        ("(1 < 2 < 3) + (3 > 2 > 2) + (not 1 == 2)", 2),
        ("3 if 0 else 4 if 1 else 5", 4),
        ("2 * (grad |> max(3) |> lerp(5, t = 0.5))", 8),
        ("clamp(max = 3, x = 5, min = 0)", 3),
        ("first()", 2 + 30),
        ("first(size = 7)", 2 + 70),
        ("floor(2.5) + ceil(2.5)", 253),
    ],
)
def test_expression_value(expression, expected):
    assert run_rule(f"param = {expression}", HELPERS) == [expected]


def test_local_shadows_attribute_but_not_function():
    assert run_rule("size = size + 2\nsqrt = size\nparam = sqrt(sqrt)") == [2]


@parametrize_backends
def test_locals_do_not_collide_with_generated_names(config):
    body = """
real = 2 * grad
shape = real + 1
np = shape * real
float = sum(np)
xp = float + grad
x1 = xp * xp
count = x1 + step
choose = count if step > 0 else 0
param = choose + xp
"""
    assert run_rule(body, config=config) == [13**2 + 1 + 13]


def test_negative_infinity_is_valid_default():
    optimizer = build_optimizer("param -= max(grad, low)", "low = -inf")
    assert optimizer.hyperparameters.values == {"low": -math.inf}

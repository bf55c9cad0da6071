"""A suggestion in rule source computes what was meant, and is valid at that position."""

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl.compiler import list_library_names
from optdsl.diagnostics.peers.functions import FUNCTION_IDIOMS
from optdsl.diagnostics.suggestions import suggest_function
from optdsl.frontend.semantic.builtins import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::optdsl.OptdslWarning")

OPTIMIZER = "optimizer rule(lr = 0.1):\n    "
MATRIX = np.array([[2.0, 0.5], [0.25, 3.0]])
OTHER_MATRIX = np.array([[1.0, 0.75], [2.0, 1.5]])


def get_fix(source):
    with pytest.raises(optdsl.RuleError) as error_info:
        optdsl.loads(source)
    return error_info.value.diagnostics[0].fix


def evaluate_statements(statements, first=MATRIX, second=OTHER_MATRIX):
    rules = optdsl.loads(f"optimizer rule():\n    x = param\n    a = x\n    b = grad\n{statements}")
    param = first.copy()
    rules.rule(backend="numpy").update(param, second)
    return param


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("param -= inv(grad)", "write `u, s, vt = svd(x)`, then `(vt.T / s) @ u.T`"),
        ("param -= trace(grad)", "write `sum(x * eye(rows(x), cols(x)))`"),
        ("param -= dot(grad, grad)", "write `sum(a * b)` for vectors, or `a @ b` for matrices"),
        (
            "param -= max(grad, axis = 1)",
            "`max` compares two or more values; `amax(x, axis)` reduces one tensor",
        ),
        ("param -= grad.max()", "call it as a function: `amax(grad)`"),
        ("param -= grad.square()", "write `x^2`"),
        ("param -= grad.size", "use `ndim`, `size`, `rows(x)` or `cols(x)`"),
        ("param -= np.linalg.norm(grad)", "call the function without `np.linalg.`"),
        ("param -= SQRT(grad)", "did you mean `sqrt`?"),
        ("param -= sinh(grad)", None),
        ("param -= pinv(grad)", None),
        ("param -= adma(grad)", None),
        ("param -= xavier_normol()", None),
        ("adma(lr)", "did you mean `adam`?"),
        ("sqrtt(grad)", None),
        ("clipped(AdamW(lr))", "did you mean `adamw`?"),
        ("grad = clip_grad_norm(grad, 1)", "did you mean `clip_by_global_norm`?"),
        ("clip_grad_norm(sgd(), 1)", "did you mean `clipped`?"),
        ("adamw(betas = 0.9)", "use `beta1` and `beta2`"),
        ("param -= LR * grad", "did you mean `lr`?"),
        ("param -= ema", "set it first, or keep it between updates with `state ema = 0`"),
        ("require gard > 0", None),
    ],
)
def test_suggestion_in_optimizer(statement, expected):
    assert get_fix(OPTIMIZER + statement) == expected


@pytest.mark.parametrize(
    "source",
    [
        "def helper(x):\n    return g",
        "initializer rule():\n    return t",
        "def helper(x):\n    return momentom(x)",
        "schedule rule(t):\n    return unifrom()",
    ],
)
def test_inaccessible_name_is_not_suggested(source):
    assert get_fix(source) is None


@pytest.mark.parametrize("product", ["lr·grad", "lr·sqrt(grad)", "lr·0.5", "lr· grad", "2·grad"])
def test_middle_dot_suggests_multiplication(product):
    assert get_fix(f"{OPTIMIZER}param -= {product}").startswith("write `*`")


def test_array_function_is_never_treated_as_a_typo():
    standard_names = [*FUNCTIONS, *list_library_names()]
    modules = (np, np.linalg, np.random, mx, mx.linalg, mx.random)
    names = {name for module in modules for name in dir(module) if name.islower()}
    hints = {
        name: suggest_function(name, [], standard_names, lambda _: True)
        for name in names - set(standard_names)
        if not name.startswith("_")
    }
    assert {name: hint for name, hint in hints.items() if "did you mean" in (hint or "")} == {}


def test_idioms_match_numpy():
    formulas = {
        **{"sgn": np.sign, "ln": np.log, "mm": np.matmul, "relu": lambda x: np.maximum(x, 0)},
    }
    # The idioms for `where` and `clip` have other operands, and `outer` changes the shape.
    for name in FUNCTION_IDIOMS.keys() - {"where", "clip", "outer"}:
        idiom = FUNCTION_IDIOMS[name]
        operands = [MATRIX] if "x" in idiom.replace("max", "") else [MATRIX, OTHER_MATRIX]
        expected = (formulas.get(name) or getattr(np, name))(*operands)
        np.testing.assert_allclose(evaluate_statements(f"    param = {idiom}"), expected, 1e-12)
    inverse = evaluate_statements("    u, s, vt = svd(x)\n    param = (vt.T / s) @ u.T")
    np.testing.assert_allclose(inverse, np.linalg.inv(MATRIX))

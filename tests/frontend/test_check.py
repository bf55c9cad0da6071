"""Edge cases of the semantic checker. `invalid_rules.py` has the cases for each diagnostic."""

import pytest

from optdsl.diagnostics.errors import RuleError
from optdsl.frontend.semantic.declaration_rules import OPTION_NAMES
from optdsl.frontend.semantic.modules import load_file, load_text
from optdsl.runtime.settings.options import list_option_names
from tests.frontend.fuzz import TOUR
from tests.frontend.invalid_rules import HELPERS, SGD_STEP, make_rule_source
from tests.support.programs import RULES_DIRECTORY


@pytest.mark.parametrize(
    "text",
    [
        TOUR,
        "",
        make_rule_source("if lr > 1:", "    x = 1", "param -= x"),
        make_rule_source(
            "if lr:", "    state v = 0", "else:", "    state v = 1", "v += 1", "param -= v"
        ),
        make_rule_source("size = 2", "pi = 3", "sum = sum(grad)", "param -= lr * size * pi * sum"),
        make_rule_source("state start = param", "param = lerp(param, start, lr)"),
        make_rule_source("noise = normal()", "state fixed = noise", "param += lr * fixed"),
        make_rule_source("_, _, vt = svd(grad)", "_spare = 1", "param -= lr * vt"),
        make_rule_source("require rows(param) >= cols(param)", SGD_STEP),
        make_rule_source("param -= max(lr, 1, 2, grad) * clamp(grad, max = 1, min = 0)"),
        HELPERS + make_rule_source("repeat 2:", "    param -= lr * smooth(grad)"),
        HELPERS + "initializer twice():\n    return 2 * nothing() + param\n",
        "def f(a = ndim, b = 2 * a, seed):\n    return norm(uniform()) + b + seed\n",
        "def qr(x):\n    return x\ndef f(x):\n    return qr(x)\n",
        "optimizer inner(inner):\n    inner()\n",
        "schedule flat(t, _unused = 0):\n    return 1\n",
    ],
)
def test_checker_accepts_without_warnings(text: str) -> None:
    assert load_text(text).warnings == ()


def test_conformance_rules_have_no_warnings() -> None:
    paths = sorted(RULES_DIRECTORY.glob("*.opt"))
    assert paths
    assert [warning for path in paths for warning in load_file(path).warnings] == []


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        (make_rule_source("if lr:", "    x = 1", "else:", "    param -= x"), ["E101"]),
        (make_rule_source("if lr:", "    x = 1", "    return", "param -= x"), ["E101"]),
        (make_rule_source("state m = m"), ["E101"]),
        (make_rule_source("param -= sqrt(qr(grad))"), ["E110"]),
        (HELPERS + make_rule_source("param -= smooth(descend(lr))"), ["E116"]),
        ("def f(x = f()):\n    return x\n", ["E111"]),
        ("def f(x):\n    param -= x\n    return x\n", ["E106"]),
        (make_rule_source("state step = a", "b()", "return 1"), ["E103", "E101", "E102", "E112"]),
    ],
)
def test_errors_are_independent(text: str, codes: list[str]) -> None:
    with pytest.raises(RuleError) as exc_info:
        load_text(text)
    assert [diagnostic.code for diagnostic in exc_info.value.diagnostics] == codes


def test_reserved_option_names_match_runtime_options() -> None:
    # An argument can have the name of a parameter attribute, and then hides that option.
    reserved_options = set(list_option_names("optimizer")) - {"batch_axes", "role"}
    assert set(OPTION_NAMES) == {*reserved_options, "learning_rate"}

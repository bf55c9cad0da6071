"""Lists, `for` loops and several results. Python's own lists give the expected values."""

import textwrap

import numpy as np
import pytest

import optdsl
from optdsl.frontend.semantic.modules import load_text
from tests.language.helpers import run_rule
from tests.support.backend_configs import CONFIGS, make_config_mark
from tests.support.programs import build_optimizer

SMOOTH = "transform smooth(g):\n    state m = 0\n    m += g\n    return m\n"
SPLIT = "def split(x):\n    if x > 1: return x, 1\n    return 2 * x, 3\n"
TWO_LOOP_RECURSION = """
s = [param, param^2]
y = [grad, grad * param + 1]
q = grad
alphas = []
for i in range(len(s) - 1, -1, -1):
    alphas = [sum(s[i] * q) / sum(y[i] * s[i])] + alphas
    q -= alphas[0] * y[i]
for i in range(len(s)):
    q += s[i] * (alphas[i] - sum(y[i] * q) / sum(y[i] * s[i]))
param -= q
"""


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2, 3,]",
        "[]",
        "[[1, 2], [3, [4, 'a']]][1]",
        "[[1, 2], [3, [4, 5]]][-1][-1][0]",
        "[1] + [] + [2, 3]",
        "len([[1, 2], 3])",
        "[1, 2, 3, 4][1:]",
        "[1, 2, 3, 4][:-1]",
        "[1, 2, 3, 4][::-1]",
        "[1, 2, 3, 4][-9:9:2]",
        "[1, 2, 3, 4][3:1]",
        "range(3)",
        "range(-1)",
        "range(2, 5)",
        "range(7, -2, -3)",
        "2 in range(3)",
        "'b' not in ['a', 'b'][:1]",
        "([1] if 2 < 1 else [2, 3])[1]",
    ],
)
def test_expression_equals_python(text):
    def convert_lists(value):
        return tuple(map(convert_lists, value)) if isinstance(value, list | range) else value

    optimizer = build_optimizer("param -= grad", f"_value = {text}")
    assert optimizer.hyper["_value"] == convert_lists(eval(text))


@pytest.mark.parametrize(
    "body",
    [
        "a, b = 1, 2\na, b = b, a + b\nparam = 10 * a + b",
        "a, b = [3, 4]\nparam = 10 * a + b",
        "param = 0\nfor a, b in [[1, 2], [3, 4]]:\n    param = 10 * param + a * b",
        "for i in range(3):\n    for j in range(i): param = 10 * i + j",
        "i = 7\nfor i in []: param = 1\nparam = i",
        "x = [1, 2]\nfor item in x:\n    x = x + [item]\nparam = len(x)",
        "x = [[1, 2], [3]]\nx[0][-1] += 5\nx[1] = 9\nparam = 10 * x[0][1] + x[1]",
        "x = [1, 2]\nx[0], x[1] = x[1], x[0]\nparam = 10 * x[0] + x[1]",
    ],
)
def test_statements_equal_python(body):
    variables = {}
    exec(body, variables)
    assert run_rule(body) == [variables["param"]]


def test_element_assignment_does_not_change_another_name():
    assert run_rule("x = [1]\ny = x\ny[0] = 2\nparam = 10 * x[0] + y[0]") == [12]


def test_states_swap():
    body = "state a = 1\nstate b = 1\na, b = b, a + b\nparam = b"
    assert run_rule(body, steps=4) == [2, 3, 5, 8]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "x = [1, ['a', 2]]\nif step > 1: x = [step, ['a', grad]]\nparam = x[0] * x[1][1]",
            [2, 2, 3],
        ),
        ("a, b = [1, 2] if step == 2 else [3, 4]\nparam = a * b", [12, 2, 12]),
        ("a, b = split(step)\nparam = 10 * a + b", [23, 21, 31]),
        ("milestones = [1, 3]\nparam = step in milestones", [1, 0, 1]),
    ],
)
def test_run_time_values_select_elements(body, expected):
    assert run_rule(body, SPLIT, steps=3) == expected


def test_helper_forwards_several_results():
    helpers = SPLIT + "def forward(x): return split(x)\n"
    assert run_rule("a, b = forward(5)\nparam = 10 * a + b", helpers) == [51]


def test_iterations_have_the_states_of_repeat():
    def list_state_names(header):
        optimizer = build_optimizer(f"{header}\n    param -= smooth(grad)", "", SMOOTH)
        optimizer.init({"w": np.ones(2, np.float32)})
        return sorted(*optimizer.state["parameters"].values())

    expected = ["smooth[0]/m", "smooth[1]/m"]
    assert list_state_names("for _ in [5, 5]:") == list_state_names("repeat 2:") == expected


@make_config_mark([CONFIGS[0], pytest.param(CONFIGS[-1], marks=pytest.mark.exhaustive)])
def test_two_loop_recursion_equals_dense_bfgs_update(config):
    param, grad = np.array([1, 2, 3], np.float32), np.array([0.5, -0.25, 1], np.float32)
    inverse_hessian = np.eye(3)
    for s, y in [(param, grad), (param**2, grad * param + 1)]:
        projection = np.eye(3) - np.outer(s, y) / (s @ y)
        inverse_hessian = projection @ inverse_hessian @ projection.T + np.outer(s, s) / (s @ y)
    optimizer = build_optimizer(TWO_LOOP_RECURSION, "", backend=config.backend)
    actual = config.make_step_function(optimizer)({"w": param}, {"w": grad})["w"]
    np.testing.assert_allclose(actual, param - inverse_hessian @ grad, atol=1e-5)


def test_contextual_keywords_and_list_functions_are_valid_names():
    helpers = "def len(for): return 2 * for\ndef range(x): return x + 1\ndef metric(x): return x\n"
    body = (
        "for, global = grad, 2\nmetric = len(for)\nif global: metric += range(global)\n"
        "state for_ = 0\nfor *= metric(metric)\nparam = for"
    )
    assert run_rule(body, helpers) == [5]


def test_trace_shows_loop_variables_and_new_elements():
    body = "x = [1]\nfor a in [2, 3]:\n    x += [a * grad]\nparam -= x[1] + x[2]"
    arrays = {"w": np.ones(2, np.float32)}
    rows = optdsl.trace(build_optimizer(body, ""), arrays, arrays, steps=1).rows["w"]
    names = [row.name for row in rows]
    assert names == ["param", "grad", "a[0]", "x[0].1", "a[1]", "x[1].2", "param"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = range(1e300)", "more than 1,000 elements"),
        ("x = [1]\nrepeat 1000: x += x", "more than 1,000 elements"),
        ("x = []\nrepeat 1000: x = [x]", "nests more than 8 deep"),
        ("x = range(1000)\nrepeat 1000: x = [x, x, x, x]", "including nested ones"),
        ("x = range(1000)\nfor a in x:\n    for b in x: y = 1", "50,000 expressions"),
        ("x = range(999)\nrepeat 1000:\n    repeat 9: y = x + [1]", "50,000 expressions"),
    ],
)
def test_list_past_limit_is_refused(body, message):
    with pytest.raises(optdsl.RuleError, match=f"E090.*{message}"):
        build_optimizer(body)


@pytest.mark.exhaustive
def test_list_at_limit_is_built_in_a_loop():
    assert run_rule("x = []\nfor i in range(1000): x += [i]\nparam = x[-1] + len(x)") == [1999]


def test_evaluate_reads_list_of_arguments_but_not_of_gradients():
    body = "x = [2, {}]\nparam -= grad\nevaluate param * x[1]"
    assert run_rule(body.format(3), use_evaluation_weights=True) == [-3]
    with pytest.raises(optdsl.RuleError, match=r"E206.*`x`"):
        run_rule(body.format("grad"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for a, b in [[1, 2]]: param -= a", ["`b` is never used"]),
        ("for _ in [1]: param -= grad", []),
        ("state h = 0 * param\nh[0] = 1\nparam -= h", []),
        ("state h = 0\nfor h in [1]: param -= h", []),
        ("param[0] = 1", []),
    ],
)
def test_lint_follows_loop_and_subscript_targets(body, expected):
    text = "optimizer rule():\n" + textwrap.indent(body, "    ")
    assert [warning.message for warning in load_text(text).warnings] == expected

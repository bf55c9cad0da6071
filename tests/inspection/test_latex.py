import re
import shutil
import subprocess

import pytest

import optdsl
from optdsl import std
from optdsl.inspection.equations import render_algorithm_boxes
from optdsl.inspection.latex.algorithm import render_algorithm, render_document
from optdsl.inspection.latex.text import format_number
from tests.support.programs import build_optimizer

SPECIAL_CHARACTER_RULE = r"""
optimizer скорость(β1 = 0.9, x̂ = 1, 率 = 2, a__ = 3, mode = "} \\undefined{$ & # % ^^5c ~ <b>"):
    "Costs $5 & 100% of {x_1}, \\end{array} <i>naïve</i> ^ ~ | α ×\n\nand [more]."
    param -= β1 * x̂ * 率 * a__ * grad if mode == "`]\t" else 0
"""


def render_box(body, arguments="a = 1, b = 2, c = 3"):
    return render_algorithm(build_optimizer(body, arguments).hyperparameters.definitions[""], {})


def render_loop_lines(body, **keywords):
    """Return the lines of the loop body, without spacing commands."""
    lines = re.findall(
        r"scriptstyle \d+}\\quad & (.*?)(?: \\\\(?:\[-.*)?)$", render_box(body, **keywords), re.M
    )
    return [" ".join(re.sub(r"\\quad|\\[,;]", " ", line).split()) for line in lines[1:]]


pytestmark = pytest.mark.filterwarnings("ignore::optdsl.OptdslWarning")


def test_adam_uses_notation_of_paper():
    body = (
        "state m = 0\nm = beta1 * m + (1 - beta1) * grad\nm_hat = m / (1 - beta1^step)\n"
        "param -= lr * m_hat"
    )
    assert render_loop_lines(body, arguments="lr = 1, beta1 = 0.9") == [
        r"m_{t} \gets \beta_{1} m_{t-1} + (1 - \beta_{1}) g_{t}",
        r"\hat{m}_{t} \gets \frac{m_{t}}{1 - \beta_{1}^{t}}",
        r"\theta_{t} \gets \theta_{t-1} - \eta \hat{m}_{t}",
    ]


@pytest.mark.parametrize(
    ("source", "latex"),
    [
        ("a - (b - c)", "a - (b - c)"),
        ("a - -b", "a - (-b)"),
        ("-a * b", "-a b"),
        ("-a^2", "-a^{2}"),
        ("(-a)^2", "(-a)^{2}"),
        ("(a^b)^c", "(a^{b})^{c}"),
        ("a^(1 / b)", "a^{1 / b}"),
        ("a / b * c", r"\frac{a}{b} c"),
        ("a * 2", r"a \cdot 2"),
        ("2 * (a / b)", r"2 \cdot \frac{a}{b}"),
        ("1e-3^a", "(10^{-3})^{a}"),
        ("a * (b > c)", r"a \mathbf{1}\!\left[b > c\right]"),
        ("lerp(a, b, c)", "(1 - c) a + c b"),
        ("lerp(a, b, 1 - c)", "c a + (1 - c) b"),
        ("(param * grad) @ grad.T", r"(\theta_{t-1} \odot g_{t}) g_{t}^{\top}"),
    ],
)
def test_formula_preserves_precedence(source, latex):
    assert render_loop_lines(f"x = {source}") == [rf"x \gets {latex}"]


def test_state_read_before_assignment_has_previous_subscript():
    first, second = render_loop_lines("state m = 0\nparam -= m\nm = grad")
    assert first.endswith("- m_{t-1}")
    assert second == r"m_{t} \gets g_{t}"


def test_state_unassigned_in_branch_is_carried_forward():
    lines = render_loop_lines("state m = 0\nif step > a:\n    m = grad\nparam -= m")
    assert lines[2:4] == [r"\textbf{else}", r"m_{t} \gets m_{t-1}"]
    assert lines[4].endswith("- m_{t}")


def test_state_is_carried_forward_before_loop():
    lines = render_loop_lines("state m = 0\nrepeat 2:\n    m += grad\nparam -= m")
    assert [lines[0], lines[2]] == [r"m_{t} \gets m_{t-1}", r"m_{t} \gets m_{t} + g_{t}"]


def test_symbols_are_distinct():
    (line,) = render_loop_lines(
        "param -= lr * eta * theta * t", arguments="lr = 1, eta = 1, theta = 1, t = 1"
    )
    assert line.startswith(r"w_{k} \gets w_{k-1} - \text{lr} \cdot \eta")


@pytest.mark.parametrize(
    ("value", "latex"),
    [(5.0, "5"), (0.999, "0.999"), (1e-8, "10^{-8}"), (0.0025, r"2.5 \times 10^{-3}")],
)
def test_format_number_selects_notation(value, latex):
    assert format_number(value) == latex


def test_callees_are_rendered_once():
    titles = [
        re.search(r"\\text\{(\w+)\}", box)[1] for box in render_algorithm_boxes(std.adam.definition)
    ]
    assert titles == ["adam", "add", "scale"]


def test_optimizer_shows_hyperparameters_inner_rule_and_schedule():
    latex = std.lookahead(std.sgd(lr=std.cosine(0.25, 100)), k=7)._repr_latex_()
    for part in ("k = 7", r"\text{inner} = \text{sgd}", r"\eta = \text{cosine}", "= 0.25"):
        assert part in latex


def test_strings_are_escaped_for_latex_and_html():
    (latex,) = render_algorithm_boxes(optdsl.loads(SPECIAL_CHARACTER_RULE)["скорость"].definition)
    assert r"\undefined" not in latex
    assert latex.count(r"\end{array}") == 1
    assert not re.search(r"<[a-z/]|(?<!\\)[$#%]", latex)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_library_rules_compile_with_pdflatex(tmp_path):
    rules = [*(std[name] for name in std), optdsl.loads(SPECIAL_CHARACTER_RULE)["скорость"]]
    boxes = render_algorithm_boxes(*(rule.definition for rule in rules))
    (tmp_path / "all.tex").write_text(render_document(boxes), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    assert f"({len(boxes)} pages" in result.stdout
    assert "Missing character" not in (tmp_path / "all.log").read_text(errors="replace")

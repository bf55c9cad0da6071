"""LaTeX of lists, subscripts, loops, global states, metrics and overrides."""

import shutil
import subprocess

import pytest

from optdsl.diagnostics.source import Source
from optdsl.frontend.semantic.modules import Module
from optdsl.frontend.syntax.parser import parse_source
from optdsl.inspection.latex.algorithm import render_algorithm, render_document

RULE = """
def split(x):
    return x, -x

optimizer rule(inner, table = [[1, -2], [3, 4]], ragged = [[1], [2, [3]], []], lr = inner.lr):
    input loss = 0
    global state rate = lr
    state history = full(0, 4, rows(param))
    global state first_loss = loss
    rate *= 2
    a, b = split(grad)
    a, b = b, a
    history[(step - 1) % 4] = grad[..., :lr / 2].T[1::2]
    for c, d in table:
        history[0, :] += c * a + d * b
    values = [1] if 2 in ragged[0] else [2]
    metric update_rms = rms(normal(2, 3), axis = [-2, -1])
    grad = gradient_at(param) * hessian_product(grad) * loss_at(param)
    inner(lr = rate)
"""
LONG_LISTS = {"table": ((1.0, 2.0),) * 1000, "ragged": (("$", True), tuple(map(float, range(99))))}


def render_rule(name="rule", **values):
    source = Source("rule.opt", RULE)
    module = Module(source, parse_source(source).declarations)
    return render_algorithm(module.definitions[name], values)


@pytest.mark.parametrize(
    "expected",
    [
        r"\text{table} = \begin{bmatrix} 1 & -2 \\ 3 & 4 \end{bmatrix}",
        r"\left[\left[1\right], \left[2, \left[3\right]\right], \left[\right]\right]",
        r"\eta = \text{inner.lr}",
        r"\textbf{Global state:}\;\, & \text{rate}_{0} \gets \eta",
        r"\textbf{receive}\;\,\text{loss}_{t}\;\,\textbf{or use}\;\,0",
        r"a, b \gets b, a",
        r"\text{history}_{t} \gets \text{history}_{t-1}",
        r"\text{history}_{t}\mathopen{}\left[(t - 1) \bmod 4\right] \gets",
        r"g_{t}\mathopen{}\left[\ldots, {:}{\eta / 2}\right]^{\top}",
        r"\left[{1}{:}{:}{2}\right]",
        r"\textbf{for}\;\,c, d \in \text{table}\;\,\textbf{do}",
        r"\textbf{report}\;\,\text{update",
        r"\text{normal}(2, 3)",
        r"\nabla\mathcal{L}\left(\theta_{t-1}\right)",
    ],
)
def test_box_contains_construct(expected):
    assert expected in render_rule()


def test_several_results_have_no_brackets():
    assert r"\textbf{return}\;\,x, -x" in render_rule("split")


def test_long_list_argument_is_abbreviated():
    assert r"\left[0, 1, 2, \ldots, 98\right]" in render_rule(**LONG_LISTS)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_boxes_compile_with_pdflatex(tmp_path):
    boxes = [render_rule(), render_rule("split"), render_rule(**LONG_LISTS)]
    (tmp_path / "rule.tex").write_text(render_document(boxes), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "rule.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    assert "(3 pages" in result.stdout

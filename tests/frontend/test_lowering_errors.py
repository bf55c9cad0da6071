"""Snapshots of each lowering diagnostic, together with the source that causes it."""

import pytest

from optdsl.compiler.validate import generate_sample_invocations
from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.render import render_diagnostics
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import ParameterSpec
from optdsl.frontend.semantic.modules import load_text
from tests.frontend.invalid_rules import SGD_STEP, make_rule_source
from tests.golden import GoldenCheck

SMOOTH = "transform smooth(g):\n    state m = 0\n    m = lerp(g, m, 0.9)\n    return m\n"

# The last declaration of each case is lowered for the given shape, or (4, 3) by default.
CASES_BY_CODE: dict[Code, list[str | tuple[str, tuple[int, ...]]]] = {
    Code.SET_ON_ONE_PATH: [
        make_rule_source("if step > 10:", "    scale = 0.5", f"{SGD_STEP} * scale")
    ],
    Code.STATE_UNDER_CONDITION: [
        make_rule_source(
            "if step > 10:", "    state m = 0", "    m += grad", "    param -= lr * m"
        ),
        make_rule_source("if step < 10: return", "state m = 0", "m += grad", "param -= lr * m"),
    ],
    Code.REQUIRE_AT_RUN_TIME: [
        make_rule_source("if step > 10:", "    require lr > 0", SGD_STEP),
        make_rule_source("length = norm(grad)", "require length > 0", SGD_STEP),
    ],
    Code.STATE_UNDER_TENSOR_CONDITION: [
        SMOOTH + make_rule_source("if grad > 0:", "    param -= lr * smooth(grad)"),
    ],
    Code.NOT_STATIC: [
        make_rule_source("param -= [lr, 1][step % 2]", "for i in range(step): param -= i"),
        make_rule_source("a = [1] if step > 1 else [1, 2]", "b = [1] if step > 1 else 1"),
        make_rule_source("repeat step:", f"    {SGD_STEP}"),
        make_rule_source("param -= lr * sum(grad, axis = step % 2)"),
        make_rule_source(
            'mode = "early" if step < 10 else "late"', 'if mode == "early":', f"    {SGD_STEP}"
        ),
    ],
    Code.EVALUATE_READS: [
        make_rule_source("change = lr * grad", "param -= change", "evaluate param + change")
    ],
    Code.INPUT_CONFLICT: [
        "transform scaled(g):\n    input h\n    return g / h\n"
        + make_rule_source("input h like param", "param -= lr * h * scaled(grad)")
    ],
    Code.NOT_GLOBAL: [
        make_rule_source("global state t = 0", "t += norm(grad)", "param -= lr * grad / t"),
        make_rule_source(
            "global state t = 1", "if step % 2:", "    t += 1", "param -= lr * grad / t"
        ),
    ],
    Code.WRONG_KIND: [
        make_rule_source("x = [1, 2]", "a = lr * x", "b = x * 2", "c = x + 1", "if x: return"),
        make_rule_source("for i in 3: param -= i", "n = len(grad)", "a, b = lr", "c = 1 in lr"),
        make_rule_source("x = [[1]]", "a = x[0, 0]", "x[:1] = [2]"),
        make_rule_source('param -= lr * "grad"'),
        make_rule_source('if lr == "auto":', f"    {SGD_STEP}"),
        make_rule_source("if matches(1):", f"    {SGD_STEP}"),
        "optimizer twice(inner):\n    repeat 2: inner()\n" + make_rule_source("twice(lr)"),
        "def per_element(x): return x / size\nschedule rule(t): return per_element(t)\n",
        "initializer rule(): return param / global_norm(param)\n",
    ],
    Code.SHAPE_MISMATCH: [
        make_rule_source("param -= lr * grad.T"),
        make_rule_source("param = lr * grad @ grad.T"),
        make_rule_source("param -= lr * grad @ grad"),
        make_rule_source("w, q = eigh(grad)", "param -= lr * w * q"),
        make_rule_source("param -= lr * as_param(grad @ grad.T)"),
        (make_rule_source("param = as_matrix(param - lr * grad)"), (4, 2, 3)),
        (make_rule_source("param -= lr * as_param(grad.T)"), (2, 3)),
        (make_rule_source("param -= lr * (grad + sum(as_matrix(grad), axis = 1))"), (4, 2, 3)),
        (make_rule_source("param -= lr * grad @ reshape(grad, 2, 3, -1)"), (4, 2, 3)),
        make_rule_source("param -= lr * cholesky(grad)"),
        make_rule_source("param -= lr * solve_triangular(grad.T @ grad, grad, true)"),
    ],
    Code.NOT_A_MATRIX: [
        (make_rule_source("param -= lr * grad @ grad.T @ grad"), (5,)),
        make_rule_source("state q = 0", "q = q @ grad @ grad.T", "param -= lr * q @ grad"),
    ],
    Code.MISSING_AXIS: [
        (make_rule_source("param -= lr * mean(grad, axis = 1)"), (5,)),
        (make_rule_source(f"{SGD_STEP} / fan_in"), (5,)),
        make_rule_source("param -= lr * mean(grad, axis = [1, -1])"),
    ],
    Code.BAD_COUNT: [
        make_rule_source(
            "x = [1, 2]", "a = x[-3]", "b = x[0.5]", "c = x[::0]", "d = range(1, 2, 0)"
        ),
        make_rule_source("for a, b in [[1, 2, 3]]: param -= a * b"),
        make_rule_source("repeat 2.5:", f"    {SGD_STEP}"),
        make_rule_source("repeat -1:", f"    {SGD_STEP}"),
        make_rule_source("param -= lr * eye(0) @ grad"),
        make_rule_source("param -= lr * reshape(grad, -1, -1)"),
    ],
    Code.INDIVISIBLE: [
        make_rule_source("param -= lr * as_param(reshape(grad, 3, -1, cols(grad)))"),
        make_rule_source("param -= lr * as_param(reshape(grad, 5, 2))"),
        make_rule_source("param -= lr * as_param(reshape(grad, rows(grad) / 3, -1))"),
    ],
    Code.OUT_OF_RANGE: [
        make_rule_source("param -= lr * grad[1, 3]"),
        make_rule_source("param[4:] = 0"),
        make_rule_source("param -= lr * pad(grad, 0, 2)"),
    ],
    Code.MISSING_SIBLING: [make_rule_source('param -= lr * grad * sibling("scale")')],
    Code.NOT_SET: [
        (make_rule_source("if ndim == 2:", "    scale = 0.5", f"{SGD_STEP} * scale"), (5,))
    ],
    Code.NO_RETURN: [
        "def clipped(x):\n    if x > 1: return 1\n" + make_rule_source("param -= clipped(lr)")
    ],
    Code.REQUIRE_FAILED: [
        make_rule_source("require lr > 0 and lr >= 1", SGD_STEP),
        (make_rule_source('require ndim == 2, "this rule is for matrices"', SGD_STEP), (5,)),
    ],
}


@pytest.mark.parametrize("code", [code for code in Code if code.startswith(("E2", "E3"))])
def test_lowering_diagnostic_matches_snapshot(code: Code, golden: GoldenCheck) -> None:
    sections = []
    for case in CASES_BY_CODE[code]:
        text, shape = (case, (4, 3)) if isinstance(case, str) else case
        with pytest.raises(RuleError) as exc_info:
            lower_rule(
                *next(generate_sample_invocations(load_text(text).local_definitions[-1])),
                ParameterSpec("weight", shape),
            )
        diagnostics = exc_info.value.diagnostics
        assert {diagnostic.code for diagnostic in diagnostics} == {code}, render_diagnostics(
            diagnostics
        )
        sections.append(
            f"----- source\n{text}----- diagnostics\n{render_diagnostics(diagnostics)}\n"
        )
    golden(f"diagnostics/{code}_{code.name.lower()}.txt", "\n".join(sections))


def test_run_time_optimizer_selection_is_rejected() -> None:
    text = "optimizer switch(first, second):\n    if step > 10: first = second\n    first()\n"
    with pytest.raises(RuleError, match=r"E205.*cannot choose an optimizer"):
        lower_rule(
            *next(
                generate_sample_invocations(
                    load_text(text + make_rule_source("switch(sgd(), adam())")).local_definitions[
                        -1
                    ]
                )
            ),
            ParameterSpec("weight", (4, 3)),
        )

"""For each load-time diagnostic code, rule files that produce that code and no other."""

from optdsl.diagnostics.codes import Code


def make_rule_source(*lines: str) -> str:
    """Return the source of an optimizer with `lines` as its body."""
    return "optimizer rule(lr = 0.1):\n" + "".join(f"    {line}\n" for line in lines)


SGD_STEP = "param -= lr * grad"
HELPERS = """\
transform smooth(g, beta = 0.9):
    state m = 0
    m = lerp(g, m, beta)
    return m
optimizer descend(lr):
    param -= lr * grad
initializer nothing():
    return 0
"""
"""The text of `helpers.opt`, which is written to the directory of each case."""
USE_HELPERS = 'use "helpers.opt"\n'

CASES_BY_CODE: dict[Code, list[str | bytes]] = {
    Code.SYNTAX: [
        "optimizer rule(lr)\n    if lr > 0\n        param -= lr * grad\n",
        "optimizer rule:\n    param -= grad\n",
        "optimizer rule(lr: float = 1):\n    param -= grad\n",
        "optimiser rule(lr):\n    param -= lr * grad\n",
        "import numpy\nlr = 3\nuse other\n",
        make_rule_source("if step = 1:", "    return", "else if lr => 1:", "    return"),
        make_rule_source("if lr > 0 && step > 1:", "    param -= np.sqrt(grad)", "x = grad.abs()"),
        make_rule_source(
            "x = 2 lr", "y = lr (1 - lr) grad", "z = min(1 2)", "w = grad[]", "v = 1 +"
        ),
        make_rule_source("state m", "stat v = 0", "while lr > 0:", "    pass", "lr * grad"),
        make_rule_source("x = grad |> sign", "y = step // 2", "z = 1 if lr", "input h like grad"),
        make_rule_source(SGD_STEP, '"A late description."', "def f(x):", "    return x"),
        make_rule_source(SGD_STEP, "else:", "    return"),
        make_rule_source('require lr in ("a", "b")', "require lr > 0, lr", "x = 1 + \\", "    2"),
        make_rule_source("x = [i for i in range(3)]", "for i = 1:", "    global rate = lr"),
    ],
    Code.BAD_CHARACTER: [
        make_rule_source("v = grad²", "w = v⁻¹", "x = 1 − lr", "y = gradᵀ", "z = 2×lr"),
        make_rule_source("require lr > 0, “positive”", "x = lr\u200b", "y = $lr", "z = \x1b[2J]"),
    ],
    Code.UNCLOSED: [
        make_rule_source("x = sqrt(abs(grad)", SGD_STEP),
        "optimizer rule(lr = 1,\n               eps = 2:\n    state m = 0\n",
        make_rule_source("x = sqrt(grad))", "y = lr in [1, 2)"),
        make_rule_source('"Never ends.', 'x = matches("*bias)'),
        make_rule_source('"""Never ends.', SGD_STEP),
    ],
    Code.INDENTATION: [
        "optimizer rule(lr):\nparam -= lr * grad\n",
        make_rule_source("if lr > 0:"),
        make_rule_source("x = 1", "  y = 2", "z = 3"),
        make_rule_source("if lr > 0:", "    x = 1", "  y = 2"),
        make_rule_source("if lr > 0: return", "    x = 1"),
        make_rule_source("x = 1") + "\ty = 2\n",
        make_rule_source("x = grad", "    |> sign()"),
        make_rule_source("x = grad +", "    param"),
    ],
    Code.MIXED_PIPE: [
        make_rule_source("x = lr * grad |> sign()", "y = grad |> sign() * lr", "z = 2 |> sqrt()"),
        make_rule_source(
            "x = grad |> sign() if lr else 0", "y = -grad |> abs()", "z = grad.T |> abs()"
        ),
    ],
    Code.NOT_UTF8: [make_rule_source("# café", SGD_STEP).encode("latin-1")],
    Code.USE_UNREADABLE: ['use "missing.opt"\nuse "."\n' + make_rule_source("from_missing(lr)")],
    Code.USE_CYCLE: ['use "rule.opt"\n'],
    Code.LIMIT: [make_rule_source("param -= " + "-" * 60 + "lr")],
    Code.UNKNOWN_NAME: [
        make_rule_source("param -= lr * gard", "m = 0.9 * m + gard", "x = True", "y = sqrt"),
        make_rule_source("q, _ = qr(grad)", "param -= _"),
        "def f(a = b, b = 1):\n    return a\n",
    ],
    Code.UNKNOWN_FUNCTION: [
        make_rule_source("x = sqrtt(grad)", "y = pow(x, 2)", "param -= lr(x + y)")
    ],
    Code.RESERVED_NAME: [
        "optimizer rule(grad, learning_rate, seed = 0):\n    state step = 0\n",
        "optimizer rule(lr, schedule = 1):\n    input = 2\n",
    ],
    Code.DUPLICATE: [
        "def f(x, x):\n    a, a = qr(x)\n    return a\ndef f():\n    return 1\n",
        make_rule_source("state m = 0", "state m = 1", "state lr = 0"),
        USE_HELPERS + "def smooth(x):\n    return x\n",
    ],
    Code.NOT_VISIBLE: [
        make_rule_source("x = grad", "param -= x.data"),
        "def f(x):\n    return x * grad\nschedule s(t):\n    return step / size\n",
        "initializer i():\n    return grad\n",
        "optimizer rule(lr = 1 / step):\n    param -= lr * grad\n",
    ],
    Code.READ_ONLY: ["transform f(g):\n    grad *= 2\n    step += 1\n    return g\n"],
    Code.MISPLACED_STATEMENT: [
        "def f(x):\n    state m = 0\n    input loss\n    evaluate m\n    return x\n",
        make_rule_source("repeat 2:", "    state m = 0", "    return"),
        make_rule_source("for i in [1]:", "    global state m = i", "    return"),
    ],
    Code.FORBIDDEN_CALL: [
        USE_HELPERS + "def f(x):\n    return smooth(x)\nschedule s(t):\n    return uniform()\n",
        USE_HELPERS + make_rule_source("param = nothing()", "evaluate smooth(param)"),
        USE_HELPERS + make_rule_source("param[smooth(1)] += lr", "metric m = smooth(grad)"),
    ],
    Code.BAD_ARGUMENTS: [
        "optimizer wrap(inner):\n    inner(1, lr = 1, lr = 2)\n    x = range(3, stop = 5)\n",
        make_rule_source(
            "a = sqrt(1, 2)", "b = lerp(a, a)", "c = max(grad)", "d = sum(grad, dim = 0)"
        ),
        USE_HELPERS
        + make_rule_source(
            "a = smooth(grad, bta = 1)", "b = smooth(a, g = a)", "c = smooth(g = a, 1)"
        ),
    ],
    Code.UNPACKING: [
        make_rule_source("q = qr(grad)", "u, s = svd(grad)", "a, b = grad", "c, d = abs(a)"),
        "def pair(x): return x, -x\n"
        + make_rule_source("a = pair(1)", "b, c = 1, 2, 3", "d = 0,5"),
    ],
    Code.RECURSION: [
        "def f(x):\n    return g(x)\ndef g(x):\n    return f(x)\n",
        "def sqrt(x):\n    return sqrt(abs(x))\n",
    ],
    Code.BAD_RETURN: [
        make_rule_source("return param - lr * grad"),
        "def f(x):\n    y = x\ntransform t(g):\n    return\n",
    ],
    Code.UNREACHABLE: [
        make_rule_source("if lr > 0:", "    return", "else:", "    return", SGD_STEP)
    ],
    Code.REQUIRE_READS: [
        make_rule_source("state m = 0", "input loss", "require m < norm(grad) * loss")
    ],
    Code.NO_FIRST_ARGUMENT: ["transform f():\n    return grad\nschedule s():\n    return 1\n"],
    Code.OPTIMIZER_AS_VALUE: [
        USE_HELPERS + make_rule_source("param = descend(lr)"),
        "optimizer wrap(inner):\n    param = inner()\n",
    ],
    Code.RESULT_DROPPED: [USE_HELPERS + make_rule_source("grad |> smooth()", SGD_STEP)],
    Code.UNUSED_VALUE: [make_rule_source("clipped = clamp(grad, -1, 1)", "input loss", SGD_STEP)],
    Code.UNUSED_ARGUMENT: [make_rule_source("param -= 0.1 * grad")],
    Code.STATE_NEVER_UPDATED: [make_rule_source("state m = 0", "param -= lr * (0.9 * m + grad)")],
    Code.PARAM_NEVER_CHANGED: [make_rule_source("grad *= lr")],
}

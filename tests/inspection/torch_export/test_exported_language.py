"""Each built-in, and each construct that Python lacks, against the `numpy` backend."""

import textwrap

import numpy as np
import pytest

from optdsl.diagnostics.errors import UnavailableError
from optdsl.frontend.semantic import builtins
from tests.inspection.torch_export.exported import ExportedRun, export_source, load_rules
from tests.support.programs import build_optimizer

SHAPES = {"layers.0.weight": (4, 3), "layers.1.weight": (3, 3), "layers.1.scale": (3, 1)}
GRAM = "(grad @ grad.T + diag(position(grad[:, :1], 0) + 1))"
OPERANDS = ("0.3", "(step / 7)", "(tanh(grad)^2 / 2)", "(0.25 if flag else mean(grad)^2 / 9)")
EXPRESSIONS = {
    **{
        name: " + ".join(f"{name}({x})" for x in OPERANDS)
        for name, signature in builtins.ELEMENTWISE.items()
        if len(signature.required) == 1
    },
    **{
        name: " + ".join(f"{name}({x}, {y}{extra})" for x in OPERANDS for y in OPERANDS)
        for name, extra in {
            "min": "",
            "max": ", 0.1",
            "atan2": "",
            "clamp": ", 0.28",
            "lerp": ", 0.2",
        }.items()
    },
    **{
        name: " + ".join(
            f"{name}({x})"
            for x in ("2", "grad", "grad, axis = 0", "grad, axis = []", "grad, axis = matrix_axes")
        )
        for name in builtins.REDUCTIONS
    },
    **{name: f"{name}(grad) + {name}(2) + {name}(grad > 0)" for name in builtins.GLOBAL_REDUCTIONS},
    **{name: name for name in builtins.PARAMETER_ATTRIBUTES},
    **{
        name: f"len({name}) + {name}[-1]" for name in ("matrix_axes", "fan_in_axes", "fan_out_axes")
    },
    "role": 'role == "hidden"',
    "pi": "pi",
    "inf": "min(inf, 2)",
    "uniform": "uniform() + uniform(1, cols(grad), key = step / 2)",
    "normal": "normal() + normal(shape(grad), key = sum(grad))",
    "sort": "sort(grad, 0)",
    "argsort": "argsort(grad > 0, -1)",
    "sort_rank": "sort_rank(grad, 0)",
    "full": "full(2, shape(grad)) + full(sum(grad), 1, cols(grad))",
    "concatenate": "concatenate([grad[1:], 7], 0) + concatenate([1, step], 0)[1]",
    "pad": "pad(grad[1:], 0, rows(grad))",
    "take": "take(grad, argsort(grad, 0), 0) + take(grad, full(-1, 1), 0)",
    "quantile": "quantile(grad, 0.3) + quantile(grad, 1 / step, 0)",
    "gradient_at": "gradient_at(param + grad)",
    "loss_at": "loss_at(2 * param)",
    "hessian_product": "hessian_product(grad)",
    "sibling": 'sum(sibling("weight"))',
    "has_sibling": 'has_sibling("scale")',
    "rows": "rows(grad.T) + rows(2)",
    "cols": "cols(grad)",
    "length": "length(grad, -1)",
    "position": "position(grad, 0)",
    "as_matrix": "as_param(as_matrix(grad, 1)) + as_matrix(grad)",
    "matches": 'matches("*.1.*")',
    "as_matrices": "amax(as_matrices(grad, rows(grad))) + sum(as_matrices(1))",
    "from_matrices": "from_matrices(as_matrices(grad)) + from_matrices(1)",
    "as_param": "as_param(reshape(grad, -1)) + sum(as_param(1))",
    "shape": "shape(grad)[0] + len(shape(1))",
    "reshape": "reshape(grad, size / cols(grad), -1) + sum(reshape(step, 2, 3))",
    "swap_axes": "swap_axes(grad.T, 0, 1)",
    "cholesky": f"cholesky({GRAM}) @ grad",
    "matmul": 'matmul(matmul(grad, grad.T), grad, "bfloat16")',
    "solve_triangular": f"solve_triangular({GRAM}, grad, flag)",
    "eye": "eye(rows(grad), cols(grad))",
    **dict.fromkeys(("qr", "eigh", "svd"), "first[:1, :1] + last @ grad"),
    "len": "len([1, [2, 3]])",
    "range": "range(5, 0, -2)[1] + len(range(3) + [1])",
}
HELPERS = """
transform smooth(x):
    state average = 0
    average = lerp(average, x, 0.5)
    return average * step

def piecewise(x, limit = 0.5):
    if x > limit:
        if flag_value():
            return 2 * x
        x = 3
    elif x < -limit:
        return 0
    return x + 1

def flag_value():
    return ndim == 2

optimizer descend(lr = 0.1, scale = 2 * lr):
    param -= lr * scale * grad

optimizer normalize(lr = 0.1):
    param -= lr * grad / global_norm(grad) / step

optimizer every(inner, k = 2):
    if step % k == 0:
        inner()

optimizer halve(inner):
    inner(lr = inner.lr / 2)
"""
BODIES = {
    "division_by_zero": "x = 1 / (step - 1)\nparam -= grad * min(x, 2) * min(1, step / (lr - lr))",
    "invalid_operands": "x = sqrt(step - 2) + log(step - 1) + (step - 2)^0.5 + step % (step - 1)\n"
    "param -= x if step > 2 else min(1, exp(1000 * step)) + min(2, 10^(200 * step))",
    "large_integers": "state x = 1\nx *= 100000000\n"
    "param -= grad * x / 10^30 + grad * step^40 / 1e24",
    "booleans": "a, b = grad > 0, param > 0\nparam -= (a + b) - flag - -a + (1 - b) + (step and 3)"
    " + (grad or not flag) + (not a) + (a == b) + 0.1 * a",
    "chained_comparison": "param -= (-0.5 < smooth(grad) < 0.5) + (sign(grad) in [1, 2])",
    "runtime_and": "x = step > 1 and sum(smooth(grad)) > 0\nparam -= x",
    "static_and": "param -= norm(grad[5]) > 0 and ndim == 7",
    "unexpanded_state": "state m = 0.5\nparam -= sum(m)\nm = grad if step != 2 else 1",
    "unexpanded_variable": "x = 1\nif step > 1:\n    x = grad\n"
    "param -= sum(x) + norm(2 if step > 1 else grad)",
    "unexpanded_operands": "x = grad if step > 1 else 1\n"
    "param -= sum(x + (1 if flag else grad)) + x @ grad.T @ grad + mean(x * grad[:1])",
    "equal_partial_shapes": "state s = grad.T @ grad\nif step % 2 == 0:\n    s = 2 * s\n"
    "param -= sum(s) + sum(full(1, 2) if isfinite(sum(grad)) else full(step, 2))",
    "checked_index": "state m = 0\nm += grad\nparam -= m[round(tanh(sum(m))), 0] * m",
    "broadcast_param": "param = grad[:1]\nparam += sum(param)",
    "assignment_order": "x, i = [1, 2], 0\nx[i], i = 5, 1\nparam -= x[i] * grad",
    "static_choice": "param -= sum(1 if flag else grad)",
    "reduced_state": "state r = 2\nparam -= mean(r, axis = 0)\n"
    "r = mean(grad, axis = -1) if step != 2 else 1",
    "state_or_variable": "if rows(grad) > 3:\n    state m = 0\nelse:\n    m = 2\nm += grad\n"
    "param -= m",
    "state_in_both_branches": "if rows(grad) > 3:\n    state m = 0\nelse:\n    state m = 1\n"
    "m += grad\nif step == 2:\n    return\nparam -= m",
    "aliased_state": "state old_grad = grad\nstate old_param = param\n"
    "param -= old_grad + old_param\nold_grad = grad",
    "masked_reduction": "x = grad\nif grad > 0:\n    x = 2 * x\n    y = sum(x)\n"
    "elif grad < -0.5:\n    y = 1\nelse:\n    y = 2\nparam -= x + y",
    "masked_loop": "state m = 0\nif grad > 0:\n    repeat 2:\n        m += grad\n"
    "    if step > 1:\n        descend()\nparam -= m",
    "masked_return": "param -= piecewise(grad) + piecewise(0.75) + piecewise(sum(grad))\n"
    "if step > 1:\n    if grad > 0:\n        return\n    param *= 2\nparam += 1",
    "masked_list": "x = [1, grad]\nif grad > 0:\n    x = [param, 2]\nparam -= x[0] * x[1]",
    "swap": "state a = 1\nstate b = 0\na, b = b, a + grad\nparam, grad = a, 1\nparam += sum(grad)",
    "lists": "x = [[1, 2], [3, step]]\ny = x\nx[1][0] = grad\nfor i, j in x + [y[1]]:\n"
    "    param += i * j",
    "slices": "x = grad\nx[::-2, -1:] = 1\nx[step % 2][0], y = 5, x[..., ::-1]\n"
    "param -= x + y + grad",
    "calls_in_loops": "for rate in [1, 2]:\n    repeat 2:\n"
    "        param -= rate * smooth(grad) * uniform()\n"
    "        if rows(grad) == 3 + rate - 1:\n            grad /= global_norm(grad)",
    "skipped_reduction": "x = global_max(grad) if rows(grad) > 3 else 1\n"
    "param -= global_sum(x * grad)",
    "global_state": "global state total = full(1, 2)\ntotal[0] += global_sum(grad)\n"
    "param -= sum(total) / global_step",
    "inner_optimizers": "every(descend())\nevery(normalize(0.3), 3)\nhalve(every(descend(0.2)))\n"
    "halve(halve(normalize()))",
    "conditional_evaluate": "state m = 0\nm += grad\nif step < 3:\n    return\n"
    "evaluate param - lr * m",
    "input_default": "input rate = 2 * step\ninput v like param = 1\nparam -= rate * sum(v)",
    "evaluate": "state m = 0\nrate = 2\nevaluate param + rate * m * step\nrate = 3\n"
    "m += grad\nparam -= rate * m",
}


def assert_matches_backend(body, helpers=HELPERS, step_count=4):
    random = np.random.default_rng(0)

    def make_random_tree():
        return {name: random.uniform(-1, 1, shape) for name, shape in SHAPES.items()}

    def evaluate_model(weights):
        return sum(np.sum(x**2) for x in weights.values()), {k: 2 * x for k, x in weights.items()}

    def evaluate_exported_model():
        loss, grads = evaluate_model(run.get_params())
        run.set_gradients(grads)
        return loss

    params = make_random_tree()
    header = "optimizer rule(lr = 0.5, flag = true):\n"
    rule = load_rules(helpers + header + textwrap.indent(body, "    ")).rule
    reference, run = rule(backend="numpy", seed=0), ExportedRun(rule(seed=0), params)
    print(run.module.source)
    has_closure = any(name in body for name in builtins.MODEL_EVALUATIONS)
    for _ in range(step_count):
        grads = evaluate_model(params)[1] if has_closure else make_random_tree()
        actual = run.run_step(grads, evaluate_exported_model if has_closure else None)
        reference.update(params, grads, closure=lambda: evaluate_model(params))
        evaluated = run.get_evaluation_params()
        for name, expected in reference.evaluation_parameters(params).items():
            np.testing.assert_allclose(actual[name], params[name], 1e-8, 1e-8, equal_nan=False)
            np.testing.assert_allclose(evaluated[name], expected, 1e-8, 1e-8)


def format_builtin_statements(name):
    statement = f"total += sin({EXPRESSIONS[name]})"
    if name in ("qr", "eigh", "svd"):
        return f"first, {'_, ' * (name == 'svd')}last = {name}({GRAM})\n{statement}"
    return statement


def test_all_builtins_match_backend():
    """A new built-in needs a translation in `builtin_calls.py`, and an expression here."""
    names = [*builtins.FUNCTIONS, *builtins.PARAMETER_ATTRIBUTES, *builtins.CONSTANTS]
    lines = ["total = 0", *map(format_builtin_statements, names), "param -= lr * total / 100"]
    assert_matches_backend("\n".join(lines), helpers="", step_count=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_builtin_matches_backend(name):
    assert_matches_backend(f"total = 0\n{format_builtin_statements(name)}\nparam -= total", "")


@pytest.mark.parametrize("name", BODIES)
def test_construct_matches_backend(name):
    assert_matches_backend(BODIES[name])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("state r = 1\nparam -= sum(r)\nr = mean(grad, axis = 0)", r"`sum\(r\)` at .*full\(0"),
        ("param -= sum(mean(grad, axis = 1) if step > 1 else mean(grad, axis = 0))", "smaller"),
        ("x = grad[:1]\nif step > 1:\n    x = grad\nparam -= rows(x)", r"`rows\(x\)`.*smaller"),
        ("state s = full(1, 1, 1)\nparam -= norm(s)\ns = grad.T @ grad", "smaller"),
        ("state s = grad.T @ grad\nparam -= sum(s)\ns = mean(s, axis = 0)", "smaller"),
        ("state s = eye(1)\nparam -= global_sum(s)\ns = reshape(grad, -1, 1, 1)", "smaller"),
        ("param -= sum((grad if step > 1 else 1) * grad[:1])", "smaller"),
        ("param -= sum(concatenate([grad if step > 1 else 1, grad], 0))", "smaller"),
        (
            "x = 2\nif step > 1:\n    evaluate x * param\nparam -= grad",
            "above all run-time conditions",
        ),
        pytest.param(
            "if grad > 0:\n    if param > 0:\n        return\n" * 25 + "param -= grad",
            "more than 400,000",
            id="large",
        ),
    ],
)
def test_unsupported_construct_is_refused(body, message):
    with pytest.raises(UnavailableError, match=message):
        export_source(build_optimizer(body))


def test_read_of_computed_default_is_refused():
    rules = load_rules(HELPERS + "optimizer outer(inner):\n    inner(lr = inner.scale)")
    with pytest.raises(UnavailableError, match="`scale` has a computed default"):
        export_source(rules.outer(rules.descend()))

"""The rewrites of matrix products: where they apply, and that they keep the result."""

from collections import Counter

import numpy as np
import pytest

from optdsl import std
from optdsl.ir.ops import PRODUCT_OPS, Op
from optdsl.ir.verify import verify_program
from optdsl.passes.pipeline import PassOptions, run_passes
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer, lower_optimizer


def optimize_rule(optimizer, shape, **options):
    program = run_passes(lower_optimizer(optimizer, shape), PassOptions(**options))
    verify_program(program)
    return program


def classify_product(node):
    left, right = node.operands[:2]
    is_gram = any(
        view.op is Op.TRANSPOSE and view.operands == (matrix,)
        for view, matrix in ((left, right), (right, left))
    )
    return "gram" if is_gram else str(node.op)


def count_products(optimizer, shape=(6, 6), **options):
    program = optimize_rule(optimizer, shape, **options)
    return Counter(classify_product(node) for node in program.body if node.op in PRODUCT_OPS)


def run_rule(body, shape, config):
    generator = np.random.default_rng(0)
    param, grad = generator.normal(size=(2, *shape)).astype(np.float32) / shape[-1] ** 0.5
    step = config.make_step_function(build_optimizer(body, backend=config.backend))
    return param.astype(np.float64), grad.astype(np.float64), step({"w": param}, {"w": grad})["w"]


# Each has the kinds of its products other than `s`, and its value in NumPy.
SYMMETRY_CASES = {
    "s @ s": ({"gram": 1}, lambda p, g, s: s @ s),
    "s @ (lr * eye(rows(s)) - s / 3)": (
        {"symmetric_matmul": 1},
        lambda p, g, s: s @ (0.5 * np.eye(len(s)) - s / 3),
    ),
    "param @ s @ param.T": ({"matmul": 1, "symmetric_matmul": 1}, lambda p, g, s: p @ s @ p.T),
    "param.T @ (s @ param)": ({"matmul": 1, "symmetric_matmul": 1}, lambda p, g, s: p.T @ s @ p),
    "(param * grad[:1]) @ param.T + s": (
        {"symmetric_matmul": 1},
        lambda p, g, s: (p * g[:1]) @ p.T + s,
    ),
    "abs(s) @ abs(s).T": ({"gram": 1}, lambda p, g, s: abs(s) @ abs(s)),
    # Symmetric matrices that are not polynomials of each other do not commute.
    "s @ abs(s)": ({"matmul": 1}, lambda p, g, s: s @ abs(s)),
    "s @ (s + 1)": ({"matmul": 1}, lambda p, g, s: s @ (s + 1)),
    "s @ (s * s)": ({"matmul": 1}, lambda p, g, s: s @ (s * s)),
    "s @ (s * eye(rows(s)))": ({"matmul": 1}, lambda p, g, s: s @ np.diag(np.diag(s))),
    "s @ (grad.T @ grad)": ({"gram": 1, "matmul": 1}, lambda p, g, s: s @ g.T @ g),
    "(s * param[:1]).T": ({}, lambda p, g, s: (s * p[:1]).T),
    "(param * grad[:, :1]) @ param.T + s": (
        {"matmul": 1},
        lambda p, g, s: (p * g[:, :1]) @ p.T + s,
    ),
    "param @ s @ grad.T": ({"matmul": 2}, lambda p, g, s: p @ s @ g.T),
}


@pytest.mark.parametrize("expression", SYMMETRY_CASES)
def test_symmetry_is_inferred_only_where_it_holds(expression):
    expected_counts, compute_expected = SYMMETRY_CASES[expression]
    body = f"s = grad @ grad.T\nparam = {expression}"
    # Only the lengths make the rows and columns of a parameter equal.
    counts = count_products(build_optimizer(body))
    assert counts == Counter(expected_counts) + Counter(gram=1)
    param, grad, actual = run_rule(body, (300, 300), BackendConfig("numpy", "numpy"))
    np.testing.assert_allclose(actual, compute_expected(param, grad, grad @ grad.T), atol=2e-4)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((6, 6), {"gram": 10, "matmul": 5}),
        ((24, 6), {"gram": 7, "symmetric_matmul": 9, "matmul": 2}),
    ],
)
def test_all_square_products_of_newton_schulz_are_symmetric(shape, expected):
    assert count_products(std.muon(), shape) == expected


def test_tall_product_is_not_transposed_for_its_kernel():
    program = optimize_rule(std.muon(), (24, 6))
    kernel_operands = (x for node in program.body if node.is_pointwise for x in node.operands)
    assert Op.TRANSPOSE not in {operand.op for operand in kernel_operands}


ACCUMULATION_CASES = {
    "x = grad @ grad.T @ grad\nparam = lr * x - 3 * (tanh(param @ param.T) @ x)": (
        0,
        lambda p, g: (0.5 * np.eye(4) - 3 * np.tanh(p @ p.T)) @ g @ g.T @ g,
    ),
    "param = (2 * (param @ grad.T) - 3 * (grad @ grad.T)) @ param": (
        1,
        lambda p, g: (2 * p @ g.T - 3 * g @ g.T) @ p,
    ),
    "param = grad - (param @ grad.T) @ param": (1, lambda p, g: g - p @ g.T @ p),
    "param = lr * grad - (param @ grad.T) @ param": (0, lambda p, g: 0.5 * g - p @ g.T @ p),
}


@pytest.mark.parametrize("body", ACCUMULATION_CASES)
@pytest.mark.parametrize(
    "config", [BackendConfig("native", "numpy"), BackendConfig("mlx", "mlx")], ids=str
)
def test_sum_with_product_keeps_its_value(body, config):
    fused_count, compute_expected = ACCUMULATION_CASES[body]
    counts = count_products(build_optimizer(body), (4, 9), mlx_products=True)
    assert counts["add_matmul"] == fused_count
    param, grad, actual = run_rule(body, (4, 9), config)
    np.testing.assert_allclose(actual, compute_expected(param, grad), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "expected"), [("grad @ grad.T @ grad", Op.MATMUL), ("param", Op.ADD)]
)
def test_addend_moves_into_the_smaller_factor_unless_it_would_lose_precision(x, expected):
    optimizer = build_optimizer(f"x = {x}\nparam = lr * x + 3 * ((param @ param.T) @ x)")
    assert optimize_rule(optimizer, (4, 9)).outputs[-1].value.op is expected

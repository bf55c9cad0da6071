"""Reshapes, batches of matrices and lists of axes, against NumPy formulas."""

import numpy as np
import pytest

from optdsl import RuleError
from optdsl.compiler.specialize import specialize_rule
from optdsl.frontend.lowering.request import ParameterSpec
from tests.language.helpers import NUMPY_CONFIG
from tests.support.backend_configs import BACKENDS, make_config_mark, parametrize_backends
from tests.support.programs import build_optimizer

STACK = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype(np.float32)
parametrize_libraries = make_config_mark([BACKENDS[0], BACKENDS[2]])


def run_body(body, grad, config=NUMPY_CONFIG, steps=1):
    step = config.make_step_function(build_optimizer(body, "", backend=config.backend))
    params = {"w": np.zeros_like(grad)}
    for _ in range(steps):
        params = step(params, {"w": grad})
    return params["w"]


def specialize_body(body, shapes):
    resolved = build_optimizer(body, "block = 4").hyperparameters.resolve_group()
    return [
        specialize_rule(resolved.invocation, resolved.numeric_values, ParameterSpec("w", shape))
        for shape in shapes
    ]


FORMULAS = {
    "as_param(reshape(grad, 3, -1, 4) - mean(reshape(grad, [3, -1], 4), axis = 1))": lambda x: (
        (y := x.reshape(3, -1, 4)) - y.mean(1, keepdims=True)
    ).reshape(x.shape),
    "reshape(swap_axes(grad, 0, -1), shape(param))": lambda x: x.swapaxes(0, -1).reshape(x.shape),
    "reshape(swap_axes(grad, 2, 1), shape(param))": lambda x: x.swapaxes(1, 2).reshape(x.shape),
    "swap_axes(swap_axes(mean(grad, 1), 1, 3), 3, 1)": lambda x: x.mean(1, keepdims=True),
    "grad @ grad.T": lambda x: x @ x.mT,
    "reshape(sum(grad, axis = [0, 1]), 4, 4) @ grad": lambda x: x.sum((0, 1)) @ x,
    "mean(grad, 0) @ mean(grad, 1)": lambda x: x.mean(0)[None] @ x.mean(1)[:, None],
    "grad + 2 * eye(4)": lambda x: x + 2 * np.eye(4),
    "grad if eye(4) > 0 else -eye(4).T - 1": lambda x: np.where(np.eye(4), x, -1),
    "eye(4)": lambda x: np.eye(4),
    "norm(grad, axis = [-2, -1])": lambda x: np.linalg.matrix_norm(x, keepdims=True),
    "amax(grad, axis = [3, 0, 1])": lambda x: x.max((0, 1, 3), keepdims=True),
    "rms(grad, axis = [0, 2])": lambda x: np.sqrt((x * x).mean((0, 2), keepdims=True)),
    "amin(grad, axis = range(ndim))": np.min,
    "sum(grad, axis = [])": lambda x: x,
    "variance(grad + 100)": np.var,
    "variance(grad, axis = [1, 2])": lambda x: x.var((1, 2), keepdims=True),
    "triu(grad) + 2 * tril(grad, -1)": lambda x: np.triu(x) + 2 * np.tril(x, -1),
    "triu(grad, 2)": lambda x: np.triu(x, 2),
    "diag(grad)": lambda x: np.linalg.diagonal(x)[..., None, :],
    "diag(diag(grad)) + diag(diag(grad).T)": lambda x: 2 * x * np.eye(4),
    "cholesky(grad @ grad.T + eye(4))": lambda x: np.linalg.cholesky(x @ x.mT + np.eye(4)),
    "triu(grad + 5) @ solve_triangular(grad + 5, grad, true)": lambda x: x,
    "tril(grad + 5) @ solve_triangular(grad + 5, eye(4), upper = false)": lambda x: np.eye(4),
}


@pytest.mark.parametrize("expression", FORMULAS)
def test_expression_matches_numpy(expression):
    expected = np.broadcast_to(FORMULAS[expression](STACK), STACK.shape)
    np.testing.assert_allclose(run_body(f"param = {expression}", STACK), expected, atol=1e-5)


@parametrize_backends
def test_batched_rule_matches_numpy_on_each_backend(config):
    body = """
state root = eye(4)
blocks = swap_axes(reshape(grad, -1, 4, cols(grad) / 4, 4), 1, 2)
root = root + blocks @ blocks.T
u = solve_triangular(cholesky(root), triu(blocks), false)
param = as_param(swap_axes(u / norm(u, axis = [-2, -1]), 1, 2))
"""
    blocks = STACK.astype(np.float64)
    u = np.linalg.solve(np.linalg.cholesky(np.eye(4) + 2 * blocks @ blocks.mT), np.triu(blocks))
    expected = (u / np.linalg.matrix_norm(u, keepdims=True)).swapaxes(1, 2).reshape(8, 12)
    actual = run_body(body, STACK.swapaxes(1, 2).reshape(8, 12), config, steps=2)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@parametrize_libraries
@pytest.mark.parametrize(
    ("statement", "invalid_value"),
    [
        ("x, _ = qr(grad)", np.nan),
        ("_, x = eigh(grad)", np.inf),
        ("_, _, x = svd(grad)", np.nan),
        ("x = cholesky(grad)", -1),
        ("x = cholesky(grad)", np.nan),
        ("x = solve_triangular(grad, eye(4), true)", 0),
        ("x = solve_triangular(grad, eye(4), false)", np.inf),
    ],
)
def test_invalid_matrix_gives_nan_without_affecting_its_batch(config, statement, invalid_value):
    grams = STACK @ STACK.mT + np.eye(4, dtype=np.float32)
    body = f"{statement}\nparam = x"
    expected = np.array([[run_body(body, gram) for gram in row] for row in grams])
    grams[1, 1, 2, 2], expected[1, 1] = invalid_value, np.nan
    np.testing.assert_allclose(run_body(body, grams, config), expected, atol=1e-5)


@parametrize_libraries
def test_largest_element_of_each_singular_vector_and_eigenvector_is_positive(config):
    for statement in ("_, x = eigh(grad + grad.T)", "x, _, _ = svd(grad)"):
        vectors = run_body(f"{statement}\nparam = x", STACK, config)
        np.testing.assert_array_equal(vectors.max(-2), np.abs(vectors).max(-2))
    product = run_body("u, s, vt = svd(grad)\nparam = (u * s) @ vt", STACK, config)
    np.testing.assert_allclose(product, STACK, atol=1e-5)
    tied = run_body("_, q = eigh(grad)\nparam = q", np.float32([[2, 1], [1, 2]]), config)
    np.testing.assert_allclose(tied, np.array([[1, 1], [-1, 1]]) / np.sqrt(2), atol=1e-6)


def test_sigmoid_and_softplus_are_accurate_in_both_tails():
    x = np.float32([-np.inf, -200, -80, -20, -1, 0, 1, 20, 200, 3e38, np.inf])
    softplus = np.logaddexp(0, x.astype(np.float64))
    sigmoid = np.exp(-np.logaddexp(0, -x.astype(np.float64)))
    np.testing.assert_allclose(run_body("param = softplus(grad)", x), softplus, 1e-6, 1e-45)
    np.testing.assert_allclose(run_body("param = sigmoid(grad)", x), sigmoid, 1e-6, 1e-45)


def test_diag_of_vector_and_of_wide_matrix():
    x = np.arange(1, 7, dtype=np.float32)
    np.testing.assert_array_equal(run_body("param = as_param(sum(diag(grad), 0))", x), x)
    assert run_body("param = sum(diag(grad) * position(diag(grad), 1))", x.reshape(2, 3))[0, 0] == 5


def test_one_program_serves_all_sizes_that_divide():
    body = "x = reshape(grad, rows(grad) / block, block, -1)\nparam -= as_param(x / amax(x, 0))"
    small, large, one_block = specialize_body(body, [(8, 3), (4096, 77), (4, 3)])
    assert small is large
    assert one_block is not small
    with pytest.raises(RuleError, match=r"E309.*must be an integer, not 2.5"):
        specialize_body(body, [(8, 3), (10, 3)])


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("grad.T", (2, 4)),
        ("as_matrix(grad).T", (4, 2, 2, 3)),
        ("swap_axes(grad, 0, 1)", (2, 4, 3)),
        ("reshape(grad, 2, -1, cols(grad)).T", (8, 3)),
        ("eye(3, 2)", (2, 3)),
    ],
)
def test_as_param_rejects_permuted_axes(expression, shape):
    with pytest.raises(RuleError, match=r"E302.*would scramble"):
        run_body(f"param = as_param({expression})", np.ones(shape, np.float32))


@pytest.mark.parametrize("shape", [(3, 3), (5,), (1, 4), (4, 2, 2)])
def test_as_param_accepts_transpose_that_scrambles_nothing(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    expected = x.reshape(shape[0], -1).T.reshape(shape)
    np.testing.assert_array_equal(run_body("param = as_param(as_matrix(grad).T)", x), expected)


@pytest.mark.parametrize("axis", ["axis = 1", "0", "-1", "[1]", "out_axis"])
def test_norm_accepts_second_argument_that_cannot_be_an_order(axis):
    actual = run_body(f"param = norm(grad, {axis})", np.ones((4, 4), np.float32))
    np.testing.assert_array_equal(actual, 2)


@pytest.mark.parametrize("order", ["1", "2", "inf", "-inf", '"fro"', "step"])
def test_norm_rejects_second_argument_that_could_be_an_order(order):
    with pytest.raises(RuleError, match=r"E109.*not the order"):
        build_optimizer(f"param /= norm(grad, {order})")

"""Built-ins on the values and shapes where libraries tend to differ."""

import numpy as np
import pytest

from tests.support.backend_configs import parametrize_backends
from tests.support.programs import build_optimizer

EDGE_VALUES = np.array([np.nan, np.inf, -np.inf, -0.0, 0, 0.5, -0.5, 2.5, -3, 1, -1], np.float32)
FORMULAS = {
    "sign(grad)": np.sign,
    "round(grad)": np.rint,
    "grad % -2": lambda x: np.mod(x, -2),
    "2 % grad": lambda x: np.mod(2, x),
    "grad^0": np.ones_like,
    "(-2)^grad": lambda x: np.power(-2, x),
    "atan2(grad, -1)": lambda x: np.arctan2(x, -1),
    "log1p(grad)": np.log1p,
    "clamp(1, grad, 2)": lambda x: np.minimum(np.maximum(1, x), 2),
    "not grad": lambda x: x == 0,
    "sort_rank(grad, 1)": lambda x: x.argsort(kind="stable").argsort(),
}


def run_one_step(config, body, grads):
    step = config.make_step_function(build_optimizer(body, "", backend=config.backend))
    return step({name: np.zeros_like(x) for name, x in grads.items()}, grads)


@parametrize_backends
def test_builtins_on_edge_values(config):
    rows = (
        f"if position(grad, 0) == {index}:\n    param = {text}"
        for index, text in enumerate(FORMULAS)
    )
    body = "\n".join(rows)
    actual = run_one_step(config, body, {"w": np.tile(EDGE_VALUES, (len(FORMULAS), 1))})["w"]
    for row, (text, formula) in zip(actual, FORMULAS.items(), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(row, formula(EDGE_VALUES), rtol=1e-6, err_msg=text)


@parametrize_backends
def test_reductions_over_four_axes_including_length_1(config):
    x = np.arange(12, dtype=np.float32).reshape(2, 1, 3, 2)
    body = "param = sum(grad, 0) + 2 * amax(grad, 1) + 3 * mean(grad, 2) + 5 * amin(grad, -1)"
    expected = x.sum(0, keepdims=True) + 2 * x + 3 * x.mean(2, keepdims=True) + 5 * x[..., :1]
    np.testing.assert_allclose(run_one_step(config, body, {"w": x})["w"], expected, rtol=1e-6)


@parametrize_backends
def test_decompositions_reconstruct_wide_tall_and_vector_matrices(config):
    random = np.random.default_rng(0)
    shapes = {"row": (1, 3), "column": (3, 1), "wide": (2, 3), "tall": (3, 2)}
    grads = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    body = "u, s, vt = svd(grad)\nq, r = qr(grad)\nparam = (u * s) @ vt + 2 * q @ r"
    for name, actual in run_one_step(config, body, grads).items():
        np.testing.assert_allclose(actual, 3 * grads[name], atol=1e-5)


@parametrize_backends
@pytest.mark.parametrize("smallest_singular_value", [1, 1e-3, 1e-5, 1e-7, 0])
def test_qr_is_orthonormal_for_ill_conditioned_tall_matrix(config, smallest_singular_value):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(40, 3)), full_matrices=False)
    matrix = ((u * [1, 0.5, smallest_singular_value]) @ vt).astype(np.float32)
    q = run_one_step(config, "q, r = qr(grad)\nparam = q", {"w": matrix})["w"].astype(np.float64)
    np.testing.assert_allclose(q.T @ q, np.eye(3), atol=1e-6)
    np.testing.assert_allclose(q @ np.triu(q.T @ matrix), matrix, atol=1e-6)


@parametrize_backends
def test_zero_weight_decay_broadcasts_and_first_momentum_step_ignores_beta(config):
    grads = {"w": np.ones((2, 3), np.float32)}
    for operand in ("mean(grad, axis = 1)", "1"):
        assert (
            run_one_step(config, f"param = sum(add_weight_decay({operand}, 0))", grads)["w"][0, 0]
            == 6
        )
    assert run_one_step(config, "param = momentum(grad, 1 / (step - 1))", grads)["w"][0, 0] == 1

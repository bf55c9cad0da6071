"""The state sizes and the projections of the low-rank rules."""

import numpy as np
import pytest

from optdsl import std

SHORT, LONG, RANK = 96, 160, 8
STEP_COUNTER_BYTES = 4
MOMENTS = 2 * RANK * LONG
STATE_ELEMENTS = {
    "galore": SHORT * RANK + MOMENTS,
    "fira": SHORT * RANK + MOMENTS + 1,
    "apollo": MOMENTS + 1,
    "alice": SHORT * RANK + RANK**2 + MOMENTS + LONG + 1,
}


@pytest.mark.parametrize("rule", STATE_ELEMENTS)
@pytest.mark.parametrize("shape", [(SHORT, LONG), (LONG, SHORT), (3, LONG, SHORT)], ids=str)
def test_state_bytes_match_formula(rule, shape):
    optimizer = std[rule](rank=RANK, batch_axes=1, backend="numpy")
    explanation = optimizer.explain({"w": np.zeros(shape, np.float32)})
    matrix_bytes = 4 * np.prod(shape[:-2]) * STATE_ELEMENTS[rule]
    assert explanation.state_bytes == matrix_bytes + STEP_COUNTER_BYTES


@pytest.mark.parametrize("gap", [1, 3, 41])
def test_apollo_projection_changes_once_per_gap(gap):
    """With a constant gradient and no averaging, the update depends only on the projection."""
    optimizer = std.apollo(
        beta1=0, beta2=0, rank=2, update_proj_gap=gap, seed=0, backend="numpy", lr=1
    )
    gradient, directions = np.random.default_rng(0).normal(size=(4, 6)), []
    for _ in range(2 * gap + 1):
        params = {"w": np.zeros((4, 6))}
        optimizer.update(params, {"w": gradient.copy()})
        directions.append(params["w"] / np.linalg.norm(params["w"]))
    changes = np.abs(np.diff(directions, axis=0)).max(axis=(1, 2)) > 1e-9
    assert list(np.flatnonzero(changes) + 1) == [gap, 2 * gap]


def test_alice_projects_shorter_side():
    def run_updates(gradients):
        optimizer = std.alice(rank=2, leading_basis=1, update_interval=2, seed=0, backend="numpy")
        params = {"w": np.zeros(gradients.shape[1:])}
        for gradient in gradients:
            optimizer.update(params, {"w": gradient.copy()})
        return params["w"]

    gradients = np.random.default_rng(0).normal(size=(4, 4, 6))
    np.testing.assert_allclose(run_updates(gradients.mT), run_updates(gradients).T, atol=1e-12)


def test_norm_growth_is_not_limited_after_zero_gradient():
    limiter = std.limit_norm_growth(backend="numpy")
    _, state = limiter.transform({"w": np.zeros(3)}, None)
    result, _ = limiter.transform({"w": np.ones(3)}, state)
    np.testing.assert_array_equal(result["w"], np.ones(3))


@pytest.mark.exhaustive
@pytest.mark.parametrize("rule", ["apollo", "alice", "psgdlra"])
def test_stacked_matrices_are_independent(rule):
    """These rules draw samples, so they cannot be compared with separate parameters."""

    def run_updates(gradients):
        optimizer = std[rule](rank=2, batch_axes=1, seed=0, backend="numpy")
        params = {"w": np.zeros(gradients.shape[1:])}
        for gradient in gradients:
            optimizer.update(params, {"w": gradient.copy()})
        return params["w"]

    gradients = np.random.default_rng(0).normal(size=(3, 2, 4, 6))
    expected = run_updates(gradients)
    gradients[1:, 1] *= -10
    actual = run_updates(gradients)
    np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=1e-12)
    assert not np.allclose(actual[1], expected[1])

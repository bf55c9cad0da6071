"""Behaviour that the recorded trajectories do not reach: zero gradients, and the scale of noise."""

import numpy as np
import pytest

from optdsl import std


def run_updates(optimizer, weights, gradients):
    params = {"w": np.array(weights, np.float64)}
    for gradient in gradients:
        optimizer.update(params, {"w": np.broadcast_to(gradient, params["w"].shape).astype(float)})
    return params["w"]


def test_sparseadam_skips_rows_with_zero_gradients():
    gradients = np.random.default_rng(0).standard_normal((4, 3, 2))
    gradients[1:3, 0] = gradients[:, 2] = gradients[2, 1, 0] = 0
    expected, m, v = np.zeros((3, 3, 2))
    for t, g in enumerate(gradients, 1):
        rows = g.any(axis=1)
        m[rows] = 0.9 * m[rows] + 0.1 * g[rows]
        v[rows] = 0.999 * v[rows] + 0.001 * g[rows] ** 2
        expected[rows] -= np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[rows] / (v[rows] ** 0.5 + 1e-8)
    actual = run_updates(std.sparseadam(lr=1, backend="numpy"), np.zeros((3, 2)), gradients)
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("rule", "arguments", "step_count", "expected_deviation"),
    [
        ("dpsgd", {"l2_norm_clip": 3, "noise_multiplier": 2, "batch_size": 4}, 8, 2**0.5 * 6 / 4),
        ("noisy_sgd", {"eta": 4, "gamma": 1}, 2, (4 + 4 / 2) ** 0.5),
        ("gravity", {"alpha": 2, "beta": 0.5}, 1, 2 * (0.5 + 1) / 3),
    ],
)
def test_noise_has_expected_deviation(rule, arguments, step_count, expected_deviation):
    optimizer = std[rule](lr=1, **arguments, backend="numpy", seed=1)
    noise = run_updates(optimizer, np.zeros(20_000), [0] * step_count) / expected_deviation
    np.testing.assert_allclose([noise.mean(), noise.std()], [0, 1], atol=0.03)


def test_spam_trains_a_new_fraction_of_weights_in_each_period():
    optimizer = std.spam(density=0.25, update_proj_gap=3, backend="numpy", seed=1)
    masks = [run_updates(optimizer, np.zeros((100, 100)), [1]) != 0 for _ in range(3)]
    np.testing.assert_equal(masks[0], masks[1])
    fractions = [masks[0].mean(), masks[2].mean(), (masks[0] & masks[2]).mean()]
    np.testing.assert_allclose(fractions, [0.25, 0.25, 0.25**2], atol=0.015)


@pytest.mark.parametrize("rule", ["adashift", "ftrl", "racs", "sgdsai"])
def test_zero_first_gradient_neither_freezes_nor_destroys_weights(rule):
    """One matrix of each LoRA pair has a zero gradient at the first step."""
    gradient = np.array([[1, -2], [-3, 1.5]])
    arguments = {"weight_decay": 0} if rule == "sgdsai" else {}
    optimizer = std[rule](**arguments, backend="numpy")
    descent = (1 - run_updates(optimizer, np.ones((2, 2)), [0] + [gradient] * 12)) / gradient
    assert (descent > 1e-5).all() and (descent < 1).all()

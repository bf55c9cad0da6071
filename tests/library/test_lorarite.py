"""The properties of `lorarite` that the recorded trajectories do not show."""

import numpy as np
import pytest

import optdsl
from optdsl import std


def train_factors(a, b, **arguments):
    """Return the factors after three steps that bring their product closer to a fixed matrix."""
    optimizer = std.lorarite(lr=0.05, update_skipping=0, backend="numpy", **arguments)
    params = {"lora_a": a.copy(), "lora_b": b.copy()}
    target = np.random.default_rng(1).normal(size=(a.shape[-2], b.shape[-1]))
    for _ in range(3):
        a, b = params.values()
        error = a @ b - target
        optimizer.update(params, {"lora_a": error @ b.mT, "lora_b": a.mT @ error})
    return params.values()


def test_update_is_invariant_to_factorization():
    a, b, change = map(np.random.default_rng(0).standard_normal, [(6, 2), (2, 5), (2, 2)])
    expected = np.matmul(*train_factors(a, b))
    actual = np.matmul(*train_factors(a @ change, np.linalg.solve(change, b)))
    assert abs(expected - a @ b).max() > 0.1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


def test_stacked_factors_equal_separate_pairs():
    a, b = map(np.random.default_rng(0).standard_normal, [(3, 6, 2), (3, 2, 5)])
    arguments = {"clip_unmagnified_grad": 0, "apply_escape": True, "update_capping": 0.5}
    expected = [np.matmul(*train_factors(*pair, **arguments)) for pair in zip(a, b, strict=True)]
    actual = np.matmul(*train_factors(a, b, **arguments))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lora_a": (6, 2)}, "no floating-point sibling `lora_b`"),
        ({"lora_a": (6, 2), "lora_b": (3, 5)}, "must have the same rank"),
        ({"lora_a": (6,), "lora_b": (6,)}, "must be matrices or stacks"),
    ],
)
def test_invalid_pair_is_rejected(shapes, message):
    params = {name: np.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(optdsl.RuleError, match=message):
        std.lorarite(backend="numpy").apply_gradients(params, params)

"""The C compiler's time follows the size of the source, which must be linear in the rule's."""

import numpy as np
import pytest

from tests.support.programs import build_optimizer, emit_optimizer_source

ROUNDS = {
    "norms": "x /= norm(x, axis = 0)\nx /= norm(x, axis = 1)\n",
    "means": "x -= mean(x, axis = 0)\nx -= amax(x, axis = 1)\n",
}


def build_chain(round_name, round_count, **options):
    return build_optimizer(f"x = grad\n{ROUNDS[round_name] * round_count}param -= x", **options)


@pytest.mark.parametrize("target", ["c", "metal"])
@pytest.mark.parametrize("round_name", ROUNDS)
def test_source_size_is_linear_in_round_count(round_name, target):
    empty_size, short_size, long_size = (
        len(emit_optimizer_source(build_chain(round_name, round_count), target))
        for round_count in (0, 5, 50)
    )
    assert long_size - empty_size < 11 * (short_size - empty_size)


def test_chain_with_stored_intermediate_matches_formula():
    gradient = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)
    expected = gradient.astype(np.float64)
    for axis in (0, 1) * 5:
        expected /= np.linalg.norm(expected, axis=axis, keepdims=True)
    params = {"w": np.zeros_like(gradient)}
    build_chain("norms", 5, backend="native").update(params, {"w": gradient})
    np.testing.assert_allclose(params["w"], -expected, rtol=1e-5)

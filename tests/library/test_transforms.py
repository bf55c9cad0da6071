"""The standard transforms through `.transform`: comparisons with references, and edge cases."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import stats

import optdsl
from optdsl import std
from tests.library import catalog
from tests.library.cases.core import TRANSFORMS
from tests.library.comparison import (
    find_untested_arguments,
)
from tests.library.problem import ComparisonCase
from tests.support.backend_configs import parametrize_backends, to_numpy
from tests.support.programs import build_optimizer

TRANSFORM_NAMES = sorted({"add_noise", *(case.rule for case in TRANSFORMS)})


def apply_transform(name, grads, params=None, **arguments):
    return std[name](**arguments, backend="numpy").transform(grads, params=params)[0]


@pytest.mark.parametrize("name", sorted(set(TRANSFORM_NAMES) - {"add_noise"}))
def test_cases_cover_defaults_and_all_arguments(name):
    calls = [case.arguments for case in catalog.get_cases(name)]
    assert {} in calls
    unrecorded_arguments = catalog.get_traits(name).unrecorded_arguments
    assert find_untested_arguments(name, calls) == list(unrecorded_arguments)


@parametrize_backends
def test_noise_variance_decays_with_step(config):
    noise, state = std.add_noise(eta=0.5, gamma=2, backend=config.backend, seed=0), None
    for step in (1, 2, 3):
        result, state = noise.transform(config.copy_arrays({"w": np.ones(4000, np.float32)}), state)
        expected = stats.norm(1, np.sqrt(0.5) / step)
        assert stats.kstest(to_numpy(result)["w"], expected.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", sorted(set(TRANSFORM_NAMES) - {"add_noise"}))
def test_zero_input_gives_zero(name):
    zeros = {
        key: np.zeros_like(x)
        for key, x in ComparisonCase(name).make_initial_params(np.float32).items()
    }
    assert not any(x.any() for x in apply_transform(name, zeros, zeros).values())


@pytest.mark.parametrize("name", TRANSFORM_NAMES)
def test_nan_input_propagates(name):
    grads = np.array([[np.nan, 1], [2, 3]], np.float32)
    assert np.isnan(apply_transform(name, grads, np.ones_like(grads))[0, 0])


@pytest.mark.parametrize("name", ["clip_by_norm", "clip_by_global_norm"])
def test_float16_squares_do_not_overflow(name):
    np.testing.assert_allclose(apply_transform(name, np.full(2, 6e4, np.float16)), 0.707, atol=1e-3)


def test_global_norm_of_bfloat16_arrays_is_summed_in_float32():
    clipped = apply_transform("clip_by_global_norm", [np.ones(1, bfloat16) for _ in range(1024)])
    assert {float(x[0]) for x in clipped} == {1 / 32}


def test_orthogonalize_brings_singular_values_near_one():
    grads = np.random.default_rng(0).normal(size=(8, 3, 3, 4))
    values = np.linalg.svd(apply_transform("orthogonalize", grads).reshape(8, -1), compute_uv=False)
    assert values.min() > 0.65 and values.max() < 1.25


def test_orthogonalize_preserves_transposed_shape():
    text = "transform transposed(g):\n    return orthogonalize(g.T).T\n"
    grads = np.random.default_rng(0).normal(size=(5, 3))
    actual, _ = optdsl.loads(text).transposed(backend="numpy").transform(grads)
    np.testing.assert_allclose(actual, apply_transform("orthogonalize", grads), atol=1e-12)


@pytest.mark.parametrize("steps", [0, 1, 3, 5, 7])
@pytest.mark.parametrize("shape", [(24, 200), (200, 24), (24, 30)])
def test_orthogonalize_matches_polynomial_on_ill_conditioned_matrix(shape, steps):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).standard_normal(shape), full_matrices=False)
    values = np.geomspace(1, 1e-5, min(shape))
    grad = (u * values @ vt).astype(np.float32)
    values /= np.linalg.norm(values)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    actual = build_optimizer(f"param = orthogonalize(grad, {steps})").apply_gradients(
        [grad], [grad]
    )
    # The input's rounding error grows by the polynomial's slope at each step.
    np.testing.assert_allclose(actual[0], u * values @ vt, atol=1e-7 * 3.4445**steps)

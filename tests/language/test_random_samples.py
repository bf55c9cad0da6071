"""`uniform` and `normal` with sizes and with a key."""

import numpy as np
import pytest
from scipy import stats

from tests.support.assertions import assert_allclose
from tests.support.backend_configs import BACKENDS, GPU_BACKENDS, make_config_mark
from tests.support.programs import build_optimizer


def record_samples(expression, shape=(3, 5), config=BACKENDS[0], step_count=3):
    optimizer = build_optimizer(f"param = {expression}", "", backend=config.backend, seed=1)
    step, zeros = config.make_step_function(optimizer), {"w": np.zeros(shape, np.float32)}
    return np.stack([step(zeros, zeros)["w"] for _ in range(step_count)])


def test_sizes_of_parameter_give_same_samples_as_no_sizes():
    expected = record_samples("normal()")
    assert not np.array_equal(expected[0], expected[1])
    for expression in ("normal(3, 5)", "normal([3, 5])", "as_param(normal(size))"):
        np.testing.assert_array_equal(record_samples(expression), expected)


def test_key_replaces_step():
    samples = record_samples("uniform(key = (step - 1) / 2 - 1)", step_count=5)
    equal_pairs = [np.array_equal(samples[index], samples[index + 1]) for index in range(4)]
    assert equal_pairs == [True, False, True, False]


def test_another_call_regenerates_keyed_sample():
    samples = record_samples("normal(3, 5, key = step) if step == 1 else normal(key = step - 1)")
    np.testing.assert_array_equal(samples[0], samples[1])
    assert not np.array_equal(samples[1], samples[2])


def test_keyed_samples_are_standard_normal():
    samples = record_samples("normal(key = step)", (100, 100)).reshape(3, -1)
    assert_allclose(np.cov(samples), np.eye(3), atol=0.05)
    assert_allclose(samples.mean(1), 0, atol=0.04)


@pytest.fixture(scope="module")
def normal_samples():
    """Two steps of 2^20 samples."""
    return record_samples("normal()", (2**20,), step_count=2).astype(float)


def test_both_elements_of_pair_are_normal_into_the_tails(normal_samples):
    for samples in normal_samples.reshape(-1, 2).T:
        assert stats.kstest(samples, "norm").pvalue > 1e-3
        for bound in (3, 4):
            tail_count = int((abs(samples) > bound).sum())
            assert stats.binomtest(tail_count, samples.size, 2 * stats.norm.sf(bound)).pvalue > 1e-3


def test_normal_samples_are_independent_within_pairs_and_across_pairs_and_steps(normal_samples):
    first, *others = np.digitize(
        np.concatenate(normal_samples.reshape(2, -1, 4).swapaxes(1, 2)),
        stats.norm.ppf(np.arange(1, 16) / 16),
    )
    for other in others:
        assert stats.chisquare(np.bincount(16 * first + other, minlength=256)).pvalue > 1e-3


@make_config_mark(BACKENDS[1:3])
def test_backends_draw_same_normal_samples_in_rows_that_split_a_pair(config):
    # The reduction gives the kernel two axes, so that every other row starts at an odd index.
    expression = "normal() + sum(grad, axis = 0)"
    for shape in ((3, 385), (40, 7)):
        actual = record_samples(expression, shape, config)
        np.testing.assert_allclose(actual, record_samples(expression, shape), rtol=1e-6)


def test_key_that_is_not_finite_gives_nan():
    assert np.isnan(record_samples("uniform(key = 1 / sum(grad))")).all()


MIXED_SAMPLES = "uniform(1, 5, key = -step) + uniform(key = -step) + normal(3, 1)"


@make_config_mark(BACKENDS[1:3])
def test_backends_draw_same_samples(config):
    assert_allclose(
        record_samples(MIXED_SAMPLES, config=config), record_samples(MIXED_SAMPLES), atol=1e-5
    )


@pytest.mark.exhaustive
@make_config_mark(GPU_BACKENDS)
def test_gpu_backends_draw_same_samples(config):
    test_backends_draw_same_samples(config)

"""The 4-bit formats keep means, zeros and the neighbors of outliers, alike on every backend."""

import numpy as np
import pytest

from optdsl import std
from optdsl.backends.python.prelude.int4_arrays import generate_dither, stochastic_round_int4
from optdsl.backends.registry import load_codec
from optdsl.ir.storage_format import INT4_POSITIVE, INT4_SIGNED, INT4_UNSIGNED
from tests.support.assertions import snapshot_bytes
from tests.support.backend_configs import ALL_BACKENDS, BACKENDS, GPU, make_config_mark, to_numpy
from tests.support.programs import build_optimizer

FORMATS = [INT4_SIGNED, INT4_UNSIGNED, INT4_POSITIVE]
OUTLIERS = [1e3, -1e3, 1e9, -1e20, 1e38, np.inf, -np.inf, np.nan]
# `grad` is stored as it is in each format, and is read back through `param`.
THREE_FORMAT_RULE = """
state signed = 0
state unsigned = 0
state positive = 0
param = signed + unsigned + 1 / positive
signed = grad
unsigned = abs(grad) * 2
positive = abs(grad) / 2
"""
parametrize_formats = pytest.mark.parametrize("storage", FORMATS, ids=str)


def round_trip(values, storage, dither=None):
    codec = load_codec(storage, "numpy")
    rounded = values if dither is None else stochastic_round_int4(values, dither)
    return codec.decode(codec.encode(rounded), values.shape)


def sample_dither(shape):
    return np.random.default_rng(1).integers(0, 2**32, shape, np.uint32)


def make_varied_blocks():
    """Return blocks with every shift, outliers, zeros, ties, and both ends of float32's range."""
    random = np.random.default_rng(0)
    spreads = np.repeat([0.1, 1, 3, 6, 12], 4)[:, None]
    blocks = np.exp2(spreads * random.normal(size=(20, 128))) * random.choice([-1, 1], (20, 128))
    blocks[: len(OUTLIERS), 70] = OUTLIERS
    blocks[5, :3] = np.inf, -np.inf, 1e9
    blocks[9, ::3], blocks[10], blocks[11, :2] = 0, -3, (1e6, -1e6)
    extremes = [np.zeros(128), blocks[0] * 1e-36, blocks[8] * 1e-28, blocks[9] * 1e35]
    return np.concatenate([blocks, extremes]).astype(np.float32).ravel()[:-5]


def test_encoding_matches_documentation():
    values = np.zeros(128, np.float32)
    values[:4], values[64] = [-(2.0**20), 4, -3, 0.5], 1.5
    (block,) = load_codec(INT4_SIGNED, "numpy").encode(values)
    assert block[:5].tolist() == [8 + 16 * 4, 7, 8 + 6, 1, 0]
    # The bottom level is 0.5, or 0x3F00 in bfloat16, and the peak is 0xC980.
    assert block[64:].tolist() == [0x00, 0x3F, 0x80, 0xC9]
    np.testing.assert_array_equal(round_trip(values, INT4_SIGNED), values)


@parametrize_formats
def test_zeros_are_exact(storage):
    values = np.abs(make_varied_blocks())
    assert not round_trip(values, storage, sample_dither(values.shape))[values == 0].any()
    assert not load_codec(storage, "numpy").decode(np.zeros((1, 68), np.uint8), (128,)).any()


def test_divisor_never_becomes_zero():
    values = np.abs(make_varied_blocks())
    values[values > 0] += np.finfo(np.float32).smallest_normal
    decoded = round_trip(values, INT4_POSITIVE, sample_dither(values.shape))
    np.testing.assert_array_equal(decoded == 0, values == 0)


@pytest.mark.parametrize("storage", FORMATS[:2], ids=str)
def test_rounding_is_unbiased_at_every_shift(storage):
    octaves = np.array([3, 8, 16, 26])[:, None] * (1 if storage == INT4_SIGNED else 2)
    block_values = np.exp2(-octaves * np.linspace(0.01, 1, 128)).astype(np.float32)
    values = np.broadcast_to(block_values, (2048, 4, 128))
    dither = sample_dither(values.shape)
    blocks = load_codec(storage, "numpy").encode(stochastic_round_int4(values, dither))
    assert len(set((blocks[:, 64] & 3).tolist())) >= 3
    decoded = round_trip(values, storage, dither)
    bottoms = (blocks[:4, 64:66].copy().view(np.uint16) & 0xFFF0).astype(np.uint32) << 16
    ratios = (decoded.mean(axis=0) / block_values)[block_values > bottoms.view(np.float32) / 8]
    np.testing.assert_allclose(ratios, 1, rtol=0.25)
    assert ratios.mean() == pytest.approx(1, abs=0.005)


@parametrize_formats
@pytest.mark.parametrize("outlier", OUTLIERS)
def test_one_outlier_does_not_change_its_neighbors(storage, outlier):
    values = np.random.default_rng(0).uniform(1e-3, 2e-3, 128).astype(np.float32)
    values[0], dither = 1, sample_dither(128)
    expected = round_trip(values, storage, dither)
    values[0] = outlier if storage == INT4_SIGNED else abs(outlier)
    decoded = round_trip(values, storage, dither)
    np.testing.assert_array_equal(decoded[1:], expected[1:])
    np.testing.assert_allclose(decoded[0], values[0], rtol=2**-7)


@pytest.mark.parametrize(
    ("outliers", "is_persistent", "tolerance"),
    [([-100], True, 0.08), ([1e6], False, 0.08), ([np.nan], False, 0.08), ([9, -7, 1], False, 0.4)],
)
def test_neighbors_of_outliers_move_as_in_float32(outliers, is_persistent, tolerance):
    optimizer = std.adam(1e-3, state_dtype="int4")
    params, count = {"w": np.zeros((8, 128), np.float32)}, len(outliers)
    for step in range(1000):
        grads = np.tile(np.linspace(1e-3, 2e-3, 128, dtype=np.float32), (8, 1))
        if is_persistent or step == 10:
            grads[:, :count] = outliers
        optimizer.update(params, {"w": grads})
    # With a constant gradient, Adam steps by `lr`.
    assert params["w"][:, count:].mean() == pytest.approx(-1, rel=tolerance)


@pytest.mark.parametrize("gradient_scale", [0.25, 1, 4])
def test_slow_second_moment_gives_unbiased_step_size(gradient_scale):
    """The mean of `1 / sqrt(v)` follows that of the exact average after the gradients change."""
    # Without the term `0 * param`, the state would count as latent weights and stay in float32.
    body = "state v = 1\nv = 0.999 * v + 0.001 * grad^2\nparam = 1 / sqrt(v) + 0 * param"
    optimizer, random = build_optimizer(body, state_dtype="int4"), np.random.default_rng(0)
    params, exact = {"w": np.zeros(1024, np.float32)}, np.ones(1024)
    scales = gradient_scale * np.exp(0.5 * random.standard_normal(1024, np.float32))
    for _ in range(3000):
        grads = scales * random.standard_normal(1024, np.float32)
        optimizer.update(params, {"w": grads})
        exact = 0.999 * exact + 0.001 * grads**2
    ratios = params["w"] * np.sqrt(exact)
    assert ratios.mean() == pytest.approx(1, abs=0.07)
    assert ratios.max() < 3


def test_dither_of_an_element_is_evenly_spread_over_steps():
    key, indices = np.array([[1], [2]], np.uint32), np.arange(16, dtype=np.uint32)
    dither = np.stack([generate_dither(key, 3, [step], indices) for step in range(100)]) / 2**32
    # Independent samples would have a standard deviation of 0.029.
    np.testing.assert_allclose(dither.mean(axis=0), 0.5, atol=0.015)


def run_steps(config, body, gradients):
    optimizer = build_optimizer(body, state_dtype="int4", backend=config.backend, seed=0)
    run_step = config.make_step_function(optimizer)
    params = [run_step({"w": np.zeros_like(x)}, {"w": x})["w"] for x in gradients]
    return params[-1], to_numpy(optimizer.state_dict()), optimizer


@make_config_mark(ALL_BACKENDS[1:])
def test_backends_write_identical_blocks(config):
    (params, state, optimizer), (expected_params, expected_state, _) = (
        run_steps(x, THREE_FORMAT_RULE, [make_varied_blocks()] * 2)
        for x in (config, ALL_BACKENDS[0])
    )
    states = optimizer.explain(config.copy_arrays({"w": params})).states
    assert {x.dtype for x in states} >= set(map(str, FORMATS))
    assert set((state["w:signed"][:, 64] & 3).tolist()) == {0, 1, 2, 3}
    assert snapshot_bytes(state) == snapshot_bytes(expected_state)
    np.testing.assert_allclose(params, expected_params, rtol=1e-6, atol=1e-37)


@make_config_mark([*BACKENDS[:2], GPU, pytest.param(BACKENDS[2], marks=pytest.mark.exhaustive)])
def test_branch_that_keeps_the_state_keeps_its_blocks(config):
    body = "state m = 0\nif step == 1:\n    m = 0.5 * m + grad\nparam = 2 * m + 0 * param"
    gradient = make_varied_blocks()
    first, third = (run_steps(config, body, [gradient] * count)[1]["w:m"] for count in (1, 3))
    np.testing.assert_array_equal(third, first)
    codec = load_codec(INT4_SIGNED, "numpy")
    assert (codec.encode(codec.decode(first, gradient.shape)) != first).any()

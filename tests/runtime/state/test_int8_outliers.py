"""An outlier or a non-finite value in an 8-bit block does not affect the block's other elements."""

import numpy as np
import pytest

from optdsl import std
from optdsl.backends.python.prelude.int8_arrays import (
    decode_int8,
    encode_int8,
    stochastic_round_int8,
)
from tests.support.backend_configs import ALL_BACKENDS, make_config_mark, to_numpy
from tests.support.programs import build_optimizer

OUTLIERS = [1e3, -1e3, 1e9, -1e9, 1e20, -1e20, 1e30, -1e30, np.inf, -np.inf, np.nan]


def make_blocks():
    """Return blocks of values from 1e-3 to 2e-3, each with one outlier as its first element."""
    blocks = np.random.default_rng(0).uniform(1e-3, 2e-3, (len(OUTLIERS), 128)).astype(np.float32)
    blocks[:, 0] = OUTLIERS
    return blocks


@pytest.mark.parametrize("rule", ["adam", "lion"])
@pytest.mark.parametrize(
    ("outlier", "is_persistent"),
    [(-100, True), (1e6, False), (-1e6, False), (np.inf, False), (np.nan, False)],
)
def test_neighbors_of_outlier_move_as_in_float32(rule, outlier, is_persistent):
    optimizer = std[rule](1e-3, weight_decay=0, state_dtype="int8")
    params = {"w": np.zeros((8, 128), np.float32)}
    for step in range(1000):
        grads = np.full((8, 128), 1e-3, np.float32)
        grads[:, 0] = outlier if is_persistent or step == 10 else 1e-3
        optimizer.update(params, {"w": grads})
    # With a constant gradient, both rules step by `lr`.
    assert params["w"][:, 1:].mean() == pytest.approx(-1, rel=0.04)
    if is_persistent:
        assert params["w"][:, 0].mean() == pytest.approx(1, rel=0.15)


def test_extended_encoding_matches_documentation():
    values = np.zeros((2, 128), np.float32)
    values[0, :4] = [-(2.0**20), 1.25, 1, 1]
    values[1, :4] = [np.nan, np.inf, 4, 2]
    blocks = encode_int8(values)
    # With a shift of 1, four codes span a factor of two. 0x4980 is 2^20 as a bfloat16.
    assert blocks[0, :5].tolist() == [128 + 125, 125 - 79, 125 - 80, 125 - 80, 0]
    assert blocks[1, :5].tolist() == [255, 254, 253, 245, 0]
    assert blocks[:, 128:].tolist() == [[0x80 + 8 + 1, 0x80 + 0x49], [0x80 + 8, 0x40]]
    np.testing.assert_array_equal(decode_int8(blocks, (2, 128)), values)


def test_nan_block_of_format_1_decodes_to_nan():
    block = np.array([[0] * 128 + [0xC0, 0x7F]], np.uint8)
    assert np.isnan(decode_int8(block, (128,))).all()


def test_stochastic_rounding_is_unbiased_at_every_shift():
    values = np.broadcast_to(make_blocks(), (512, len(OUTLIERS), 128))
    bits = np.random.default_rng(1).integers(0, 2**16, values.shape, np.uint32)
    blocks = encode_int8(stochastic_round_int8(values, bits))
    assert set((blocks[:, 128] & 15).tolist()) == {0, 8, 9, 10, 11}
    means = decode_int8(blocks, values.shape).mean(axis=0, dtype=np.float64)
    np.testing.assert_allclose(means, values[0], rtol=0.07)
    np.testing.assert_allclose((means[:, 1:] / values[0, :, 1:]).mean(axis=1), 1, rtol=0.005)


def test_small_minority_does_not_reduce_precision():
    values = np.full(128, 1.125, np.float32)
    values[:63] = -1e-20
    np.testing.assert_array_equal(decode_int8(encode_int8(values), (128,))[63:], values[63:])


@make_config_mark(ALL_BACKENDS[1:])
def test_backends_write_identical_extended_blocks(config):
    values = make_blocks().ravel()

    def run_two_steps(config):
        body = "state s = 0\nparam = 2 * s\ns = grad"
        optimizer = build_optimizer(body, state_dtype="int8", backend=config.backend)
        run_step = config.make_step_function(optimizer)
        decoded = [run_step({"w": values}, {"w": values})["w"] for _ in range(2)][-1]
        return to_numpy(optimizer.state_dict())["w:s"], decoded

    for actual, expected in zip(run_two_steps(config), run_two_steps(ALL_BACKENDS[0]), strict=True):
        np.testing.assert_array_equal(actual, expected)

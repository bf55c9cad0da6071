"""The 4-bit storage formats of docs/formats/int4.md, for generated modules and for the runtime."""

import math
from typing import Any

import numpy as xp

from optdsl.backends.python.prelude.any_arrays import hash_bits, make_uint32, shift_right

Array = Any


def generate_dither(random_key: Array, site: int, count: Array, indices: Array) -> Array:
    """An additive sequence, with which an element's consecutive rounding errors partly cancel."""
    key = hash_bits(random_key[0] ^ make_uint32(site)) ^ random_key[1]
    offset = make_uint32(count) * make_uint32(0x9E3779B9) + key
    return indices * make_uint32(0xC13FA9A9) + offset


def stochastic_round_int4(x: Array, dither: Array) -> Array:
    """Round randomly to bfloat16, and keep the dither for `encode_int4` in the low 16 bits."""
    x = x.astype(xp.float32)
    bits = (x.view(xp.int32) + (dither & 0xFFFF).astype(xp.int32)) & -0x10000
    low_bits = shift_right(dither, 16).astype(xp.int32) ^ 0x8000
    bits = bits | (low_bits * ((bits & 0x7FFF0000) < 0x7F800000))
    return xp.where(xp.isnan(x), x, bits.view(xp.float32))


def choose_int4_scale(
    magnitudes: Array, max_magnitude: Array, is_signed: bool, is_divisor: bool
) -> tuple[Array, Array]:
    """Return the bottom level and the smallest shift whose range holds enough of a block."""
    steps, offset = xp.array([64, 128, 256, 512], xp.int32), 16 * is_divisor
    tops = xp.minimum((max_magnitude + (steps - 1 - offset)) & -steps, 0x7C00)
    bottoms = tops - steps * (6 if is_signed else 13)
    bottoms = xp.maximum(bottoms, 0x200 if is_divisor else 0xC00) + offset
    thresholds = bottoms if is_signed else bottoms + steps
    counts = (xp.expand_dims(magnitudes, 1) >= xp.expand_dims(thresholds[:, :3], 2)).sum(axis=2)
    nonzero_count = (magnitudes > 0).sum(axis=1, keepdims=True)
    is_enough = counts * 8 >= nonzero_count * (7 if is_divisor else 4)
    shifts = xp.array([0, 1, 2, 3], xp.int32)
    shift = xp.where(is_enough, shifts[:3], 3).min(axis=1, keepdims=True)
    return (bottoms * (shifts == shift)).max(axis=1, keepdims=True), shift


def compute_int4_threshold(dither: Array, start: float, gap: Array) -> Array:
    """Return the bfloat16 bits of a threshold that is uniform from `start` to `start + gap`."""
    return (dither.astype(xp.float32) * (gap / 2**16) + start).view(xp.int32) >> 16


def encode_int4(x: Array, is_signed: bool, is_divisor: bool) -> Array:
    """Return one row per 128 elements: 64 bytes of codes, then the scale and the peak."""
    x = xp.pad(x.astype(xp.float32).reshape(-1), (0, -x.size % 128)).reshape(-1, 128)
    bits = xp.where(xp.isnan(x), 0x7FC00000, x.view(xp.int32))
    magnitudes, signs = (bits >> 16) & 0x7FFF, (bits >> 31) & int(is_signed)
    keys, dither = magnitudes * 2 + signs, (bits & 0xFFFF) ^ 0x8000
    peak_key = keys.max(axis=1, keepdims=True)
    max_magnitude = (magnitudes * (keys < xp.minimum(peak_key, 0xFF00))).max(axis=1, keepdims=True)
    bottom, shift = choose_int4_scale(magnitudes, max_magnitude, is_signed, is_divisor)
    step = xp.array(64, xp.int32) << shift
    if is_divisor:
        fractions, is_nonzero = (dither * step) >> 16, magnitudes > 0
    else:
        # Twice the distance from 1 to the next level, which is 1.5, 2, 4 or 16.
        doubled_gap = (xp.array(0x1E060201, xp.int32) >> (8 * shift)) & 0xFF
        fractions = compute_int4_threshold(dither, 1.0, doubled_gap.astype(xp.float32) / 2) - 0x3F80
        thresholds = compute_int4_threshold(dither, 0.0, (bottom << 16).view(xp.float32))
        is_nonzero = magnitudes > xp.maximum(thresholds, bottom - 0x201)
    codes = (xp.maximum(magnitudes, bottom) - fractions + (2 * step - 1 - bottom)) >> (6 + shift)
    is_peak = magnitudes > bottom + (6 if is_signed else 13) * step
    codes = xp.where(is_peak, 8 if is_signed else 15, (codes + 8 * signs) * is_nonzero)
    codes = codes.astype(xp.uint8)
    header = bottom | shift | ((peak_key >> 1) << 16) | (peak_key << 31)
    return xp.concatenate([codes[:, :64] + codes[:, 64:] * 16, header.view(xp.uint8)], axis=1)


def decode_int4(blocks: Array, shape: tuple[int, ...], is_signed: bool) -> Array:
    blocks = blocks.astype(xp.int32)
    codes = xp.concatenate([blocks[:, :64] & 15, blocks[:, :64] >> 4], axis=1)
    # Under mx.vmap, a bitwise operation on a slice of one element reads the wrong memory.
    scale, peak = (blocks[:, i : i + 1] + 256 * blocks[:, i + 1 : i + 2] for i in (64, 66))
    magnitudes = codes & (7 if is_signed else 15)
    bits = (scale & 0xFFF0) + ((magnitudes - 1) << (6 + (scale & 3))) + ((codes - magnitudes) << 12)
    bits = xp.where(codes == (8 if is_signed else 15), peak, bits * (codes > 0))
    return (bits << 16).view(xp.float32).reshape(-1)[: math.prod(shape)].reshape(shape)


def encode_int4_signed(x: Array) -> Array:
    return encode_int4(x, is_signed=True, is_divisor=False)


def decode_int4_signed(blocks: Array, shape: tuple[int, ...]) -> Array:
    return decode_int4(blocks, shape, is_signed=True)


def encode_int4_unsigned(x: Array) -> Array:
    return encode_int4(x, is_signed=False, is_divisor=False)


def decode_int4_unsigned(blocks: Array, shape: tuple[int, ...]) -> Array:
    return decode_int4(blocks, shape, is_signed=False)


def encode_int4_positive(x: Array) -> Array:
    return encode_int4(x, is_signed=False, is_divisor=True)


def decode_int4_positive(blocks: Array, shape: tuple[int, ...]) -> Array:
    return decode_int4(blocks, shape, is_signed=False)

"""The 8-bit storage format of docs/formats/int8.md, for generated modules and for the runtime."""

import math
from typing import Any

import numpy as xp

from optdsl.backends.python.prelude.any_arrays import make_uint32

Array = Any


def stochastic_round_int8(x: Array, bits: Array) -> Array:
    """Round randomly to one of the two nearest values with 3 mantissa bits, with mean `x`.

    The lowest 3 bits of the result are the dither with which `encode_int8` may round it again.
    """
    x = x.astype(xp.float32)
    rounded = (x.view(xp.uint32) + (bits << 4)) & make_uint32(0xFFF00000)
    rounded = rounded | ((bits & 7) * xp.isfinite(rounded.view(xp.float32)))
    return xp.where(xp.abs(x) >= 2.0**-126, rounded.view(xp.float32), x)


def choose_int8_shift(levels: Array, max_level: Array, is_signed: Array) -> Array:
    """Return the smallest shift whose range holds most of a block's levels with a margin."""
    # 128 * 2^shift - 40 for the shifts 0 to 2, then a distance that includes every level.
    distances = xp.array([88, 216, 472, 0x800], xp.int16)
    thresholds = xp.maximum(max_level - distances * (2 - is_signed), 9)
    counts = (xp.expand_dims(levels, 1) >= xp.expand_dims(thresholds, 2)).sum(axis=2)
    is_too_narrow = xp.maximum(2 * counts[:, :3], 1) <= counts[:, 3:]
    return is_too_narrow.sum(axis=1, keepdims=True).astype(xp.int16)


def encode_int8(x: Array) -> Array:
    """Return one row per 128 elements: their codes, then the two bytes of their scale."""
    x = xp.pad(x.astype(xp.float32).reshape(-1), (0, -x.size % 128)).reshape(-1, 128)
    bits, is_negative, is_nonzero = x.view(xp.int32) & 0x7FFFFFFF, x < 0, x != 0
    levels = ((xp.clip(bits, 0x800000, 0x7FC00000) + 0x80000) >> 20).astype(xp.int16) * is_nonzero
    is_finite = levels < 0x7F8
    max_level = (levels * is_finite).max(axis=1, keepdims=True)
    is_signed = is_negative.any(axis=1, keepdims=True).astype(xp.int16)
    shift = choose_int8_shift(levels, max_level, is_signed)
    is_extended = ((shift > 0) | ~is_finite.all(axis=1, keepdims=True)).astype(xp.int16)
    top, max_code = -(-max_level >> shift), 255 - 128 * is_signed
    dither = ((bits.astype(xp.int16) & 7) * ((bits & 0xFFFF8) == 0)) ^ 3
    codes = ((levels + (dither >> (3 - shift))) >> shift) + (max_code - 2 * is_extended - top)
    codes = xp.maximum(codes, 1 - is_signed) * is_nonzero
    codes = xp.where(is_finite, codes, max_code - (levels == 0x7F8).astype(xp.int16))
    codes = codes.astype(xp.uint8) + is_negative.astype(xp.uint8) * 128
    scale = (is_signed << 15) | (top << (4 + shift)) | (is_extended << 3) | shift
    return xp.concatenate([codes, scale.view(xp.uint8)], axis=1)


def decode_int8(blocks: Array, shape: tuple[int, ...]) -> Array:
    blocks = blocks.astype(xp.int16)
    # Under mx.vmap, a bitwise operation on a slice of one element reads the wrong memory.
    codes, scale = blocks[:, :128], blocks[:, 128:129] + 256 * blocks[:, 129:].astype(xp.int32)
    max_code = (255 - 128 * (scale >> 15)).astype(xp.int16)
    top_code, magnitudes = max_code - ((scale & 8) >> 2).astype(xp.int16), codes & max_code
    shift, top = (scale & 3).astype(xp.int16), ((scale >> 4) & 0x7FF).astype(xp.int16)
    levels = top - ((top_code - magnitudes) << shift)
    # The codes above `top_code` are infinity, of level 0x7F8, and NaN, of level 0x7FC.
    levels = xp.where(magnitudes > top_code, magnitudes * 4 + (0x7FC - 4 * max_code), levels)
    bits = ((levels << 4) | ((codes - magnitudes) << 8)) * (magnitudes > 0)
    values = (bits.astype(xp.int32) << 16).view(xp.float32)
    values = xp.where(scale == 0x7FC0, math.nan, values)
    return values.reshape(-1)[: math.prod(shape)].reshape(shape)

"""Helpers for generated modules of every dialect, which copy their source and rename `xp`."""

import math
from collections.abc import Generator
from typing import Any

import numpy as xp

Array = Any


def hash_threefry(
    key0: Array, key1: Array, x0: Array, x1: Array, round_count: int
) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al. 2011): two random words for each counter."""
    keys = (key0, key1, key0 ^ key1 ^ 0x1BD11BDA)
    x0, x1 = x0 + key0, x1 + key1
    for index in range(round_count):
        rotation = (13, 15, 26, 6, 17, 29, 16, 24)[index % 8]
        x0 = x0 + x1
        x1 = ((x1 << rotation) | shift_right(x1, 32 - rotation)) ^ x0
        if index % 4 == 3:
            block = index // 4 + 1
            x0, x1 = x0 + keys[block % 3], x1 + keys[(block + 1) % 3] + block
    return x0, x1


def make_uint32(value: Array) -> Array:
    return xp.array(value, xp.uint32)


def shift_right(x: Array, bit_count: int) -> Array:
    """A logical shift of uint32 values, which a library without that dtype must emulate."""
    return x >> bit_count


def compute_sign(x: Array) -> Array:
    """Propagate NaN, which MLX and PyTorch map to 0."""
    return xp.where(x == x, xp.sign(x), x)


def split_count(count: Array) -> tuple[Array, Array]:
    """Return two terms of `count`, which are exact in float32 for an integer below 2^31."""
    count = xp.array(count)
    is_integer = xp.issubdtype(count.dtype, xp.integer)
    low = count % xp.array(128, xp.uint8) if is_integer else xp.zeros_like(count)
    return count - low, low


def make_indices(shape: tuple[int, ...]) -> Array:
    return xp.arange(math.prod(shape), dtype=xp.uint32).reshape(shape)


def sample_uniform_at(random_key: Array, site: int, count: Array, indices: Array) -> Array:
    """Sample uniformly from (0, 1), keyed by the parameter, the call site and the step."""
    key0, key1 = random_key[0] ^ make_uint32(site), random_key[1]
    bits, _ = hash_threefry(key0, key1, indices, make_uint32(count), 20)
    return (shift_right(bits, 9).astype(xp.float32) + 0.5) / 2**23


def sample_uniform(random_key: Array, site: int, count: Array, shape: tuple[int, ...]) -> Array:
    return sample_uniform_at(random_key, site, count, make_indices(shape))


def sample_normal_pairs(
    random_key: Array, site: int, count: Array, pair_indices: Array, dtype: Array
) -> list[Array]:
    """Box-Muller with a signed radius and half a circle. Each counter yields two elements."""
    key0, key1 = random_key[0] ^ make_uint32(site), random_key[1]
    radius_bits, angle_bits = hash_threefry(key0, key1, pair_indices, make_uint32(count), 13)
    radius = xp.sqrt(-2 * xp.log(((radius_bits & 0x7FFFFFFF) | 1).astype(dtype) * 2.0**-31))
    radius = xp.where((radius_bits >> 31).astype(xp.bool_), -radius, radius)
    angle = angle_bits.astype(xp.int32).astype(dtype) * 2.0**-31
    return [radius * xp.sin(math.pi / 2 * x) for x in (angle, 1 - xp.abs(angle))]


def sample_normal(
    random_key: Array, site: int, count: Array, shape: tuple[int, ...], dtype: Array
) -> Array:
    size = math.prod(shape)
    pairs = sample_normal_pairs(random_key, site, count, make_indices(((size + 1) // 2,)), dtype)
    return xp.stack(pairs, axis=-1).reshape(-1)[:size].reshape(shape)


def hash_bits(x: Array) -> Array:
    """A cheap 32-bit hash, with the constants of Wellons's lowbias32."""
    x = (x ^ shift_right(x, 16)) * make_uint32(0x7FEB352D)
    x = (x ^ shift_right(x, 15)) * make_uint32(0x846CA68B)
    return x ^ shift_right(x, 16)


def generate_rounding_bits(random_key: Array, site: int, count: Array, indices: Array) -> Array:
    key = hash_bits(random_key[0] + make_uint32(count)) ^ random_key[1]
    return shift_right(hash_bits(indices + key) * make_uint32(site | 1), 16)


def stochastic_round_bfloat16(x: Array, bits: Array) -> Array:
    """Round randomly to one of the two nearest bfloat16 values, so that the mean is `x`."""
    x = x.astype(xp.float32)
    rounded = ((x.view(xp.uint32) + bits) & make_uint32(0xFFFF0000)).view(xp.float32)
    return xp.where(xp.isnan(x), x, rounded)


def stochastic_round_float16(x: Array, bits: Array) -> Array:
    """Round randomly to one of the two nearest float16 values, so that the mean is `x`."""
    spacing = xp.maximum(
        (x.view(xp.uint32) & make_uint32(0x7F800000)).view(xp.float32) / 2**10, 2**-24
    )
    steps = xp.floor(xp.abs(x) / spacing + (bits >> 3).astype(xp.float32) / 2**13)
    return xp.where(xp.isfinite(x), xp.where(x < 0, -steps, steps) * spacing, x)


def run_in_lockstep(updates: list[Generator[Any, Any, Any]], reducers: dict[str, Any]) -> list[Any]:
    """Run generators that each yield a contribution to a global reduction and receive its total."""
    results: dict[int, Any] = {}
    pending: dict[int, tuple[str, Array]] = {}

    def resume_update(index: int, total: Array) -> None:
        try:
            pending[index] = updates[index].send(total)
        except StopIteration as stop:
            results[index] = stop.value

    for index in range(len(updates)):
        resume_update(index, None)
    for site, reduce_contributions in reducers.items():
        indices = [index for index, (pending_site, _) in pending.items() if pending_site == site]
        total = reduce_contributions([pending.pop(index)[1] for index in indices])
        for index in indices:
            resume_update(index, total)
    return [results[index] for index in range(len(updates))]

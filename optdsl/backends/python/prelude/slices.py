"""Helpers that read and write parts of arrays, for generated modules, which copy their source.

`axis` is negative, because the arrays may have a leading axis that indexes parameters.
"""

from typing import Any

import numpy as xp

Array = Any


def make_subscript(axis: int, start: int, stride: int, length: int) -> tuple[Any, ...]:
    stop = start + stride * length
    return (..., slice(start, stop if stop >= 0 else None, stride), *[slice(None)] * (-1 - axis))


def read_slice(x: Array, axis: int, start: int, stride: int, shape: tuple[int, ...]) -> Array:
    return x[make_subscript(axis, start, stride, shape[axis])]


def write_slice(x: Array, part: Array, axis: int, start: int, stride: int) -> Array:
    """Modify `x` and return it."""
    x[make_subscript(axis, start, stride, part.shape[axis])] = part
    return x


def convert_indices(indices: Array, length: int) -> Array:
    """Return integers from 0 to `length - 1`, also for invalid indices, whose step is discarded."""
    integers = xp.where(xp.abs(indices) <= length, indices, 0).astype(xp.int32)
    return xp.minimum(xp.where(integers < 0, integers + length, integers), length - 1)

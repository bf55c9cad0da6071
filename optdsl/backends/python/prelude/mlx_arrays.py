"""Helpers for generated MLX modules, which copy their source."""

from typing import Any

import mlx.core as mx

from optdsl.backends.python.prelude.any_arrays import (
    stochastic_round_bfloat16,
    stochastic_round_float16,
)
from optdsl.backends.python.prelude.slices import convert_indices

Array = Any


def select_branch(condition: Array, then: Array, otherwise: Array) -> Array:
    """MLX is lazy, so with a Python bool as `condition` the other branch is never computed."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    return mx.where(condition, then, otherwise)


def share_result(shared: dict[Any, Any], operation: str, result: Array, *operands: Array) -> Array:
    """Return the first `result` that this step computed by `operation` from these `operands`.

    Before 0.33, mx.compile can merge a third copy of a subgraph into one that it already removed.
    """
    attributes = (result.shape, result.dtype) if isinstance(result, mx.array) else ()
    # Storing `operands` keeps their ids from being reused.
    return shared.setdefault((operation, attributes, *map(id, operands)), (result, operands))[0]


def share_cast(shared: dict[Any, Any], x: Array, dtype: mx.Dtype) -> Array:
    return share_result(shared, "astype", x.astype(dtype), x)


def is_on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def fuse_outputs(result: Array, *others: Array) -> Array:
    """Return `result` with a dependency on `others`, so that mx.compile puts them in one kernel."""
    for other in others:
        result = mx.where(mx.array(True), result, other)
    return result


def prevent_fusion(x: Array) -> Array:
    """Return `x` from a separate loop: mx.compile cannot fuse even an identity transpose."""
    return mx.transpose(x, tuple(range(x.ndim))) if is_on_cpu() else x


def apply_straight_through(x: Array, rounded: Array) -> Array:
    """Return `rounded` with the derivative of its mean, which is `x`."""
    return mx.where(mx.isfinite(x), mx.stop_gradient(rounded) - (mx.stop_gradient(x) - x), x)


def round_straight_through_bfloat16(x: Array, bits: Array) -> Array:
    return apply_straight_through(x, stochastic_round_bfloat16(x, bits))


def round_straight_through_float16(x: Array, bits: Array) -> Array:
    return apply_straight_through(x, stochastic_round_float16(x, bits))


def sum_accurately(x: Array, axis: int | None = None) -> Array:
    """On the CPU, add up to 64 slices elementwise and finish the sum in float64.

    mx.sum adds sequentially there, which is slow, and a long float32 sum would stop growing.
    """
    terms, length = x, x.size if axis is None else x.shape[axis]
    if length > 256 and is_on_cpu():
        if x.size >= 2**15 and (slice_count := max(n for n in range(1, 65) if length % n == 0)) > 1:
            split_axis = 0 if axis is None else axis % x.ndim
            shape = (length,) if axis is None else x.shape
            split_shape = (*shape[:split_axis], slice_count, -1, *shape[split_axis + 1 :])
            terms = x.reshape(split_shape).sum(split_axis)
        terms = terms.astype(mx.float64)
    return mx.sum(terms, axis, keepdims=axis is not None).astype(x.dtype)


def sum_contributions(contributions: list[Array]) -> Array:
    """On the CPU, add in chains, which mx.compile fuses. Stacking costs operations per item.

    A chain has at most 256 terms, because MLX traverses a graph recursively.
    """
    if is_on_cpu():
        contributions = [
            sum(contributions[start + 1 : start + 256], contributions[start])
            for start in range(0, len(contributions), 256)
        ]
    return mx.sum(mx.stack(contributions)) if len(contributions) > 1 else contributions[0]


def call_lapack(name: str, x: Array) -> list[Array]:
    """MLX factorizes only on the CPU. Computing in float64 there matches NumPy."""
    with mx.stream(mx.cpu):
        x_float64 = x.astype(mx.float64)
        factors: Array = (
            compute_thin_svd(x_float64) if name == "svd" else getattr(mx.linalg, name)(x_float64)
        )
        return [factor.astype(x.dtype) for factor in ([factors] if name == "cholesky" else factors)]


def call_triangular_solver(a: Array, b: Array, is_upper: bool) -> Array:
    """MLX inverts `a` and multiplies by `b`. That is as accurate as NumPy only in float64."""
    with mx.stream(mx.cpu):
        operands = a.astype(mx.float64), b.astype(mx.float64)
        return mx.linalg.solve_triangular(*operands, upper=is_upper).astype(b.dtype)


def compute_thin_svd(x: Array) -> tuple[Array, Array, Array]:
    """MLX has only the full SVD, so QR first reduces `x` to a small square matrix."""
    if x.shape[-2] < x.shape[-1]:
        u, s, vt = compute_thin_svd(x.swapaxes(-1, -2))
        return vt.swapaxes(-1, -2), s, u.swapaxes(-1, -2)
    q, r = mx.linalg.qr(x)
    u, s, vt = mx.linalg.svd(r)
    return q @ u, s, vt


def compute_sort_rank(x: Array, axis: int) -> Array:
    return mx.argsort(mx.argsort(x, axis), axis).astype(x.dtype)


def compute_argsort(x: Array, axis: int) -> Array:
    return mx.argsort(x, axis).astype(x.dtype)


def read_indices(x: Array, indices: Array, axis: int) -> Array:
    return mx.take_along_axis(x, mx.stop_gradient(convert_indices(indices, x.shape[axis])), axis)


def write_index(x: Array, part: Array, index: Array, axis: int) -> Array:
    """MLX writes into the buffer of `x` if nothing else holds it."""
    integers = mx.stop_gradient(convert_indices(index, x.shape[axis]))
    return mx.put_along_axis(x, integers, part, axis)

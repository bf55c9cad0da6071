"""Helpers for generated NumPy modules, which copy their source."""

from typing import Any

import numpy as np

from optdsl.backends.python.prelude.slices import convert_indices, read_slice, write_slice

Array = Any


def multiply_symmetric(left: Array, right: Array) -> Array:
    """Return a product that is symmetric, from one triangle where that is faster.

    NumPy does so itself if `right` is a transposed view of `left`.
    """
    side, depth = left.shape[-2:]
    is_gram = np.may_share_memory(left, right)
    if depth < 128:
        # Mirroring an element takes longer than computing it. A copy prevents NumPy from doing so.
        return left @ (np.copy(right) if is_gram else right)
    if side < 256 or is_gram:
        return left @ right
    batch_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = np.empty((*batch_shape, side, side), left.dtype)
    # Narrower blocks would skip more elements, but BLAS would spend longer on packing them.
    width = max(128, side // 128 * 16)
    for start in range(0, side, width):
        block, rest = slice(start, start + width), slice(start + width, None)
        np.matmul(left[..., block, :], right[..., start:], out=result[..., block, start:])
        result[..., rest, block] = result[..., block, rest].mT
    return result


def call_lapack(name: str, x: Array) -> list[Array]:
    if name == "qr" and (factors := compute_cholesky_qr(x)):
        return factors
    if name == "qr" and x.dtype == np.float32 and min(x.shape[-2:]) >= 128:
        return compute_blocked_qr(x)
    if name == "cholesky":
        return [call_cholesky(x)]
    return list(
        np.linalg.svd(x, full_matrices=False) if name == "svd" else getattr(np.linalg, name)(x)
    )


def call_cholesky(x: Array) -> Array:
    """NumPy rejects a whole batch for one indefinite matrix. Bisection gives that matrix zeros."""
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        matrices = x.reshape(-1, *x.shape[-2:])
        if len(matrices) == 1:
            return np.zeros_like(x)
        halves = [call_cholesky(half) for half in np.array_split(matrices, 2)]
        return np.concatenate(halves).reshape(x.shape)


def call_triangular_solver(a: Array, b: Array, is_upper: bool) -> Array:
    """NumPy has only a general solver, which factorizes `a`. So it gets only diagonal blocks."""
    side = a.shape[-1]
    if side > 32:
        halves = slice(side // 2), slice(side // 2, None)
        first, second = reversed(halves) if is_upper else halves
        solved = call_triangular_solver(a[..., first, first], b[..., first, :], is_upper)
        residual = b[..., second, :] - a[..., second, first] @ solved
        rest = call_triangular_solver(a[..., second, second], residual, is_upper)
        return np.concatenate([rest, solved] if is_upper else [solved, rest], -2)
    if b.shape[-1] > 4 * side:
        # The solver is many times slower than a product for each column of `b`.
        identity = np.broadcast_to(np.eye(side), a.shape)
        return (call_triangular_solver(a, identity, is_upper) @ b).astype(b.dtype)
    # The solver does not pivot in an upper triangular matrix.
    if is_upper:
        return np.linalg.solve(a, b)
    return np.linalg.solve(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :].copy()


def compute_blocked_qr(x: Array) -> list[Array]:
    """Householder QR that is mostly float32 products. NumPy's own computes in float64.

    LAPACK factorizes 64 columns at a time, and their reflections multiply to `I - v @ t @ v.T`.
    """
    r, rank, reflections = x.copy(), min(x.shape[-2:]), []
    for start in range(0, rank, 64):
        end = min(start + 64, rank)
        packed, tau = np.linalg.qr(r[..., start:, start:end], mode="raw")
        v = np.tril(packed.mT, -1) + np.eye(*packed.mT.shape[-2:], dtype=x.dtype)
        identity, scales = np.eye(end - start, dtype=x.dtype), tau[..., None]
        t = np.linalg.solve(identity + scales * np.triu(v.mT @ v, 1), scales * identity)
        r[..., start:, start:end] = packed.mT
        r[..., start:, end:] -= v @ (t.mT @ (v.mT @ r[..., start:, end:]))
        reflections.append((start, v, t))
    q = np.tile(np.eye(x.shape[-2], rank, dtype=x.dtype), (*x.shape[:-2], 1, 1))
    for start, v, t in reversed(reflections):
        q[..., start:, start:] -= v @ (t @ (v.mT @ q[..., start:, start:]))
    return [q, np.triu(r[..., :rank, :])]


def compute_cholesky_qr(x: Array) -> list[Array] | None:
    """Return the QR factors of a tall float32 matrix, or None if this method does not apply.

    It takes two products, and is many times faster than Householder reflections. It squares the
    condition number, so in float64 it is accurate only for a condition number below 10^4.
    """
    if x.dtype != np.float32 or x.shape[-2] <= x.shape[-1]:
        return None
    x_float64 = x.astype(np.float64)
    try:
        r = np.linalg.cholesky(x_float64.mT @ x_float64, upper=True)
        inverse = np.linalg.inv(r)
    except np.linalg.LinAlgError:
        return None
    condition_bound = np.linalg.matrix_norm(r) * np.linalg.matrix_norm(inverse)
    return (
        [(x_float64 @ inverse).astype(x.dtype), r.astype(x.dtype)]
        if np.all(condition_bound < 1e4)
        else None
    )


def compute_sort_rank(x: Array, axis: int) -> Array:
    ranks = np.empty_like(x)
    order = np.argsort(np.moveaxis(x, axis, -1), kind="stable")
    np.put_along_axis(np.moveaxis(ranks, axis, -1), order, np.arange(x.shape[axis]), -1)
    return ranks


def compute_argsort(x: Array, axis: int) -> Array:
    return np.argsort(x, axis, kind="stable").astype(x.dtype)


def convert_single_index(index: Array, length: int) -> int:
    """Like `convert_indices`, whose array operations would take longer than copying a short row."""
    value = index.item()
    return int(value) % length if abs(value) <= length else 0


def read_indices(x: Array, indices: Array, axis: int) -> Array:
    if indices.size == 1:
        return read_slice(x, axis, convert_single_index(indices, x.shape[axis]), 1, indices.shape)
    integers = convert_indices(indices, x.shape[axis])
    if integers.size == integers.shape[axis] and x.flags.c_contiguous:
        # This copies whole rows, where `take_along_axis` indexes each element.
        return np.take(x, integers.ravel(), axis)
    return np.take_along_axis(x, integers, axis)


def write_index(x: Array, part: Array, index: Array, axis: int) -> Array:
    """Modify `x` and return it. `index` has one element for each parameter of a stack."""
    if index.size == 1:
        return write_slice(x, part, axis, convert_single_index(index, x.shape[axis]), 1)
    np.put_along_axis(x, convert_indices(index, x.shape[axis]), part, axis)
    return x

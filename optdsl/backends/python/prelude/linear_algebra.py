"""Matrix factorizations for generated NumPy and MLX modules. Leading axes form a batch."""

import math
from typing import Any

import numpy as xp

from optdsl.backends.python.prelude.numpy_arrays import call_lapack, call_triangular_solver

Array = Any


def decompose_matrices(name: str, x: Array) -> list[Array]:
    """Return each matrix's factors as matrices. Non-finite input, which fails LAPACK, gives NaN."""
    is_finite = xp.all(xp.isfinite(x), axis=(-2, -1), keepdims=True)
    factors = call_lapack(name, xp.where(is_finite, x, 0))
    factors = [factor if factor.ndim == x.ndim else factor[..., None, :] for factor in factors]
    return [xp.where(is_finite, factor, math.nan) for factor in factors]


def compute_qr(x: Array) -> tuple[Array, Array]:
    """Reduced QR, made unique by a non-negative diagonal."""
    q, r = decompose_matrices("qr", x)
    signs = xp.where(xp.diagonal(r, axis1=-2, axis2=-1) < 0, -1, 1).astype(x.dtype)
    return q * signs[..., None, :], r * signs[..., :, None]


def find_column_signs(x: Array) -> Array:
    """Return a row with the sign of each column's first element within 0.1% of its largest.

    The tolerance keeps rounding errors from choosing among elements of equal magnitude.
    """
    magnitudes = xp.abs(x)
    is_largest = magnitudes >= 0.999 * xp.max(magnitudes, -2, keepdims=True)
    indices = xp.argmax(is_largest.astype(xp.uint8), -2, keepdims=True)
    return xp.where(xp.take_along_axis(x, indices, -2) < 0, -1, 1).astype(x.dtype)


def compute_eigh(x: Array) -> tuple[Array, Array]:
    w, q = decompose_matrices("eigh", x)
    return w, q * find_column_signs(q)


def compute_svd(x: Array) -> tuple[Array, Array, Array]:
    u, s, vt = decompose_matrices("svd", x)
    signs = find_column_signs(u)
    return u * signs, s, vt * xp.swapaxes(signs, -1, -2)


def compute_cholesky(x: Array) -> Array:
    """Return the lower factor, or NaN for a matrix that is not positive definite."""
    (factor,) = decompose_matrices("cholesky", x)
    is_definite = xp.all(xp.diagonal(factor, axis1=-2, axis2=-1) > 0, -1)
    return xp.where(is_definite[..., None, None], factor, math.nan)


def solve_triangular_system(a: Array, b: Array, is_upper: bool) -> Array:
    """Read one triangle of `a`. If it is singular or not finite, which fails LAPACK, give NaN."""
    a = xp.triu(a) if is_upper else xp.tril(a)
    is_regular = xp.all(xp.diagonal(a, axis1=-2, axis2=-1) != 0, -1)[..., None, None]
    is_valid = is_regular & xp.all(xp.isfinite(a), axis=(-2, -1), keepdims=True)
    a = xp.where(is_valid, a, xp.eye(a.shape[-1], dtype=a.dtype))
    return xp.where(is_valid, call_triangular_solver(a, b, is_upper), math.nan)

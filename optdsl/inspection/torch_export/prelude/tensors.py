"""The operations of the language that no single PyTorch function matches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class AllAxes(tuple[int, ...]):
    """All the axes of a parameter. A reduction over them gives a scalar."""


def to_tensor(x: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(x, dtype=like.dtype, device=like.device)


def to_integer(x: Any) -> Any:
    """Convert a count, a size or an index, or a list of them."""
    if isinstance(x, list | tuple | range):
        return x if isinstance(x, AllAxes) else [to_integer(item) for item in x]
    if x % 1 != 0:
        raise ValueError(f"expected an integer, but got {x}")
    return int(x)


def apply_elementwise(function: Callable[..., Tensor], *operands: Any) -> Any:
    """Also accept Python numbers, and give infinity or NaN where `math` would raise."""
    if tensors := [x for x in operands if torch.is_tensor(x)]:
        return function(*(to_tensor(x, tensors[0]) for x in operands))
    return function(*(torch.tensor(x, dtype=torch.float64) for x in operands)).item()


def divide(a: Any, b: Any) -> Any:
    """Return `a / b`, which is infinite or NaN if `b` is 0."""
    return a / b if torch.is_tensor(b) or b != 0 else a * math.copysign(math.inf, b)


def interpolate(a: Any, b: Any, t: Any) -> Any:
    return a + t * (b - a)


def compute_sign(x: Tensor) -> Tensor:
    """Unlike `torch.sign`, propagate NaN."""
    return torch.where(x.isnan(), x, x.sign())


def select_elements(condition: Any, a: Any, b: Any, like: Tensor) -> Any:
    """`torch.where` for Booleans, numbers and lists too."""
    if not torch.is_tensor(condition):
        return a if condition else b
    if isinstance(a, list | tuple | range):
        return [select_elements(condition, x, y, like) for x, y in zip(a, b, strict=True)]
    return torch.where(condition, to_tensor(a, like), to_tensor(b, like))


def is_member(x: Any, options: Sequence[Any]) -> Any:
    """`x in options`, for each element."""
    result = False
    for option in options:
        result = result | (x == option)
    return result


def reduce_axes(function: Callable[..., Tensor], x: Tensor, axes: Any) -> Tensor:
    """Reduce `x` over an axis or a list of them, which keep length 1."""
    if x.ndim == 0 or (isinstance(axes, AllAxes) and len(axes) == x.ndim):
        return function(x)
    if isinstance(axes, int) or len(axes) > 0:
        return function(x, dim=axes if isinstance(axes, int) else tuple(axes), keepdim=True)
    return function(x.unsqueeze(0), dim=0)


def compute_rms(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.square().mean(dim, keepdim).sqrt()


def compute_variance(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.var(dim, correction=0, keepdim=keepdim)


def compute_quantile(x: Tensor, q: Any, axis: int | None = None) -> Tensor:
    """Unlike `torch.quantile`, accept any size and infinite elements."""
    if axis is None:
        return compute_quantile(x.flatten(), q, 0).squeeze(0)
    ordered, is_valid = x.sort(axis).values, 0 <= q <= 1
    position = float(q) * (x.shape[axis] - 1) if is_valid else 0
    low, high = (ordered.narrow(axis, i, 1) for i in (math.floor(position), math.ceil(position)))
    result = torch.where(low == high, low, (1 - position % 1) * low + position % 1 * high)
    return torch.where(~ordered.narrow(axis, -1, 1).isnan() & is_valid, result, math.nan)


def reshape_tensor(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A scalar fills the shape."""
    return x.reshape(shape) if x.ndim else x.expand([abs(size) for size in shape])


def merge_axes(x: Tensor, start: int, split: int) -> Tensor:
    """Make the axes from `start` to `split` the rows, and the later ones the columns."""
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:split]), -1)


def create_identity(like: Tensor, rows: int, cols: int | None = None) -> Tensor:
    return torch.eye(rows, cols or rows, dtype=like.dtype, device=like.device)


def create_positions(x: Tensor, axis: int) -> Tensor:
    """Return the indices along `axis`. The other axes have length 1."""
    shape = [1] * x.ndim
    shape[axis] = -1
    return torch.arange(x.shape[axis], dtype=x.dtype, device=x.device).reshape(shape)


def compute_argsort(x: Tensor, axis: int) -> Tensor:
    return x.argsort(dim=axis, stable=True).to(x.dtype)


def take_indices(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`indices` is a vector, or broadcasts against `x` along the other axes."""
    length = x.shape[axis]
    if not ((indices % 1 == 0) & (indices >= -length) & (indices < length)).all():
        raise ValueError(f"expected integers from {-length} to {length - 1}, but got {indices}")
    indices = indices.long() % length
    return x.index_select(axis, indices) if indices.ndim == 1 else x.take_along_dim(indices, axis)


def concatenate_parts(parts: Sequence[Any], axis: int, like: Tensor) -> Tensor:
    """A scalar is a part of length 1."""
    tensors = [to_tensor(part, like) for part in parts]
    shape = next((list(x.shape) for x in tensors if x.ndim), [1])
    shape[axis] = 1
    return torch.cat([x if x.ndim else x.expand(shape) for x in tensors], axis)


def pad_axis(x: Tensor, axis: int, length: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = length - shape[axis]
    return torch.cat([x, x.new_zeros(shape)], axis)


def resolve_strides(x: Tensor, indices: Sequence[Any]) -> tuple[list[int], tuple[Any, ...]]:
    """PyTorch has no negative strides. Return the axes to flip, and the indices after that."""
    axes, resolved = [], list(indices)
    for position, index in enumerate(indices):
        if isinstance(index, slice) and (index.step or 1) < 0:
            axis = position - len(indices) if ... in indices[:position] else position
            start, stop, step = index.indices(length := x.shape[axis])
            resolved[position] = slice(length - 1 - start, length - 1 - stop, -step)
            axes.append(axis)
    return axes, tuple(resolved)


def read_part(x: Any, *indices: Any) -> Any:
    """Return `x[indices]`, whose strides may be negative."""
    if not torch.is_tensor(x):
        return x[indices[0]]
    axes, resolved = resolve_strides(x, indices)
    return x.flip(axes)[resolved]


def replace_part(x: Any, value: Any, *indices: Any) -> Any:
    """Return a copy of the tensor or list `x` after `x[indices] = value`."""
    if not torch.is_tensor(x):
        items = list(x)
        items[indices[0]] = value
        return items
    axes, resolved = resolve_strides(x, indices)
    result = x.contiguous().flip(axes) if axes else x.clone()
    result[resolved] = value
    return result.flip(axes) if axes else result


def multiply_matrices(a: Tensor, b: Tensor, dtype: str) -> Tensor:
    """Return `a @ b`. An accelerator rounds the operands and the result to `dtype`."""
    product_dtype = a.dtype if a.is_cpu or dtype == "float32" else getattr(torch, dtype)
    return (a.to(product_dtype) @ b.to(product_dtype)).to(a.dtype)


def decompose_matrices(function: Callable[..., Any], x: Tensor, **options: Any) -> list[Tensor]:
    """Return each matrix's factors as matrices. Non-finite input, which would raise, gives NaN."""
    is_finite = x.isfinite().all(dim=(-2, -1), keepdim=True)
    factors = function(torch.where(is_finite, x, 0), **options)
    matrices = (factor if factor.ndim == x.ndim else factor.unsqueeze(-2) for factor in factors)
    return [torch.where(is_finite, matrix, math.nan) for matrix in matrices]


def compute_qr(x: Tensor) -> tuple[Tensor, Tensor]:
    """Reduced QR, made unique by a non-negative diagonal."""
    q, r = decompose_matrices(torch.linalg.qr, x)
    signs = torch.where(r.diagonal(dim1=-2, dim2=-1) < 0, -1, 1).unsqueeze(-2)
    return q * signs, r * signs.mT


def find_column_signs(x: Tensor) -> Tensor:
    """Return a row with the sign of each column's first element within 0.1% of its largest."""
    is_largest = x.abs() >= 0.999 * x.abs().amax(-2, keepdim=True)
    return torch.where(x.gather(-2, is_largest.byte().argmax(-2, keepdim=True)) < 0, -1, 1)


def compute_eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    w, q = decompose_matrices(torch.linalg.eigh, x)
    return w, q * find_column_signs(q)


def compute_svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vt = decompose_matrices(torch.linalg.svd, x, full_matrices=False)
    signs = find_column_signs(u)
    return u * signs, s, vt * signs.mT


def compute_cholesky(x: Tensor) -> Tensor:
    """Return the lower factor, or NaN for a matrix that is not finite and positive definite."""
    factor, status = torch.linalg.cholesky_ex(x)
    is_valid = (status == 0) & x.isfinite().all(dim=(-2, -1))
    return torch.where(is_valid[..., None, None], factor, math.nan)


def solve_triangular_system(a: Tensor, b: Tensor, upper: Any) -> Tensor:
    """Read one triangle of `a`. If it is singular or not finite, give NaN."""
    a = a.triu() if upper else a.tril()
    is_valid = (a.diagonal(dim1=-2, dim2=-1) != 0).all(-1) & a.isfinite().all(dim=(-2, -1))
    solution = torch.linalg.solve_triangular(a, b, upper=bool(upper))
    return torch.where(is_valid[..., None, None], solution, math.nan)

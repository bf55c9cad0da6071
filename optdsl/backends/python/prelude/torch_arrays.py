"""Helpers for generated PyTorch modules, which copy their source.

They replace the shared helpers of the same name. Few devices compute with uint32, so such values
are held in int32, whose sums, products and bitwise operations give the same bits.
"""

from typing import Any

import torch

from optdsl.backends.python.prelude.any_arrays import sample_normal_pairs
from optdsl.backends.python.prelude.slices import convert_indices, make_subscript

Array = Any


def convert_to_tensor(value: Array, dtype: torch.dtype) -> Array:
    """A list goes to the default device, without waiting for that device's queued operations."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    tensor = torch.tensor(value, dtype=dtype, device="cpu")
    return tensor.to(torch.empty(0).device, non_blocking=True) if tensor.ndim else tensor


def make_uint32(value: int) -> Array:
    """Return a scalar on the CPU, which is a valid operand for a tensor on any device."""
    return torch.tensor((value + 2**31) % 2**32 - 2**31, dtype=torch.int32, device="cpu")


def shift_right(x: Array, bit_count: int) -> Array:
    return (x >> bit_count) & (2 ** (32 - bit_count) - 1)


def compute_maximum(x: Array, y: Array) -> Array:
    return torch.maximum(x, y) if isinstance(y, torch.Tensor) else torch.clamp(x, min=y)


def compute_minimum(x: Array, y: Array) -> Array:
    return torch.minimum(x, y) if isinstance(y, torch.Tensor) else torch.clamp(x, max=y)


def sample_normal_at(
    random_key: Array, site: int, count: int, indices: Array, dtype: torch.dtype
) -> Array:
    """Return the elements of `sample_normal` at the row-major `indices`."""
    even, odd = sample_normal_pairs(random_key, site, count, shift_right(indices, 1), dtype)
    return torch.where((indices & 1) == 0, even, odd)


def add_product(addend: Array, left: Array, right: Array, alpha: float, beta: float) -> Array:
    """Return `alpha * left @ right + beta * addend`. The leading axes broadcast."""
    batch_shape = torch.broadcast_shapes(*(x.shape[:-2] for x in (addend, left, right)))
    batches = [
        x.expand(*batch_shape, *x.shape[-2:]).reshape(-1, *x.shape[-2:])
        for x in (addend, left, right)
    ]
    result = torch.baddbmm(batches[0], batches[1], batches[2], beta=beta, alpha=alpha)
    return result.reshape(*batch_shape, *result.shape[-2:])


def call_lapack(name: str, x: Array) -> list[Array]:
    """Computing in float64 matches NumPy. Besides the CPU, only CUDA is known to support that."""
    x_float64 = (x if x.is_cuda else x.cpu()).double()
    if name == "cholesky":
        factor, error_code = torch.linalg.cholesky_ex(x_float64)
        factors = [factor.masked_fill(error_code[..., None, None] != 0, 0)]
    elif name == "svd":
        factors = torch.linalg.svd(x_float64, full_matrices=False)
    else:
        factors = getattr(torch.linalg, name)(x_float64)
    return [factor.to(x.dtype).to(x.device) for factor in factors]


def call_triangular_solver(a: Array, b: Array, is_upper: bool) -> Array:
    return torch.linalg.solve_triangular(a, b, upper=is_upper)


def compute_sort_rank(x: Array, axis: int) -> Array:
    return torch.argsort(torch.argsort(x, dim=axis, stable=True), dim=axis).to(x.dtype)


def compute_argsort(x: Array, axis: int) -> Array:
    return torch.argsort(x, dim=axis, stable=True).to(x.dtype)


def make_ascending_subscript(axis: int, start: int, stride: int, length: int) -> tuple[Any, ...]:
    """PyTorch's slices have no negative stride."""
    return make_subscript(axis, min(start, start + stride * (length - 1)), abs(stride), length)


def read_slice(x: Array, axis: int, start: int, stride: int, shape: tuple[int, ...]) -> Array:
    part = x[make_ascending_subscript(axis, start, stride, shape[axis])]
    return part.flip(axis) if stride < 0 else part


def write_slice(x: Array, part: Array, axis: int, start: int, stride: int) -> Array:
    """Modify `x` and return it."""
    subscript = make_ascending_subscript(axis, start, stride, part.shape[axis])
    x[subscript] = part.flip(axis) if stride < 0 else part
    return x


def read_indices(x: Array, indices: Array, axis: int) -> Array:
    return torch.take_along_dim(x, convert_indices(indices, x.shape[axis]).long(), axis)


def write_index(x: Array, part: Array, index: Array, axis: int) -> Array:
    shape = list(x.shape)
    shape[axis] = 1
    integers = convert_indices(index, x.shape[axis]).long()
    return torch.scatter(x, axis, integers.expand(shape), part.expand(shape))

"""The array adapter for NumPy, and what PyTorch's shares with it."""

# Importing ml_dtypes takes a tenth as long as NumPy itself, and few programs need it.
__lazy_modules__ = ["ml_dtypes"]

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np

from optdsl.arrays.protocol import Array, ArrayLibrary, Device, TraceKind, is_dtensor
from optdsl.ir.types import DType


def view_mlx_array(array: Array) -> np.ndarray:
    """Return a NumPy view of an MLX array. The buffer protocol has no bfloat16."""
    mx = array.__array_namespace__()
    if array.dtype == mx.bfloat16:
        bits = np.asarray(array.view(mx.uint16, stream=mx.cpu))
        return np.asarray(bits.view(ml_dtypes.bfloat16))
    return np.asarray(array)


def view_torch_tensor(tensor: Array) -> np.ndarray:
    """Return a NumPy view of a tensor, or of its copy on the CPU. A DTensor is gathered."""
    torch = sys.modules["torch"]
    tensor = (tensor.detach().full_tensor() if is_dtensor(tensor) else tensor.detach()).cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy())


def is_torch_tensor(array: object) -> bool:
    """No tensor can exist before PyTorch is imported, so this does not import it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


class EagerAdapter:
    """The base for libraries whose arrays are mutable and never traced."""

    is_mutable = True
    copy_array: Callable[..., Array]

    def get_device(self) -> Device:
        return "cpu"

    def is_traced(self, arrays: Sequence[Any]) -> bool:
        return False

    def get_trace_kind(self) -> TraceKind:
        return TraceKind.EAGER

    def may_be_tracing(self) -> bool:
        return False

    def is_compile_trace(self, arrays: Sequence[Any]) -> bool:
        return False

    def slice_rows(self, array: Array, start: int, row_count: int) -> Array:
        return self.copy_array(array[start : start + row_count])

    def use_device_of(self, array: Array) -> AbstractContextManager[object]:
        return nullcontext()

    def use_host(self) -> AbstractContextManager[object]:
        return nullcontext()

    def forbid_derivative(self, result: Array, blocks: Sequence[Array]) -> Array:
        return result

    def evaluate_arrays(self, arrays: Sequence[Any]) -> None:
        pass


class NumpyAdapter(EagerAdapter):
    name: ArrayLibrary = "numpy"
    module: Any = np
    types: tuple[type, ...] = (np.ndarray, np.generic)

    def locate_arrays(self, arrays: Sequence[Array]) -> Device:
        return "cpu"

    def get_dtype(self, dtype: DType) -> Any:
        return np.dtype(ml_dtypes.bfloat16 if dtype is DType.BFLOAT16 else dtype)

    def convert_array(self, array: Array) -> Array:
        if isinstance(array, self.types):
            return np.asarray(array)
        # A view would let a later update write into the other library's value.
        if is_torch_tensor(array):
            return self.copy_array(view_torch_tensor(array))
        return np.array(view_mlx_array(array))

    def copy_array(self, array: Array, dtype: Any = None) -> Array:
        return np.array(array, dtype, order="C")

    def write_array(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def allocate_like(self, array: Array, dtype: DType) -> Array:
        return np.empty(array.shape, self.get_dtype(dtype))

    def view_as_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def make_allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        return functools.partial(np.empty, shape, self.get_dtype(dtype))


NUMPY = NumpyAdapter()

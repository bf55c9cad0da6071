"""The operations that the runtime needs from an array library."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, Literal, Protocol

import numpy as np

from optdsl.ir.types import DType

type Array = Any
"""A NumPy or an MLX array, or a PyTorch tensor."""
type ArrayLibrary = Literal["numpy", "mlx", "torch"]
type Device = Literal["cpu", "metal", "cuda", "other"]
"""`other` stands for PyTorch's remaining devices, for several devices, and for DTensors."""


class TraceKind(Enum):
    """The innermost MLX transformation that is running. The value names it in error messages."""

    EAGER = "no transformation"
    COMPILE = "mx.compile"
    SHAPELESS = "mx.compile with shapeless=True"
    EXPORT = "mx.export_function"
    TRANSFORM = "mx.grad, mx.vmap or another transformation"

    @property
    def is_compile(self) -> bool:
        return self in (TraceKind.COMPILE, TraceKind.SHAPELESS)


class ArrayAdapter(Protocol):
    name: ArrayLibrary
    module: Any
    types: tuple[type, ...]
    is_mutable: bool
    """Whether an update may write into an array that the caller can see."""

    def get_device(self) -> Device: ...

    def locate_arrays(self, arrays: Sequence[Array]) -> Device:
        """Return the device that updates `arrays`."""

    def get_dtype(self, dtype: DType) -> Any: ...

    def convert_array(self, array: Array) -> Array:
        """Convert an array to this library. The result may share its memory."""

    def copy_array(self, array: Array, dtype: Any = None) -> Array:
        """Return the value of `array` in `dtype`, which no later write to `array` changes."""

    def write_array(self, target: Array, source: Array) -> None:
        """Overwrite the elements of `target`. Valid only if `is_mutable`."""

    def allocate_like(self, array: Array, dtype: DType) -> Array:
        """Return a contiguous array to be written, with the shape and the device of `array`."""

    def view_as_numpy(self, array: Array) -> np.ndarray:
        """Return a NumPy view of an array of this library."""

    def is_traced(self, arrays: Sequence[Any]) -> bool:
        """Whether a transformation such as `mx.compile` is tracing any leaf of `arrays`."""

    def get_trace_kind(self) -> TraceKind:
        """Return the running transformation. Valid only if `is_traced` returned true."""

    def may_be_tracing(self) -> bool:
        """False only if no transformation is running. Much faster than `is_traced`."""

    def is_compile_trace(self, arrays: Sequence[Any]) -> bool:
        """Whether the traced `arrays` belong to a graph that will run again without Python."""

    def slice_rows(self, array: Array, start: int, row_count: int) -> Array: ...

    def use_device_of(self, array: Array) -> AbstractContextManager[object]:
        """Return a context whose current GPU holds `array`, in a library that has several."""

    def use_host(self) -> AbstractContextManager[object]:
        """Return a context in which operations run on the CPU."""

    def forbid_derivative(self, result: Array, blocks: Sequence[Array]) -> Array:
        """Return `result`, wrapped so that differentiating it with respect to `blocks` raises."""

    def evaluate_arrays(self, arrays: Sequence[Any]) -> None: ...

    def make_allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        """Return a function that creates an array for the fast path to fill."""


def is_dtensor(array: Array) -> bool:
    """No DTensor can exist before its module is imported, so this does not import it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def format_dtype(dtype: Any) -> str:
    """Return a name such as `float32` for a string, a scalar type or a dtype.

    An MLX dtype exposes its name only through `str`.
    """
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


# NumPy takes microseconds to format a dtype.
_format_dtype_cached = functools.lru_cache(maxsize=64, typed=True)(format_dtype)


def get_dtype_name(array: Array) -> str:
    return _format_dtype_cached(array.dtype)


def is_real_scalar(array: Array) -> bool:
    return math.prod(array.shape) == 1 and "complex" not in get_dtype_name(array)

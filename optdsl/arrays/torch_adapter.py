"""The array adapter for PyTorch, including DTensors.

The runtime creates every array on the CPU, and a new tensor state as a broadcast value that takes
no memory. A runner moves it to its parameter's device, or to this rank's shard, at its first write.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from optdsl.arrays.numpy_adapter import NUMPY, EagerAdapter, view_torch_tensor
from optdsl.arrays.protocol import (
    Array,
    ArrayLibrary,
    Device,
    format_dtype,
    get_dtype_name,
    is_dtensor,
)
from optdsl.ir.types import DType


def _convert_to_tensor(array: Array) -> Array:
    if isinstance(array, torch.Tensor):
        return array
    # A view would let a later update write into the caller's array.
    array = np.array(NUMPY.convert_array(array), order="C")
    if get_dtype_name(array) == DType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. A broadcast axis, as in a new state, is not materialized."""
    if tensor.device == device:
        return tensor
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor[index].to(device).expand(tensor.shape)


class _HostFunctions:
    """NumPy's functions on tensors, for the runtime's arithmetic on counters and scalar states."""

    float32, int32, isfinite = torch.float32, torch.int32, staticmethod(torch.isfinite)

    def __getattr__(self, name: str) -> Callable[..., Array]:
        def convert_argument(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return NUMPY.get_dtype(DType(format_dtype(value)))
            return view_torch_tensor(value) if isinstance(value, torch.Tensor) else value

        function = getattr(np, name)
        return lambda *arguments: _convert_to_tensor(
            np.asarray(function(*map(convert_argument, arguments)))
        )

    def full(self, shape: tuple[int, ...], value: Any, dtype: torch.dtype) -> Array:
        """Return a broadcast view, which cannot be written."""
        if not isinstance(value, torch.Tensor):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        return value.to(dtype).expand(shape)


class TorchAdapter(EagerAdapter):
    name: ArrayLibrary = "torch"
    module: Any = _HostFunctions()
    types: tuple[type, ...] = (torch.Tensor,)

    def locate_arrays(self, arrays: Sequence[Array]) -> Device:
        devices = {None if is_dtensor(array) else array.device for array in arrays}
        device_type = getattr(devices.pop(), "type", None) if len(devices) == 1 else None
        return "cpu" if device_type == "cpu" else "cuda" if device_type == "cuda" else "other"

    def use_device_of(self, array: Array) -> AbstractContextManager[object]:
        return torch.cuda.device_of(array)

    def get_dtype(self, dtype: DType) -> Any:
        return getattr(torch, dtype)

    def convert_array(self, array: Array) -> Array:
        return _convert_to_tensor(array)

    def copy_array(self, array: Array, dtype: Any = None) -> Array:
        return array.detach().to(dtype or array.dtype, copy=True)

    def write_array(self, target: Array, source: Array) -> None:
        if is_dtensor(target) and not is_dtensor(source):
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = target.device_mesh, target.placements
            source = distribute_tensor(source, mesh, placements, src_data_rank=None)
        target.detach().copy_(source)

    def allocate_like(self, array: Array, dtype: DType) -> Array:
        layout = torch.contiguous_format
        return torch.empty_like(array.detach(), dtype=self.get_dtype(dtype), memory_format=layout)

    def view_as_numpy(self, array: Array) -> np.ndarray:
        return view_torch_tensor(array)

    def make_allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        return lambda: torch.empty(shape, dtype=self.get_dtype(dtype), device="cpu")

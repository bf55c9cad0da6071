"""Launches generated kernels on PyTorch's tensors, on its current stream."""

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.numpy_adapter import view_torch_tensor
from optdsl.backends.gpu import nvrtc
from optdsl.backends.gpu.dialects import CUDA_IN_PLACE, THREADGROUP_SIZE, WARP_SIZE, KernelSource
from optdsl.backends.gpu.pytorch.cuda_driver import CudaContext
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.types import DType

_WARPS_PER_BLOCK = THREADGROUP_SIZE // WARP_SIZE


def get_current_device() -> torch.device:
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise UnavailableError("the `cuda` backend needs PyTorch's CUDA build and an NVIDIA GPU")
    return torch.device("cuda", torch.cuda.current_device())


class TorchLauncher:
    dialect = CUDA_IN_PLACE
    library = "torch"

    def __init__(self, device: torch.device) -> None:
        self.device, self._context = device, CudaContext(device.index or 0)
        self._architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self._get_kernel = functools.cache(self._build_kernel)

    def _build_kernel(self, source: KernelSource) -> ctypes.c_void_p:
        cubin = nvrtc.build_cubin(self.dialect.format_kernel(source), self._architecture)
        return self._context.load_kernel(cubin)

    def launch_kernel(
        self,
        source: KernelSource,
        warp_count: int,
        inputs: Sequence[torch.Tensor],
        shapes: Sequence[tuple[int, ...]],
        dtypes: Sequence[DType],
    ) -> list[torch.Tensor]:
        # The allocator reuses a freed tensor's memory only for later work on the same stream.
        outputs = [
            torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        self._context.launch_kernel(
            self._get_kernel(source),
            -(-warp_count // _WARPS_PER_BLOCK),
            torch.cuda.current_stream(self.device).cuda_stream,
            map(torch.Tensor.data_ptr, [*inputs, *outputs]),
        )
        return outputs

    def upload_array(self, array: np.ndarray) -> torch.Tensor:
        # PyTorch cannot index with uint32, and a kernel reads only the bits.
        array = array.view(np.int32) if array.dtype == np.uint32 else array
        tensor: torch.Tensor = load_adapter("torch").convert_array(array)
        return tensor.to(self.device, non_blocking=True)

    def download_array(self, array: torch.Tensor) -> np.ndarray:
        return view_torch_tensor(array)

    def start_evaluation(self, arrays: Sequence[torch.Tensor]) -> None:
        pass

    def create_placeholder(self, dtype: DType) -> torch.Tensor:
        return torch.zeros(1, dtype=getattr(torch, dtype), device=self.device)

    def convert_scalar(self, value: torch.Tensor | float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.device)  # type: ignore[arg-type]

    def view_range(self, array: torch.Tensor, offset: int, shape: tuple[int, ...]) -> torch.Tensor:
        return array.view(-1)[offset : offset + math.prod(shape)].view(shape)

    def concatenate_arrays(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(arrays))

    def convert_results(
        self,
        results: Sequence[torch.Tensor],
        shapes: Sequence[tuple[int, ...]],
        dtype: DType,
        is_decomposition: bool,
    ) -> list[torch.Tensor]:
        return [
            result.to(self.device, getattr(torch, dtype)).expand(shape).contiguous()
            for result, shape in zip(results, shapes, strict=True)
        ]


@functools.cache
def get_launcher(device: torch.device) -> TorchLauncher:
    return TorchLauncher(device)

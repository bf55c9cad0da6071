"""Launches generated kernels through MLX's custom-kernel functions."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.backends.gpu import nvrtc
from optdsl.backends.gpu.dialects import (
    CUDA,
    ENTRY_POINT,
    GRID_WIDTH,
    THREADGROUP_SIZE,
    WARP_SIZE,
    GpuDialect,
    KernelSource,
)
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.types import DType

# MLX binds a smaller input in Metal's `constant` address space.
_MIN_DEVICE_ELEMENTS = 8


@dataclass(frozen=True)
class MlxLauncher:
    dialect: GpuDialect
    library = "mlx"

    def launch_kernel(
        self,
        source: KernelSource,
        warp_count: int,
        inputs: Sequence[mx.array],
        shapes: Sequence[tuple[int, ...]],
        dtypes: Sequence[DType],
    ) -> list[mx.array]:
        width = min(warp_count, GRID_WIDTH) * WARP_SIZE
        options = {
            "output_shapes": shapes,
            "output_dtypes": [getattr(mx, dtype) for dtype in dtypes],
            "grid": (width, -(-warp_count // GRID_WIDTH), 1),
            "threadgroup": (min(THREADGROUP_SIZE, width), 1, 1),
        }
        launch = _launch_cuda if self.dialect is CUDA else _launch_metal
        try:
            return launch(source, inputs, options)
        except (RuntimeError, ValueError) as error:
            raise UnavailableError(
                f"the `{self.dialect.name}` backend needs a {self.dialect.title} GPU: {error}"
            ) from error

    def upload_array(self, array: np.ndarray) -> mx.array:
        return mx.array(array)

    def download_array(self, array: mx.array) -> np.ndarray:
        mx.eval(array)
        return np.asarray(NUMPY.convert_array(array))

    def start_evaluation(self, arrays: Sequence[mx.array]) -> None:
        mx.async_eval(arrays)  # type: ignore[no-untyped-call]

    def create_placeholder(self, dtype: DType) -> mx.array:
        return mx.array([0] * _MIN_DEVICE_ELEMENTS, getattr(mx, dtype))

    def convert_scalar(self, value: mx.array | float) -> mx.array:
        return (
            value.astype(mx.float32) if isinstance(value, mx.array) else mx.array(value, mx.float32)
        )

    def view_range(self, array: mx.array, offset: int, shape: tuple[int, ...]) -> mx.array:
        return mx.as_strided(array, shape, offset=offset)

    def concatenate_arrays(self, arrays: Sequence[mx.array]) -> mx.array:
        return mx.concatenate(list(arrays))

    def convert_results(
        self,
        results: Sequence[mx.array],
        shapes: Sequence[tuple[int, ...]],
        dtype: DType,
        is_decomposition: bool,
    ) -> list[mx.array]:
        if is_decomposition:
            # LAPACK runs on the CPU. A Metal command buffer that waited for it could
            # exceed the GPU's timeout, so it is evaluated first, except inside a trace.
            with suppress(ValueError):
                self.start_evaluation(results)
                mx.eval(results)
        return [
            mx.broadcast_to(result.astype(getattr(mx, dtype)), shape)
            for result, shape in zip(results, shapes, strict=True)
        ]


def _launch_metal(
    source: KernelSource, inputs: Sequence[mx.array], options: dict[str, Any]
) -> list[mx.array]:
    # A longer view keeps every input in the `device` address space without a copy, so that a
    # kernel has one signature. No kernel reads past the array's own elements.
    views = [
        x if x.size >= _MIN_DEVICE_ELEMENTS else mx.as_strided(x, (_MIN_DEVICE_ELEMENTS,), (1,))
        for x in inputs
    ]
    outputs: list[mx.array] = _create_metal_kernel(source)(inputs=views, **options)
    return outputs


@functools.lru_cache(maxsize=1024)
def _create_metal_kernel(source: KernelSource) -> Any:
    inputs, outputs = (
        [name for name, _ in arguments] for arguments in (source.inputs, source.outputs)
    )
    return mx.fast.metal_kernel(ENTRY_POINT, inputs, outputs, source.body, source.header)


def _launch_cuda(
    source: KernelSource, inputs: Sequence[mx.array], options: dict[str, Any]
) -> list[mx.array]:
    outputs: list[mx.array] = mx.fast.precompiled_cuda_kernel(
        name=ENTRY_POINT,
        compiled_source=_build_cubin(source, get_cuda_architecture()),
        inputs=list(inputs),
        scalars=[],
        ensure_row_contiguous=True,
        stream=_get_gpu_device(),
        **options,
    )
    return outputs


@functools.cache
def get_cuda_architecture() -> str:
    if not mx.cuda.is_available():
        raise UnavailableError("the `cuda` backend needs MLX's CUDA build and an NVIDIA GPU")
    return str(mx.device_info(_get_gpu_device())["architecture"])


def _get_gpu_device() -> mx.Device:
    device = mx.default_device()
    return device if device.type == mx.gpu else mx.Device(mx.gpu)


@functools.lru_cache(maxsize=1024)
def _build_cubin(source: KernelSource, architecture: str) -> bytes:
    return nvrtc.build_cubin(CUDA.format_kernel(source), architecture)

"""Loads and launches kernels with the CUDA driver API, in a device's primary context.

The CUDA runtime, and therefore PyTorch, allocates its memory and streams in that context.
"""

import ctypes
import functools
from array import array
from collections.abc import Iterable

from optdsl.backends.gpu.dialects import ENTRY_POINT, THREADGROUP_SIZE
from optdsl.diagnostics.errors import UnavailableError

# The markers of cuLaunchKernel's `extra` argument, from cuda.h.
_PARAM_END, _PARAM_BUFFER_POINTER, _PARAM_BUFFER_SIZE = 0, 1, 2
_POINTER_BYTES = 8


@functools.cache
def load_driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnavailableError(f"the `cuda` backend needs NVIDIA's driver: {error}") from error
    pointer, unsigned = ctypes.c_void_p, ctypes.c_uint
    driver.cuLaunchKernel.argtypes = [pointer, *[unsigned] * 7, pointer, pointer, pointer]
    return driver


def _call_driver(function_name: str, *arguments: object) -> None:
    if status := getattr(load_driver(), function_name)(*arguments):
        description = ctypes.c_char_p()
        load_driver().cuGetErrorString(status, ctypes.byref(description))
        raise UnavailableError(
            f"{function_name} failed with status {status}: {(description.value or b'').decode()}"
        )


class CudaContext:
    def __init__(self, device_index: int) -> None:
        device, self._context = ctypes.c_int(), ctypes.c_void_p()
        _call_driver("cuInit", 0)
        _call_driver("cuDeviceGet", ctypes.byref(device), device_index)
        _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)

    def load_kernel(self, cubin: bytes) -> ctypes.c_void_p:
        """Return the entry point of `cubin`, which stays loaded until the process ends."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self._call_in_context("cuModuleLoadData", ctypes.byref(module), cubin)
        name = ENTRY_POINT.encode()
        self._call_in_context("cuModuleGetFunction", ctypes.byref(function), module, name)
        return function

    def launch_kernel(
        self, function: ctypes.c_void_p, block_count: int, stream: int, addresses: Iterable[int]
    ) -> None:
        """Queue a kernel whose parameters are all pointers. The driver copies `addresses`."""
        parameters = array("Q", addresses)
        size = array("Q", [len(parameters) * _POINTER_BYTES])
        extra = array(
            "Q",
            [
                *(_PARAM_BUFFER_POINTER, parameters.buffer_info()[0]),
                *(_PARAM_BUFFER_SIZE, size.buffer_info()[0], _PARAM_END),
            ],
        )
        grid, block = (block_count, 1, 1), (THREADGROUP_SIZE, 1, 1)
        self._call_in_context(
            "cuLaunchKernel", function, *grid, *block, 0, stream, None, extra.buffer_info()[0]
        )

    def _call_in_context(self, function_name: str, *arguments: object) -> None:
        """The thread may have no current context, or that of another device."""
        _call_driver("cuCtxPushCurrent_v2", self._context)
        try:
            _call_driver(function_name, *arguments)
        finally:
            _call_driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

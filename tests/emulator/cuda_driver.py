"""Stands in for NVIDIA's driver, so that the `cuda` backend runs on PyTorch's CPU tensors."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import torch

from optdsl.arrays.torch_adapter import TorchAdapter
from optdsl.backends.gpu import nvrtc
from optdsl.backends.gpu.pytorch import cuda_driver
from optdsl.backends.gpu.pytorch import launcher as torch_launcher
from tests.emulator import execute
from tests.emulator.launch import ArraySpec, LaunchRecord

HAS_TORCH_CUDA = torch.cuda.is_available()
_STREAM = 0x7F00_0000_1000
_UNSIGNED_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.uint32}


class EmulatedDriver:
    """Decodes each call's C arguments. A module is source text, in place of machine code."""

    def __init__(self):
        self.launches, self.tensors, self.output_count = [], {}, 0
        self._sources, self._context_depth = [], 0

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, index):
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self._context_depth += 1

    def cuCtxPopCurrent_v2(self, context):
        self._context_depth -= 1

    def cuModuleLoadData(self, module, image):
        assert self._context_depth == 1
        self._sources.append(image.decode())
        module._obj.value = len(self._sources)

    def cuModuleGetFunction(self, function, module, name):
        assert f" {name.decode()}(" in self._sources[module.value - 1]
        function._obj.value = module.value

    def cuLaunchKernel(self, function, *arguments):
        *dimensions, shared_bytes, stream, parameters, extra = arguments
        assert (self._context_depth, shared_bytes, stream, parameters) == (1, 0, _STREAM, None)
        pointer_marker, pointer, size_marker, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        assert (pointer_marker, size_marker, end) == (1, 2, 0)
        count = ctypes.c_size_t.from_address(size).value // 8
        buffers = list(map(self._view_buffer, (ctypes.c_uint64 * count).from_address(pointer)))
        arrays = list(map(mx.array, buffers))
        specs = tuple(ArraySpec(array.shape, array.dtype) for array in arrays)
        blocks, threadgroup, split = (
            dimensions[:3],
            tuple(dimensions[3:]),
            count - self.output_count,
        )
        grid = tuple(map(int.__mul__, blocks, threadgroup))
        source = self._sources[function.value - 1]
        launch = LaunchRecord(
            "optdsl",
            source,
            grid,
            threadgroup,
            specs[:split],
            specs[split:],
            True,
            True,
            is_cuda=True,
        )
        results, launch = execute.execute_launch(launch, arrays[:split], None)
        self.launches.append(launch)
        for index, result in zip(execute.list_written_buffers(launch), results, strict=True):
            buffers[index][:] = np.asarray(result)

    def _view_buffer(self, address):
        tensor = self.tensors[address]
        assert tensor.is_contiguous()
        data = (ctypes.c_uint8 * tensor.nbytes).from_address(address)
        return np.frombuffer(data, _UNSIGNED_DTYPES[tensor.itemsize])


@contextlib.contextmanager
def install_driver():
    """Yield the emulated driver. CPU tensors then count as CUDA tensors."""
    driver, launch_kernel = EmulatedDriver(), torch_launcher.TorchLauncher.launch_kernel
    get_address = torch.Tensor.data_ptr

    def record_address(tensor):
        # The driver receives only addresses, and the emulator checks bounds.
        address = get_address(tensor)
        driver.tensors[address] = max(tensor, driver.tensors.get(address, tensor), key=torch.numel)
        return address

    def launch_recorded(launcher, source, warp_count, inputs, shapes, dtypes):
        driver.tensors, driver.output_count = {}, len(shapes)
        with mock.patch.object(torch.Tensor, "data_ptr", record_address):
            return launch_kernel(launcher, source, warp_count, inputs, shapes, dtypes)

    replacements = [
        (cuda_driver, "load_driver", lambda: driver),
        (nvrtc, "build_cubin", lambda source, architecture: source.encode()),
        (torch_launcher, "get_current_device", lambda: torch.device("cpu")),
        (torch_launcher.TorchLauncher, "launch_kernel", launch_recorded),
        (TorchAdapter, "locate_arrays", lambda adapter, arrays: "cuda"),
        (torch.cuda, "get_device_capability", lambda device: (9, 0)),
        (torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=_STREAM)),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.callback(torch_launcher.get_launcher.cache_clear)
        yield driver

"""The emulator runs CUDA kernels, and reports the faults that are particular to them."""

import mlx.core as mx
import pytest

from tests import emulator

pytestmark = pytest.mark.skipif(
    emulator.HAS_CUDA or emulator.HAS_METAL, reason="CUDA is emulated only without a GPU"
)


def launch_cuda(body, x):
    source = (
        "struct alignas(16) quad { float x, y, z, w; };\n"
        'extern "C" __global__ void probe(const float* x, float* out) {\n'
        f"  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;\n  {body}\n}}\n"
    )
    return mx.fast.precompiled_cuda_kernel(
        name="probe",
        compiled_source=source.encode(),
        inputs=[x],
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
        grid=(x.size, 1, 1),
        threadgroup=(32, 1, 1),
        ensure_row_contiguous=True,
    )[0]


def test_shuffle_exchanges_lanes_and_subnormals_are_kept():
    x = mx.arange(64) * 2.0**-140
    actual = launch_cuda("out[i] = 2.0f * __shfl_xor_sync(~0u, x[i], 1);", x)
    assert actual.tolist() == [(index ^ 1) * 2.0**-139 for index in range(64)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i] = x[i];", "out-of-bounds read at byte 160"),
        ("if (i < 40) out[i] = reinterpret_cast<const quad*>(x)[0].x;", "unaligned vector"),
        ("if (i < 40) out[i] = __shfl_xor_sync(~0u, x[i], 1);", "missed the SIMD call"),
        ("if (i < 40) out[i] = (unsigned long)x % 16;", "on alignment"),
    ],
)
def test_fault_in_rounded_up_grid_is_reported(body, message):
    with pytest.raises(emulator.KernelFaultError, match=message):
        launch_cuda(body, mx.ones(40))


def test_source_that_only_a_host_compiler_accepts_is_rejected():
    with pytest.raises(emulator.CompileError, match="NVRTC failed"):
        launch_cuda("out[i] = emulator::simd_width;", mx.ones(32))

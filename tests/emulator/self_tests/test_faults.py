"""A kernel with undefined behaviour raises `KernelFaultError`, and leaves the emulator usable."""

import mlx.core as mx
import pytest

from tests import emulator
from tests.emulator.self_tests.probe_kernel import launch_probe, requires_emulator

pytestmark = requires_emulator

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SHARED = "threadgroup float s[64];"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (i != 9u) out[i] = x[i];", "element 9 of 'out' was never written"),
        ("out[i] += x[i];", "read of the output 'out' .* before it was written"),
        ("out[i] = x[i + 1u];", r"thread \(63, 0, 0\): out-of-bounds read at byte 256 of 'x'"),
        ("out[i] = x[int(i) - 1];", "out-of-bounds read at byte -4 of 'x'"),
        ("out[i] = x[i - 1u];", "out-of-bounds read far from every buffer"),
        ("out[i + 1u] = x[i];", "out-of-bounds write at byte 256 of 'out'"),
        ("out[i - 1u] = simd_sum(x[i]);", "out-of-bounds write far from every buffer"),
        ("float v[4] = {}; v[i] = 1.0f; out[i] = v[0];", "out-of-bounds index 4"),
        ("const_cast<device float*>(x)[i] = 0.0f; out[i] = 1.0f;", "write to the input 'x'"),
        ("out[i] = 7u / i;", "division by zero"),
        ("out[i] = reinterpret_cast<const device float4*>(x)[0].x;", "unaligned vector"),
        ("out[i / 2u] = x[i]; out[32u + i / 2u] = 0.0f;", "depends on the order"),
        ("out[i] = i < 40u ? simd_sum(x[i]) : 0.0f;", "missed the SIMD call"),
        ("if (i & 1u) out[i] = simd_sum(x[i]);\nelse out[i] = simd_sum(1.0f);", "missed the SIMD"),
        ("out[i] = simd_shuffle_xor(x[i], 32);", "shuffle from lane 32"),
        (f"if (i < 32u) {BARRIER} out[i] = x[i];", "missed the barrier"),
        (f"{SHARED} s[i] = x[i]; out[i] = s[0];", "threadgroup memory that was not written"),
        (f"{SHARED} s[i] = 0.0f; {BARRIER} s[i] = x[i]; out[i] = s[63u - i];", "on the order"),
        ("threadgroup float s[8193]; s[i] = x[i]; out[i] = s[i];", "32768 bytes"),
    ],
)
def test_kernel_fault_is_reported(body, message):
    with pytest.raises(emulator.KernelFaultError, match=message):
        launch_probe(body)
    assert launch_probe("out[i] = simd_sum(x[i]);", mx.ones(64)).tolist() == [32] * 64


def test_unpadded_grid_reports_partial_simd_group():
    with pytest.raises(emulator.KernelFaultError, match="partial SIMD group of 6 lanes"):
        launch_probe("out[i] = simd_sum(x[i]);", mx.ones(70))


def test_threadgroup_memory_is_not_kept_for_the_next_threadgroup():
    body = f"{SHARED} if (i < 64u) s[i] = x[i]; {BARRIER} out[i] = s[i % 64u];"
    with pytest.raises(emulator.KernelFaultError, match=r"thread \(64, .* not written"):
        launch_probe(body, mx.ones(128))


def test_16_bit_elements_are_bounds_checked():
    with pytest.raises(emulator.KernelFaultError, match="read at byte 18 of 'x'"):
        launch_probe("out[i] = x[i + 1u];", mx.ones(9, mx.bfloat16), dtype=mx.bfloat16)

"""Correct kernels give the results that Metal defines."""

import mlx.core as mx
import numpy as np
import pytest

from tests import emulator
from tests.emulator import build
from tests.emulator.self_tests.probe_kernel import launch_probe, requires_emulator

TILE_HEADER = """
#pragma METAL fp contract(off)
constant float od_scales[2] = {0x1p-1f, 2.0f};
template <typename P>
inline void od_sum_tile(P values, uint count, device float* out, uint tile, uint lane) {
  float partial[2] = {0.0f, 0.0f};
  for (uint k = lane; k < count; k += 32u) partial[k & 1u] += float(values[k]);
  float total = simd_sum(partial[0] + partial[1]);
  if (lane == 0u) out[tile] = total * od_scales[tile];
}
"""


def test_template_accepts_device_and_constant_inputs():
    source = """
    uint tile = thread_position_in_grid.x / 32u;
    if (tile == 0u) od_sum_tile(large, 100u, out, tile, thread_index_in_simdgroup);
    else od_sum_tile(small, 3u, out, tile, thread_index_in_simdgroup);
    """
    with emulator.install_hooks() as recorder:
        kernel = mx.fast.metal_kernel("tiles", ["large", "small"], ["out"], source, TILE_HEADER)
        (out,) = kernel(
            inputs=[mx.arange(100).astype(mx.bfloat16), mx.ones(3, mx.float16)],
            output_shapes=[(2,)],
            output_dtypes=[mx.float32],
            grid=(64, 1, 1),
            threadgroup=(64, 1, 1),
        )
    assert out.tolist() == [2475, 6]
    (record,) = recorder.launches
    assert "tiles" in record.name
    assert "const constant float16_t* small" in record.source
    assert (record.grid, record.threadgroup, record.buffer_count) == ((64, 1, 1), (64, 1, 1), 3)
    assert [array.nbytes for array in record.inputs + record.outputs] == [200, 6, 8]


def test_kernel_accepts_scalars_shapes_templates_and_strided_inputs():
    source = """
    uint i = thread_position_in_grid.x;
    out[i] = T(x[i] * scale + float(x_shape[1] * N + x_strides[0] + x_ndim));
    """
    x = mx.arange(12.0).reshape(3, 4).T
    with emulator.install_hooks() as recorder:
        (out,) = mx.fast.metal_kernel("forms", ["x", "scale"], ["out"], source)(
            inputs=[x, 2.0],
            template=[("T", mx.int32), ("N", 100)],
            output_shapes=[x.shape],
            output_dtypes=[mx.int32],
            grid=(12, 1, 1),
            threadgroup=(256, 1, 1),
        )
    assert out.tolist() == (x * 2 + 305).tolist()
    assert recorder.launches[0].buffer_count == 6


def test_cached_kernel_reports_to_active_recorder():
    original = mx.fast.metal_kernel
    with emulator.install_hooks() as first:
        kernel = mx.fast.metal_kernel("cached", ["x"], ["out"], "out[0] = x;")
    assert mx.fast.metal_kernel is original
    with emulator.install_hooks() as second:
        sizes = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
        (out,) = kernel(inputs=[3], output_shapes=[()], output_dtypes=[mx.int32], **sizes)
    assert (out.item(), len(first.launches), len(second.launches)) == (3, 0, 1)


@requires_emulator
def test_byte_counts_include_only_accessed_bytes():
    with emulator.install_hooks() as recorder:
        out = launch_probe("if (i < 4u) out[i] = x[i] + x[0] + x[63];", init_value=7)
    assert out.tolist() == [63, 64, 65, 66] + [7] * 60
    assert (recorder.launches[0].bytes_read, recorder.launches[0].bytes_written) == (20, 16)


def test_edge_threadgroups_are_smaller():
    body = """
    uint3 size = threads_per_threadgroup;
    out[thread_position_in_grid.y * 5u + i] = size.x * 10u + size.y;
    """
    out = launch_probe(body, size=15, grid=(5, 3, 1), threadgroup=(4, 2, 1))
    assert out.tolist() == [42, 42, 42, 42, 12] * 2 + [41, 41, 41, 41, 11]


def test_threadgroup_reduction_with_barriers_matches_numpy():
    body = """
    threadgroup float totals[8];
    float total = simd_sum(x[i]);
    if (thread_index_in_simdgroup == 0u) totals[simdgroup_index_in_threadgroup] = total;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    out[i] = simd_sum(thread_index_in_simdgroup < 8u ? totals[thread_index_in_simdgroup] : 0.0f);
    """
    x = np.arange(768, dtype=np.float32)
    out = launch_probe(body, mx.array(x), threadgroup=(256, 1, 1))
    np.testing.assert_array_equal(out, x.reshape(3, 256).sum(1).repeat(256))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("simd_max(x[i])", [31] * 32 + [63] * 32),
        ("simd_min(int(x[i]) - 5)", [-5] * 32 + [27] * 32),
        ("simd_shuffle_xor(x[i], 3)", [i ^ 3 for i in range(64)]),
        ("simd_shuffle_down(i, 1)", [i + (i % 32 < 31) for i in range(64)]),
    ],
)
def test_simd_calls_cover_one_group_of_32(call, expected):
    assert launch_probe(f"out[i] = {call};").tolist() == expected


def test_library_functions_match_numpy():
    x = np.linspace(0.1, 3.3, 16, dtype=np.float32)
    unary = ["sqrt", "exp", "log", "sin", "cos", "tanh"]
    cases = {f"precise::{name}(v)": getattr(np, name)(x) for name in unary}
    cases |= {f"{name}(-v)": getattr(np, name)(-x) for name in ("abs", "floor", "ceil", "rint")}
    cases |= {
        "precise::rsqrt(v)": x**-0.5,
        "precise::atan2(v, -2.0f)": np.arctan2(x, -2),
        "precise::pow(v, 1.5f)": x**1.5,
        "precise::fmod(v, 0.75f)": np.fmod(x, 0.75),
        "fma(v, 2.0f, 1.0f)": x * 2 + 1,
        "copysign(v, -0.0f)": -x,
        "select(1.0f, 2.0f, v > 1.0f)": 1 + (x > 1),
        "isfinite(v * INFINITY)": x * 0,
    }
    body = "\n".join(f"out[{16 * row}u + i] = metal::{call};" for row, call in enumerate(cases))
    out = launch_probe(
        f"float v = x[i];\n{body}", mx.array(x), size=16 * len(cases), grid=(16, 1, 1)
    )
    np.testing.assert_allclose(out, np.concatenate(list(cases.values())), rtol=2e-6)


@requires_emulator
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_16_bit_conversions_match_mlx(dtype):
    low_precision = mx.arange(1 << 16).astype(mx.uint16).view(dtype)
    wide = low_precision.astype(mx.float32)
    np.testing.assert_array_equal(launch_probe("out[i] = x[i];", low_precision), wide)
    # Ties, their neighbours, and NaNs whose payload lies in the dropped bits.
    tie = 1 << (12 if dtype == mx.float16 else 15)
    values = mx.concatenate([wide.view(mx.uint32) + (tie + k) for k in (-1, 0, 1)]).view(mx.float32)
    out = launch_probe("out[i] = T(x[i]);", values, dtype=dtype, template=[("T", dtype)])
    np.testing.assert_array_equal(out.astype(mx.float32), values.astype(dtype).astype(mx.float32))


@requires_emulator
def test_bfloat16_arithmetic_rounds_after_each_operation():
    x = mx.full(8, 256, mx.bfloat16)
    assert launch_probe("out[i] = x[i] + bfloat(1.0f) - x[i];", x).tolist() == [0] * 8


@requires_emulator
@pytest.mark.parametrize("call", ["max(x[i], 1.0f)", "min(1.0f, x[i])", "simd_max(i ? x[i] : 1.f)"])
def test_max_and_min_drop_nan(call):
    assert launch_probe(f"out[i] = metal::{call};", mx.full(32, np.nan)).tolist() == [1] * 32


@requires_emulator
def test_subnormals_are_flushed_in_the_kernel_only():
    assert launch_probe("out[i] = x[i] * x[i];", mx.full(8, 1e-20)).tolist() == [0] * 8
    assert np.float32(1e-20) * np.float32(1e-20) > 0


@requires_emulator
def test_multiply_add_is_fused_unless_the_pragma_forbids_it():
    body, x = "out[i] = x[i] * x[i] - 1.0f;", mx.full(8, 1 + 2**-13)
    assert launch_probe(body, x, header="#pragma METAL fp contract(off)")[0].item() == 2**-12
    if not build.has_x86_fma():
        pytest.skip("fusing is only known to happen on x86 with FMA")
    assert launch_probe(body, x)[0].item() == 2**-12 + 2**-26


def test_packed_loads_need_only_element_alignment():
    body = "out[i] = reinterpret_cast<const device packed_float4*>(x)[i].w;"
    assert launch_probe(body, mx.arange(9.0)[1:], size=2).tolist() == [4, 8]

"""The emulator rejects source and launches that Metal would reject or compile differently."""

import mlx.core as mx
import pytest

from tests import emulator
from tests.emulator import preamble
from tests.emulator.self_tests.probe_kernel import launch_probe, requires_emulator

pytestmark = requires_emulator

COPY = "out[i] = x[i];"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("double v = x[i];", "no double"),
        ("long long v = 1;", "no long long"),
        ("ulong v = 1ULL;", "no long long"),
        ("float v = 0.5;", "suffix f"),
        ("float v = 1e-8;", "suffix f"),
        ("float v = 0x1p-3;", "suffix f"),
        ("auto f = [](float v) { return v; };", "no lambdas"),
        ("if constexpr (true) {}", r"C\+\+17"),
        ("goto end; end:;", "lacks this keyword"),
        ("float vertex = 0.0f;", "reserved"),
        ("float half = 0.5f; half v = half;", "expected"),
        ("// \N{GREEK SMALL LETTER BETA}", "ASCII"),
        ("#pragma METAL fp contraction(off)", "unknown pragma"),
        ("#pragma METAL fp contract(off)", "start of a compound statement"),
        ("float v = metal::sqrt(x[i]);", "fast form"),
        ("float v = tanh(x[i]);", "fast form"),
        ("float v = metal::fast::exp(x[i]);", "fast form"),
        ("float v = metal::precise::erf(x[i]);", "no such function"),
        ("float v = erfinv(x[i]);", "no such function"),
        ("float v = expm1(x[i]);", "no such function"),
        ("float v = sqrtf(x[i]);", "undeclared"),
        ("float v = metal::max(x[i], 0);", "deleted function 'max'"),
        ("float v = metal::min(x[i], half(1.0f));", "deleted function 'min'"),
        ("uint v = metal::min(i, 3);", "deleted function 'min'"),
        ("float v = metal::precise::pow(x[i], 2);", "deleted function 'pow'"),
        ("ulong v = simd_sum(ulong(i));", "deleted function 'simd_sum'"),
        ("bool v = simd_max(i > 0u);", "deleted function 'simd_max'"),
        ("ushort v = as_type<ushort>(x[i]);", "one size"),
        ("bfloat16_t v = x[i];", "conversion from .*float.* to non-scalar type"),
        ("half v = bfloat(x[i]);", "cannot initialize"),
        ("half4 a = half4(); float4 b = a;", "cannot initialize"),
        ("const constant float* p = x;", "cannot initialize"),
        ("thread const float* p = x;", "cannot initialize"),
        ("auto p = reinterpret_cast<const constant float*>(x);", "not allowed"),
        ("auto p = (const constant float*)x;", "C-style cast"),
        ("float v[2]; float* p = v;", "needs an address space"),
        ("float v[i + 1u];", "variable length"),
        ("float v; out[0] = v;", "uninitialized"),
        ("x[i] = 0.0f;", "read-only"),
    ],
)
def test_invalid_body_is_rejected(body, message):
    with pytest.raises(emulator.CompileError, match=message):
        launch_probe(f"{body}\n{COPY}")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("template <typename T> inline float od_first(T* p) { return p[0]; }", "address space"),
        ("inline void od_clear(float& v) { v = 0.0f; }", "address space"),
        ("constexpr float od_one = 1.0f;", "must be in the constant address space"),
        ("struct od_a {}; struct od_b : od_a {};", "no inheritance"),
        ("#include <cmath>", "already includes"),
        ("inline float log1p(float v) { return v; }", "'log1p' is taken"),
        ("struct Limits {};", "'Limits' is taken"),
        ("inline float step(float a, float b) { return a; }", "'step' is taken"),
    ],
)
def test_invalid_header_is_rejected(header, message):
    with pytest.raises(emulator.CompileError, match=message):
        launch_probe(COPY, header=header)


def test_small_input_is_not_a_device_pointer():
    header = "inline float od_get(const device float* p, uint i) { return p[i]; }"
    assert launch_probe("out[i] = od_get(x, i);", mx.ones(8), header=header).tolist() == [1] * 8
    with pytest.raises(emulator.CompileError, match="address space"):
        launch_probe("out[i] = od_get(x, i);", mx.ones(7), header=header)


def test_lint_distinguishes_products_and_masks_from_pointers():
    body = "float beta_t = .5f; out[i] = beta_t * float(i & 0x1eu) * (sizeof(float) * 1e+0f);"
    assert launch_probe(body, mx.ones(4)).tolist() == [0, 0, 4, 4]


def test_compile_error_quotes_source_line():
    with pytest.raises(emulator.CompileError, match=r"'missing'\n    out\[i\] = missing;"):
        launch_probe("/* two\nlines */\nout[i] = missing;")


def test_reserved_names_are_global_declarations_only():
    names = preamble.get_reserved_names()
    assert {"ceildiv", "elem_to_loc", "complex64_t", "REDUCE_N_READS", "MTL_CONST"} <= names
    assert names.isdisjoint({"x", "T", "shape", "xp1", "inline"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threadgroup": (64, 32, 1)}, "1 to 1024 threads"),
        ({"threadgroup": (0, 1, 1)}, "1 to 1024 threads"),
        ({"grid": (0, 1, 1)}, "is empty"),
        ({"x": mx.zeros(0), "size": 4}, "null buffer"),
        ({"size": 0, "grid": (1, 1, 1)}, "null buffer"),
    ],
)
def test_invalid_launch_is_rejected(options, message):
    with pytest.raises(emulator.LaunchError, match=message):
        launch_probe(COPY, **options)


def launch_with_inputs(inputs, source="out[0] = 1.0f;", **keywords):
    with emulator.install_hooks():
        names = [f"x{index}" for index in range(len(inputs))]
        return mx.fast.metal_kernel("probe", names, ["out"], source, **keywords)(
            inputs=inputs,
            output_shapes=[()],
            output_dtypes=[mx.float32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )[0]


def test_shape_arguments_count_toward_31_buffers():
    assert launch_with_inputs([mx.ones(8)] * 30).item() == 1
    with pytest.raises(emulator.LaunchError, match="32 buffers"):
        launch_with_inputs([mx.ones(8)] * 30, "out[0] = x0_shape[0];")


def test_fast_math_is_rejected():
    with pytest.raises(emulator.LaunchError, match="safe math"):
        launch_with_inputs([mx.ones(8)], compile_options={"math_mode": "fast"})


def test_strided_input_without_copy_is_rejected():
    assert launch_with_inputs([mx.ones((4, 4))], ensure_row_contiguous=False).item() == 1
    with pytest.raises(emulator.LaunchError, match="not row-contiguous"):
        launch_with_inputs([mx.ones((4, 4)).T], ensure_row_contiguous=False)

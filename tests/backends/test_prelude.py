"""The kernel prelude, compiled as kernels compile it and compared with NumPy and SciPy."""

import ctypes
import ctypes.util
import inspect
import math
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import scipy.special  # type: ignore[import-untyped]
from numpy.typing import NDArray

from optdsl.ir import special

Array = NDArray[Any]
ArrayFunction = Callable[..., Array]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HOST_SOURCE = "\n".join(
    (files("optdsl.backends") / path).read_text()
    for path in ("native/prelude/host.h", "c_family/prelude/bfloat16.h")
)
PORTABLE_SOURCE = (files("optdsl.backends") / "c_family/prelude/portable.h").read_text()
SIGNATURE = re.compile(r"^OD_INLINE (\w+) od_(\w+)\((\w+)", re.MULTILINE)
TYPES = {
    name: (result, argument)
    for result, name, argument in SIGNATURE.findall(HOST_SOURCE + PORTABLE_SOURCE)
}
DTYPES = {"float": np.float32, "double": np.float64, "ushort": np.uint16}
COMPILER = os.environ.get("CC", "cc")
IS_X86 = platform.machine() == "x86_64"
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]

DIALECT_DEFINITIONS = """\
#include <math.h>
#define OD_INLINE static inline __attribute__((always_inline, unused))
typedef unsigned int uint;
typedef unsigned short ushort;
OD_INLINE uint od_to_bits(float x) { union { float f; uint u; } v = {.f = x}; return v.u; }
OD_INLINE float od_from_bits(uint x) { union { float f; uint u; } v = {.u = x}; return v.f; }
#define od_sqrt sqrtf
#define od_abs fabsf
#define od_floor floorf
#define od_rint rintf
#define od_copysign copysignf
"""


def compute_reference_erfinv(x: Array) -> Array:
    """SciPy's erfinv, corrected to keep the sign of -0."""
    return np.where(x == 0, x, scipy.special.erfinv(x))


# Each function's reference, and its largest error in float32 ulp.
UNARY: dict[str, tuple[ArrayFunction, float]] = {
    "exp": (np.exp, 1.1),
    "log": (np.log, 1.0),
    "sin": (np.sin, 0.6),
    "cos": (np.cos, 0.6),
    "tanh": (np.tanh, 1.5),
    "expm1": (np.expm1, 2.0),
    "log1p": (np.log1p, 1.6),
    "erf": (scipy.special.erf, 1.5),
    "erfinv": (compute_reference_erfinv, 4.0),
}
BINARY = {"pow": (np.power, 0.6), "atan2": (np.arctan2, 2.5), "fmod_floor": (np.mod, 0.5)}
LOW_PRECISION_DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# Each loop's function and operands. Compilers treat a loop-invariant operand differently.
LOOPS = {
    **{
        name: (name, "a[i]")
        for name in [*UNARY, "erfinv_double", "compute_radius", "sin_quarter_turns"]
    },
    "pow_small_exponent": ("pow_small_exponent", "a[i], b[0]"),
    **{
        f"{direction}_{name}": (f"{direction}_{name}", "a[i]")
        for direction in ("from", "to")
        for name in LOW_PRECISION_DTYPES
    },
    **{name: (name, "a[i], b[i]") for name in BINARY},
    **{f"{name}_fixed_a": (name, "a[0], b[i]") for name in BINARY},
    **{f"{name}_fixed_b": (name, "a[i], b[0]") for name in BINARY},
}


def generate_source() -> str:
    """Return the headers, followed by one line for each loop."""
    text = DIALECT_DEFINITIONS + HOST_SOURCE + PORTABLE_SOURCE
    for name, (function, operands) in LOOPS.items():
        result, argument = TYPES[function]
        text += (
            f"void loop_{name}(long n, {result} *restrict y, {argument} *a, {argument} *b) "
            f"{{ for (long i = 0; i < n; i++) y[i] = od_{function}({operands}); }}\n"
        )
    return text


def compile_prelude(directory: Path, *flags: str) -> str:
    """Build prelude.so in `directory`, and return the compiler's diagnostics."""
    if shutil.which(COMPILER) is None:
        pytest.skip("needs a C compiler")
    (directory / "prelude.c").write_text(generate_source())
    command = [COMPILER, *FLAGS, *flags, "-shared", "-fPIC", "prelude.c", "-oprelude.so", "-lm"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def run_function(tmp_path_factory: pytest.TempPathFactory) -> ArrayFunction:
    directory = tmp_path_factory.mktemp("prelude")
    compile_prelude(directory, "-Wall", "-Werror", *(["-march=native"] if IS_X86 else []))
    library = ctypes.CDLL(str(directory / "prelude.so"))

    def run_loop(name: str, *operands: Array) -> Array:
        result, argument = TYPES[LOOPS[name][0]]
        arrays = [np.ascontiguousarray(x, DTYPES[argument]) for x in operands]
        y: Array = np.empty(arrays[0].shape, DTYPES[result])
        library[f"loop_{name}"](ctypes.c_long(y.size), y.ctypes, *(x.ctypes for x in arrays))
        return y

    return run_loop


def add_neighbors(values: Array) -> Array:
    x = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    return np.concatenate([x, -x])


def make_edge_cases() -> Array:
    limits = [0, 1e-45, 2.0**-126, 2.0**23, 2.0**24, 2.0**31, 3.4028235e38, np.inf, np.nan]
    branch_points = [
        0.5,
        0.625,
        0.5**0.5,
        0.75,
        1,
        2**0.5,
        2,
        3,
        4,
        88.72284,
        103.97208,
        128,
        149,
        150,
    ]
    return add_neighbors(np.array(limits + branch_points, np.float32))


def make_samples() -> Array:
    """Sample every binade, and densely the ranges where the functions change most."""
    patterns = np.arange(0, 2**32, 8191).astype(np.uint32).view(np.float32)
    near_one = 1 - np.arange(100_000) * 2.0**-24
    ranges = [np.linspace(-limit, limit, 200_001) for limit in (1, 5, 110)]
    return np.concatenate(
        [make_edge_cases(), patterns, near_one, -near_one, *ranges], dtype=np.float32
    )


def make_operand_pairs() -> tuple[Array, Array]:
    rng, count = np.random.default_rng(0), 200_000
    random_floats = rng.integers(0, 2**32, (2, count), np.uint32).view(np.float32)
    bases = np.concatenate([np.abs(random_floats[0]), rng.uniform(0.5, 2, count)])
    groups = [
        np.reshape(np.meshgrid(make_edge_cases(), make_edge_cases()), (2, -1)),
        random_floats,
        rng.normal(0, 3, (2, count)),
        rng.integers(-40, 40, (2, count)),
        # Powers that range from underflow to overflow.
        np.stack([bases, rng.uniform(-152, 130, 2 * count) / np.log2(bases)]),
    ]
    a, b = np.concatenate(groups, axis=1, dtype=np.float32)
    return a, b


def assert_within_ulp(actual: Array, exact: Array, bound: float) -> None:
    """NaN, infinity and the sign of zero must match; other values must be within `bound` ulp."""
    rounded = exact.astype(actual.dtype)
    finite, not_nan = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[not_nan]), np.signbit(rounded[not_nan]))
    error = np.abs(actual - exact)[finite] / np.spacing(np.abs(rounded[finite]))
    assert error.max() <= bound


@pytest.mark.parametrize("name", UNARY)
def test_unary_accuracy(run_function: ArrayFunction, name: str) -> None:
    reference, bound = UNARY[name]
    x = make_samples()
    if name in ("sin", "cos"):
        near_zeros = (np.geomspace(1, 1e9, 200_000).round() * np.pi / 2).astype(np.float32)
        x = np.concatenate([x[~np.isfinite(x) | (np.abs(x) <= 1e13)], near_zeros])
    assert_within_ulp(run_function(name, x), reference(x.astype(np.float64)), bound)


@pytest.mark.parametrize("name", BINARY)
def test_binary_accuracy(run_function: ArrayFunction, name: str) -> None:
    reference, bound = BINARY[name]
    a, b = make_operand_pairs()
    assert_within_ulp(run_function(name, a, b), reference(a.astype(float), b.astype(float)), bound)


def test_box_muller_functions_are_accurate(run_function: ArrayFunction) -> None:
    uniform = np.arange(1, 2**22 + 1) / 2**22
    bits = add_neighbors(np.concatenate([uniform * 2**31, np.arange(1, 2**16)], dtype=np.float32))
    bits = bits[(bits >= 1) & (bits <= 2**31)]
    expected = np.sqrt(-2 * np.log(bits.astype(float) / 2**31))
    assert_within_ulp(run_function("compute_radius", bits), expected, 2.5)
    angle = 2 * uniform - 1
    assert_within_ulp(run_function("sin_quarter_turns", angle), np.sin(math.pi / 2 * angle), 2.5)


@pytest.mark.parametrize(
    ("name", "operands"),
    [("exp", np.linspace(-200, -1, 4096)), ("log1p", np.geomspace(1e-44, 1, 4096))],
)
def test_softplus_functions_do_not_underflow(
    run_function: ArrayFunction, name: str, operands: Array
) -> None:
    """An x86 processor takes about 150 cycles for each product that underflows."""
    libm, underflow_flag = ctypes.CDLL(ctypes.util.find_library("m")), 0x10 if IS_X86 else 0x08
    operands = operands.astype(np.float32)
    libm.feclearexcept(underflow_flag)
    run_function(name, operands)
    assert not libm.fetestexcept(underflow_flag)


@pytest.mark.parametrize("power", [1 / 3, 0.25, 0.75, 0.6, 1e-9, -1 / 3, -0.75])
def test_pow_small_exponent_accuracy(run_function: ArrayFunction, power: float) -> None:
    a = make_samples()
    b = np.full_like(a, power)
    assert_within_ulp(
        run_function("pow_small_exponent", a, b), a.astype(float) ** b.astype(float), 2
    )


@pytest.mark.parametrize("name", BINARY)
def test_loop_invariant_operand_gives_same_result(run_function: ArrayFunction, name: str) -> None:
    x = make_edge_cases()
    for value in x:
        fixed = np.full_like(x, value)
        np.testing.assert_array_equal(
            run_function(f"{name}_fixed_a", fixed, x), run_function(name, fixed, x)
        )
        np.testing.assert_array_equal(
            run_function(f"{name}_fixed_b", x, fixed), run_function(name, x, fixed)
        )


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_bounded(run_function: ArrayFunction, name: str) -> None:
    x = make_samples()
    assert np.abs(run_function(name, x[np.isfinite(x)])).max() == 1


def test_representable_powers_are_exact(run_function: ArrayFunction) -> None:
    a, b = np.meshgrid(np.arange(-15.0, 16), np.arange(7.0))
    np.testing.assert_array_equal(run_function("pow", a, b), a**b)
    x = make_samples()
    np.testing.assert_array_equal(run_function("pow", x, np.ones_like(x)), x)


@pytest.mark.parametrize("name", LOW_PRECISION_DTYPES)
def test_conversion_to_float32_is_exact_for_every_bit_pattern(
    run_function: ArrayFunction, name: str
) -> None:
    patterns = np.arange(2**16, dtype=np.uint16)
    assert_within_ulp(
        run_function(f"from_{name}", patterns),
        patterns.view(LOW_PRECISION_DTYPES[name]).astype(float),
        0,
    )


@pytest.mark.parametrize("name", LOW_PRECISION_DTYPES)
def test_conversion_from_float32_rounds_to_nearest_even(
    run_function: ArrayFunction, name: str
) -> None:
    values = np.arange(2**15, dtype=np.uint16).view(LOW_PRECISION_DTYPES[name]).astype(float)
    half_gaps = np.diff(values, prepend=0) / 2
    # Including the midpoint above each value covers the tie with infinity.
    points = np.concatenate([values, values - half_gaps, values + half_gaps], dtype=np.float32)
    edge_case_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    x = np.concatenate([add_neighbors(points), make_samples(), edge_case_nans])
    actual = run_function(f"to_{name}", x).view(LOW_PRECISION_DTYPES[name]).astype(float)
    assert_within_ulp(actual, x.astype(LOW_PRECISION_DTYPES[name]).astype(float), 0)


def make_double_samples() -> Array:
    tiny, tails = np.geomspace(1e-300, 1, 20_000), 1 - np.geomspace(1e-16, 1, 20_000)
    x = np.concatenate([tiny, tails, np.linspace(0, 1, 20_001), np.linspace(1, 7, 2_000)])
    return np.concatenate([x, -x, make_edge_cases()])


def test_erfinv_double_accuracy(run_function: ArrayFunction) -> None:
    x = make_double_samples()
    assert_within_ulp(run_function("erfinv_double", x), compute_reference_erfinv(x), 6)


@pytest.mark.parametrize("target", ["haswell", "skylake-avx512"] if IS_X86 else ["armv8-a"])
def test_float_loops_vectorize(tmp_path: Path, target: str) -> None:
    is_clang = shutil.which(COMPILER) and b"clang" in subprocess.check_output(
        [COMPILER, "--version"]
    )
    remarks = "-Rpass=loop-vectorize" if is_clang else "-fopt-info-vec-optimized"
    report = compile_prelude(tmp_path, f"-march={target}", remarks)
    lines = generate_source().splitlines()
    line_numbers = re.findall(r"prelude\.c:(\d+):.*(?:loop vectorized|vectorized loop)", report)
    vectorized_source = "\n".join(lines[int(number) - 1] for number in line_numbers)
    assert [name for name in LOOPS if f"loop_{name}(" not in vectorized_source] == ["erfinv_double"]


def test_header_block_is_one_function_that_calls_only_earlier_ones() -> None:
    defined_names = set(re.findall(r"\bod_(\w+)", DIALECT_DEFINITIONS))
    for block in f"{HOST_SOURCE}\n{PORTABLE_SOURCE}".strip().split("\n\n"):
        assert re.fullmatch(r"(//.*\n)*OD_INLINE .*\{\n(    .*\n)+\}", block), block
        name, *calls = re.findall(r"\bod_(\w+)", block)
        assert set(calls) <= defined_names, name
        defined_names.add(name)


def test_portable_header_uses_only_metal_features() -> None:
    code = re.sub(r"//.*", "", PORTABLE_SOURCE)
    assert PORTABLE_SOURCE.isascii()
    assert all(number[-1] in "fu" for number in re.findall(r"\b\d(?:e[-+]|[\w.])*", code))
    assert not re.search(r"\b(double|long|half|device|constant|thread|kernel)\b", code)
    available = re.findall(r"\bod_\w+", DIALECT_DEFINITIONS) + re.findall(
        r"OD_INLINE float (\w+)", code
    )
    assert set(re.findall(r"(\w+)\(", code)) <= {*available, "od_exp", "od_log"}


@pytest.mark.parametrize("name", ["erf", "erfinv"])
class TestNumpyFunctions:
    @pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 0.501), (np.float64, 10)])
    def test_accuracy(self, name: str, dtype: type, bound: float) -> None:
        x: Array = make_double_samples().astype(dtype)
        exact = UNARY[name][0](x.astype(float))
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            actual = getattr(special, name)(x)
        assert actual.dtype == dtype
        assert_within_ulp(actual, exact, bound)

    @pytest.mark.parametrize(
        "x", [0.25, 0, np.float32(0.75), np.array(0.5), np.empty((0, 3)), np.eye(2, 3).T / 2]
    )
    def test_inlined_source_behaves_as_ufunc(self, name: str, x: Any) -> None:
        namespace: dict[str, Any] = {"math": math, "np": np}
        exec(inspect.getsource(special.erf) + inspect.getsource(special.erfinv), namespace)
        actual, expected = namespace[name](x), getattr(scipy.special, name)(x)
        assert type(actual) is type(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)

"""According to the C compiler's report, every operation and storage type vectorizes."""

import functools
import re
import subprocess

import pytest

from optdsl.backends.native.toolchain import find_compiler, get_compiler_flags
from optdsl.diagnostics.errors import UnavailableError
from optdsl.frontend.semantic.builtins import ELEMENTWISE
from optdsl.ir.storage_format import INT4_SIGNED, INT8
from optdsl.ir.types import DType
from tests.support.programs import build_optimizer, emit_optimizer_source

CONTROL_SOURCE = """#include <math.h>
void floor_all(int n, float *restrict y, float *x) {
    for (int i = 0; i < n; i++) y[i] = floorf(x[i]);
}
"""
EXPRESSIONS = [
    *(
        f"{name}({', '.join(['grad', 'param', 'lr'][: len(signature.required)])})"
        for name, signature in ELEMENTWISE.items()
    ),
    "abs(grad)^param + lr^grad + grad^lr + grad^(1 / 3)",
    "grad % param",
    "clamp(grad, -lr, lr)",
    "lr if grad > param and not grad == 0 or param <= lr else param",
    "uniform() + normal()",
    "grad / norm(grad) + amax(grad) + amin(param)",
    "grad * sum(grad, axis = 0) * amax(grad, axis = 1)",
]


@functools.cache
def find_vectorized_lines(source):
    try:
        command = find_compiler()
    except UnavailableError as error:
        pytest.skip(str(error))
    is_clang = b"clang" in subprocess.check_output([*command, "--version"])
    command += [flag for flag in get_compiler_flags() if flag != "-w"]
    command += ["-Rpass=loop-vectorize" if is_clang else "-fopt-info-vec-optimized"]
    command += ["-S", "-o", "-", "-x", "c", "-"]
    report = subprocess.run(
        command, input=source, capture_output=True, text=True, check=False
    ).stderr
    return set(map(int, re.findall(r":(\d+):\d+:.*(?:loop vectorized|vectorized loop)", report)))


def find_scalar_loops(source):
    """Return the lane loops that the compiler does not report as vectorized."""
    if not find_vectorized_lines(CONTROL_SOURCE):
        pytest.skip("the compiler does not report vectorizing even a loop of floorf")
    vectorized_lines, unvectorized = find_vectorized_lines(source), []
    loops = list(re.finditer(r"(?ms)^( +)OD_INDEPENDENT$.*?^\1\}", source))
    assert loops
    for loop in loops:
        first_line = 1 + source.count("\n", 0, loop.start())
        if vectorized_lines.isdisjoint(range(first_line, first_line + loop[0].count("\n") + 1)):
            unvectorized.append(loop[0])
    return unvectorized


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_operation_vectorizes(expression):
    assert (
        find_scalar_loops(emit_optimizer_source(build_optimizer(f"param -= {expression}"), "c"))
        == []
    )


@pytest.mark.parametrize("dtype", [DType.BFLOAT16, DType.FLOAT16], ids=str)
@pytest.mark.parametrize("stochastic", [True, False])
@pytest.mark.parametrize("state_dtype", [DType.BFLOAT16, INT8, INT4_SIGNED], ids=str)
def test_storage_conversion_vectorizes(dtype, stochastic, state_dtype):
    optimizer = build_optimizer("state m = 0\nm = lerp(m, grad, lr)\nparam -= max(m, 0)")
    source = emit_optimizer_source(
        optimizer, "c", stochastic=stochastic, dtype=dtype, state_dtype=state_dtype
    )
    assert find_scalar_loops(source) == []


def test_injected_library_call_is_reported_as_scalar():
    source = emit_optimizer_source(build_optimizer("param -= tanh(grad)"), "c")
    assert len(find_scalar_loops(source.replace("= od_tanh(", "= lgammaf("))) == 1

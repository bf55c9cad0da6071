"""Checks, compiles and loads the source of a custom kernel."""

import ctypes
import functools
from pathlib import Path

from tests.emulator import cuda_compiler, lint, toolchain, translate, typecheck
from tests.emulator.errors import CompileError

_KERNEL_FLAGS = [
    "-std=gnu++14",
    "-O1",
    "-w",
    "-nostdinc",
    "-nostdlib",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-stack-protector",
    "-fwrapv",
    # Folding at compile time would keep the subnormals that the runtime flushes.
    "-frounding-math",
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero,return",
    "--param=tsan-instrument-func-entry-exit=0",
]


@functools.cache
def build_runtime() -> Path:
    """Build the library that schedules threads and checks their memory accesses."""
    text = "".join(f'#include "{name}.cpp"\n' for name in ("half", "memory", "scheduler"))
    # The fortified longjmp aborts on a switch between stacks.
    flags = ["-std=c++17", "-O2", "-fwrapv", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"]
    return toolchain.build_library(text, [*flags, "-Wl,--no-as-needed", "-lm", "-ldl"])


@functools.cache
def load_entry_point(source: str) -> ctypes.c_void_p:
    """Return the address of a function that runs one thread of the kernel."""
    flags = [*_KERNEL_FLAGS, *_select_contraction_flags(source), str(build_runtime())]
    # The checks read comments, which the translation strips, so the cache key has both texts.
    text = f"{translate.translate_for_execution(source)}// {source.encode().hex()}\n"
    check = cuda_compiler.check_source if translate.is_cuda(source) else _check_metal_source
    path = toolchain.build_library(text, flags, functools.partial(check, source))
    return ctypes.cast(ctypes.CDLL(str(path)).emulator_entry, ctypes.c_void_p)


def _check_metal_source(source: str) -> None:
    errors = list(lint.find_errors(source)) or list(typecheck.find_errors(source))
    lines = dict(enumerate(source.split("\n"), 1))
    if errors:
        raise CompileError(
            "\n".join(
                f"line {number}: {message}\n    {lines.get(number, '').strip()}"
                for number, message in errors
            )
        )


def _select_contraction_flags(source: str) -> list[str]:
    """Fuse multiply-adds, as Metal may, unless the kernel forbids it."""
    code = lint.strip_comments(source)
    if "#pragma METAL fp contract(off)" in code or translate.is_cuda(code):
        return ["-ffp-contract=off"]
    return ["-ffp-contract=fast", "-fexpensive-optimizations", *(["-mfma"] * has_x86_fma())]


@functools.cache
def has_x86_fma() -> bool:
    """Return whether the processor has x86's optional fused multiply-add instruction."""
    return "fma" in Path("/proc/cpuinfo").read_text().split()

"""Compiles C and C++ source into loaded libraries, which are kept in the user's cache."""

# Only compilation needs these. With a warm cache, importing them would take most of the time.
__lazy_modules__ = ["concurrent.futures", "subprocess", "tempfile"]

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from optdsl.backends.native import PRELUDE_DIRECTORY, macos
from optdsl.cache import find_artifact, get_cache_directory, store_artifact
from optdsl.diagnostics.errors import UnavailableError

# Without contraction, a vector loop and its scalar tail round identically, and as NumPy does. The
# two math flags disable only errno and traps, which keep `sqrt` and selects from vectorizing.
_FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-w"]
_LINK_FLAGS = ["-shared", "-fPIC", "-pthread", "-lm"]
_CPU_INFO = Path("/proc/cpuinfo")


def find_compiler() -> list[str]:
    """Return the C compiler's command: $CC, or else the first of cc, gcc and clang on PATH."""
    try:
        command = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise UnavailableError(f"CC is not a valid command: {error}") from error
    for name in command[:1] or ("cc", "gcc", "clang"):
        if (path := shutil.which(name)) and not macos.is_installer_stub(path):
            return [path, *command[1:]]
    reason = f"CC is `{command[0]}`, which was not found" if command else "no C compiler was found"
    raise UnavailableError(f"{reason}; install gcc or clang (on a Mac, `xcode-select --install`)")


def get_compiler_flags() -> list[str]:
    if platform.machine().lower() in ("x86_64", "amd64"):
        return [*_FLAGS, "-march=native", "-mprefer-vector-width=512"]
    # Apple's compiler already targets Apple silicon, and older versions reject `native`.
    return _FLAGS if sys.platform == "darwin" else [*_FLAGS, "-mcpu=native"]


@functools.cache
def _identify_processor() -> str:
    """Describe the target of `-march=native`, so that different machines can share a cache."""
    if sys.platform == "darwin":
        # macOS changes its hostname with the network.
        return f"{platform.machine()} {macos.read_sysctl('machdep.cpu.brand_string')!r}"
    with suppress(OSError):
        first_core = _CPU_INFO.read_bytes().partition(b"\n\n")[0]
        if fields := re.findall(rb"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", first_core):
            return str(fields)
    return f"{platform.machine()} {platform.node()}"


@functools.cache
def read_prelude(*names: str) -> str:
    """Concatenate files of the prelude, after a definition of Python's object header size."""
    sources = ((PRELUDE_DIRECTORY / name).read_text(encoding="ascii") for name in names)
    return "\n".join([f"#define OD_OBJECT_HEADER_SIZE {object.__basicsize__}", *sources])


def get_python_functions(*names: str) -> list[int]:
    """Return the addresses of functions of Python's C API."""
    return [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names]


def bind_with_gil(library: ctypes.CDLL, name: str, *argument_types: Any) -> Any:
    """Bind a C function that returns an integer. It holds the GIL, so it may call into Python."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *argument_types)((name, library))


def compile_libraries(sources: Sequence[str]) -> list[ctypes.CDLL]:
    """Return a library for each C source. Those that are not cached compile in parallel."""
    command = (*find_compiler(), *get_compiler_flags())
    cache_directory = get_cache_directory() / "native"
    uncached = [
        source
        for source in dict.fromkeys(sources)
        if not find_artifact("native", _get_cache_key(source, command))
    ]
    if len(uncached) > 1:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda source: _load_library(source, command, cache_directory), uncached))
    return [_load_library(source, command, cache_directory) for source in sources]


def compile_extension(source: str, include_directory: Path, dependency: Path) -> ctypes.CDLL:
    """Compile C++ that links to the shared library `dependency`, again whenever that changes."""
    flags = ("-x", "c++", "-std=c++20", "-O1", "-DNDEBUG", "-w", f"-I{include_directory}")
    command = (*find_compiler(), *flags)
    standard_library = "-lc++" if sys.platform == "darwin" else "-lstdc++"
    link_arguments = ("-x", "none", str(dependency), standard_library)
    status = dependency.stat()
    source += f"// {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"
    return _load_library(source, command, get_cache_directory() / "native", link_arguments)


def _get_cache_key(source: str, command: tuple[str, ...]) -> object:
    return source, command, Path(command[0]).stat().st_mtime_ns, _identify_processor()


@functools.cache
def _load_library(
    source: str,
    command: tuple[str, ...],
    cache_directory: Path,
    link_arguments: tuple[str, ...] = (),
) -> ctypes.CDLL:
    """`cache_directory` is only part of the memoization key."""
    key = _get_cache_key(source, command)
    with suppress(OSError):
        if path := find_artifact("native", key):
            return ctypes.CDLL(str(path))
    try:
        with tempfile.TemporaryDirectory(prefix="optdsl-") as build_directory:
            path = _run_compiler(source, command, link_arguments, Path(build_directory))
            with suppress(OSError):
                return ctypes.CDLL(str(store_artifact("native", key, path.read_bytes(), ".so")))
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"a kernel could not be built: {error}") from error


def _run_compiler(
    source: str, command: tuple[str, ...], link_arguments: tuple[str, ...], directory: Path
) -> Path:
    source_path, library_path = directory / "kernel.c", directory / "kernel.so"
    source_path.write_text(source, encoding="ascii")
    result = subprocess.run(
        [*command, str(source_path), "-o", str(library_path), *link_arguments, *_LINK_FLAGS],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        stderr = result.stderr.strip()[-2000:]
        raise UnavailableError(f"`{command[0]}` failed with status {result.returncode}: {stderr}")
    return library_path

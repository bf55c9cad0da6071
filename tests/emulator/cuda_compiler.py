"""Compiles CUDA source with NVRTC, which needs no GPU."""

import ctypes
import functools
from importlib.metadata import files

import mlx.core as mx

from optdsl.backends.gpu import nvrtc
from optdsl.diagnostics.errors import UnavailableError
from tests.emulator.errors import CompileError

# The machine code is discarded, and these halve the compile time. test_nvrtc.py omits them.
_OPTIONS = (*nvrtc._OPTIONS, "--gpu-architecture=sm_90", "--minimal", "--Ofast-compile=max")


@functools.cache
def preload_nvrtc() -> None:
    """Load the library of the `nvidia-cuda-nvrtc` package, unless MLX has loaded one."""
    if not mx.cuda.is_available():
        libraries = [file for file in files("nvidia-cuda-nvrtc") if ".so." in file.name]
        for library in sorted(libraries, key=lambda file: "builtins" not in file.name):
            ctypes.CDLL(str(library.locate()))


def check_source(source: str) -> None:
    """Raise `CompileError` unless NVRTC compiles `source` for an H100."""
    preload_nvrtc()
    try:
        nvrtc._compile_source(source, _OPTIONS)
    except UnavailableError as error:
        raise CompileError(str(error)) from None

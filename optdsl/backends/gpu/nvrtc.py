"""Compiles CUDA source with the NVRTC library that MLX's or PyTorch's CUDA build has loaded.

`mx.fast.cuda_kernel` takes no compiler options and has no disk cache, so it is not used.
"""

import ctypes
import functools
import os
from contextlib import suppress

from optdsl.cache import find_artifact, store_artifact
from optdsl.diagnostics.errors import UnavailableError

_LIBRARY_NAMES = ("libnvrtc.so.13", "libnvrtc.so.12")
# Without fused multiply-adds, a kernel rounds as the other backends do.
_OPTIONS = ("--fmad=false", "--std=c++17")


@functools.cache
def load_nvrtc() -> ctypes.CDLL:
    for name in _LIBRARY_NAMES:
        with suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    raise UnavailableError(f"the process has loaded neither of {' and '.join(_LIBRARY_NAMES)}")


def get_nvrtc_version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    load_nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def build_cubin(source: str, architecture: str) -> bytes:
    """Return machine code for an `architecture` such as sm_90, using the disk cache."""
    options = (*_OPTIONS, f"--gpu-architecture={architecture}")
    cache_key = (source, options, get_nvrtc_version())
    with suppress(OSError):
        if path := find_artifact("cuda", cache_key):
            return path.read_bytes()
    cubin = _compile_source(source, options)
    with suppress(OSError):
        store_artifact("cuda", cache_key, cubin, ".cubin")
    return cubin


def _compile_source(source: str, options: tuple[str, ...]) -> bytes:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()
    if status := nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode("ascii"), b"optdsl.cu", 0, None, None
    ):
        raise UnavailableError(f"nvrtcCreateProgram failed with status {status}")
    try:
        arguments = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if status := nvrtc.nvrtcCompileProgram(program, len(options), arguments):
            log = _read_output(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            raise UnavailableError(f"NVRTC failed with status {status}: {log[:2000]}")
        return _read_output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _read_output(program: ctypes.c_void_p, output_name: str) -> bytes:
    nvrtc, size = load_nvrtc(), ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{output_name}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{output_name}")(program, output)
    return output.raw

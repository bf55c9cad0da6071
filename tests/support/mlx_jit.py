"""Speeds up the kernels that `mx.compile` builds on the CPU, of which the tests need hundreds.

MLX runs g++ on each one, and parsing its header takes four fifths of that time. g++ looks for a
precompiled header beside the source file, and ignores one that does not match its options.
"""

import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx

from optdsl.cache import write_atomically

_HEADER = "mlx/backend/cpu/compiled_preamble.h"
# These are the options and the source directory of MLX's `JitCompiler`.
_COMMAND = ("g++", "-std=c++17", "-O3", "-Wall", "-fPIC")


def precompile_mlx_header():
    include_directory = Path(mx.__file__).with_name("include")
    path = Path(tempfile.gettempdir(), "mlx", mx.__version__, "cpu", f"{_HEADER}.gch")
    if path.exists() or mx.default_device() != mx.cpu:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        arguments = (f"-I{include_directory}", "-xc++-header", include_directory / _HEADER)
        subprocess.run(
            [*_COMMAND, *arguments, "-o", temporary_path], check=True, capture_output=True
        )

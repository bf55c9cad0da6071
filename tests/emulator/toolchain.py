"""Compiles C++ source to shared libraries, with a cache that concurrent test runs can share."""

import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import mlx.core as mx

from tests.emulator.errors import CompileError

NATIVE_DIRECTORY = Path(__file__).parent / "native"
_CACHE_DIRECTORY = Path(
    os.environ.get("OPTDSL_EMULATOR_CACHE", Path(__file__).parents[2] / ".emulator_cache")
)
_CHECKER_FILES = ["cuda_compiler.py", "lint.py", "preamble.py", "translate.py", "typecheck.py"]


def build_library(text: str, flags: Sequence[str], check: Callable[[], None] | None = None) -> Path:
    """Compile `text`. Only source that passes `check` is cached, so a hit skips the check."""
    key = hashlib.sha256(repr((_compute_fingerprint(), text, flags)).encode()).hexdigest()
    path = _CACHE_DIRECTORY / f"{key[:32]}.so"
    if path.exists():
        return path
    if check:
        check()
    _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_CACHE_DIRECTORY) as build_directory:
        built_path = Path(build_directory) / path.name
        command = [
            "g++",
            "-shared",
            "-fPIC",
            "-pipe",
            f"-I{NATIVE_DIRECTORY}",
            "-o",
            str(built_path),
        ]
        command += ["-x", "c++", "-", "-x", "none", *flags]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        if result.returncode:
            raise CompileError(result.stderr)
        # A link is atomic and, unlike a rename, never replaces a library that is already loaded.
        try:
            path.hardlink_to(built_path)
        except FileExistsError:
            return path
    return path


@functools.cache
def _compute_fingerprint() -> str:
    files = sorted(NATIVE_DIRECTORY.iterdir()) + [
        NATIVE_DIRECTORY.parent / name for name in _CHECKER_FILES
    ]
    compiler = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    parts = [compiler, mx.__version__.encode(), *(file.read_bytes() for file in files)]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()

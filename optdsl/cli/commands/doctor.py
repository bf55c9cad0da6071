"""`optdsl doctor`."""

import platform
import shlex
import tempfile
from collections.abc import Callable
from importlib.metadata import version

import typer
from rich.text import Text

from optdsl.arrays.lookup import LIBRARY_NAMES, load_adapter
from optdsl.arrays.protocol import ArrayLibrary
from optdsl.backends.native.thread_pool import get_thread_count
from optdsl.backends.native.toolchain import find_compiler
from optdsl.backends.registry import BACKENDS
from optdsl.cache import get_cache_directory
from optdsl.cli import output
from optdsl.diagnostics.errors import Error, UnavailableError
from optdsl.experiments.backend_check import (
    BACKEND_CHECKS,
    REFERENCE_BACKEND,
    find_backend_failures,
)

_DEVICE_NAMES = {"cpu": "the CPU", "metal": "an Apple GPU", "cuda": "an NVIDIA GPU"}


def run_doctor() -> None:
    """Check each backend on this machine against the NumPy reference."""
    output.print_columns(
        [
            ("optdsl", version("optdsl")),
            ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
            ("NumPy", version("numpy")),
            ("MLX", _get_value_or_error(_describe_mlx)),
            ("C compiler", _get_value_or_error(lambda: shlex.join(find_compiler()))),
            ("MLX primitive", _get_value_or_error(_describe_primitive)),
            ("threads", _get_value_or_error(lambda: str(get_thread_count()))),
            ("cache", _describe_cache()),
        ]
    )
    output.print_line("\nChecking ", ", ".join(check.topic for check in BACKEND_CHECKS), ":\n")
    rows, has_mismatch = [], False
    for name, backend in BACKENDS.items():
        for array_library in backend.array_libraries:
            status, is_mismatch = _check_backend(name, array_library)
            rows.append((f"{name} ({LIBRARY_NAMES[array_library]} arrays)", status))
            has_mismatch |= is_mismatch
    output.print_columns(rows)
    raise typer.Exit(int(has_mismatch))


def _check_backend(backend: str, array_library: ArrayLibrary) -> tuple[Text, bool]:
    """Return the status to print, and whether a check failed."""
    try:
        failures = find_backend_failures(backend, array_library)
    except UnavailableError as error:
        return _format_status("unavailable", "yellow", str(error)), False
    if failures:
        return _format_status("MISMATCH", "red", "; ".join(failures)), True
    if backend == REFERENCE_BACKEND:
        return _format_status("ok", "green", "the reference"), False
    return _format_status("ok", "green", f"all {len(BACKEND_CHECKS)} checks agree"), False


def _format_status(label: str, color: str, detail: str) -> Text:
    return Text.assemble((label, f"bold {color}"), f": {output.escape_control_characters(detail)}")


def _get_value_or_error(get_value: Callable[[], str]) -> str:
    try:
        return get_value()
    except Error as error:
        return str(error)


def _describe_mlx() -> str:
    adapter = load_adapter("mlx")
    return f"{adapter.module.__version__} on {_DEVICE_NAMES[adapter.get_device()]}"


def _describe_primitive() -> str:
    # If MLX is missing, raise `Error` before the import raises `ImportError`.
    load_adapter("mlx")
    from optdsl.backends.native.primitive import load_primitive

    try:
        load_primitive()
    except UnavailableError as error:
        return f"no: on the CPU, MLX arrays use the slower `mlx` backend, because {error}"
    return "yes: `native` kernels run inside MLX's graph"


def _describe_cache() -> str:
    directory = get_cache_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return f"{directory} cannot be written, so every run recompiles; set OPTDSL_CACHE_DIR"
    return str(directory)

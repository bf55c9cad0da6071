"""Describes the hardware and the package versions that timings depend on."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from optdsl.arrays.lookup import load_adapter
from optdsl.backends.native.thread_pool import get_thread_count
from optdsl.diagnostics.errors import Error


def _read_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor()


def _read_versions() -> dict[str, str]:
    """Read package metadata, so that no baseline is imported."""
    versions = {"python": platform.python_version()}
    for package in ("optdsl", "numpy", "mlx", "torch", "jax", "optax"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def collect_machine_info() -> dict[str, Any]:
    """The `machine` object of `optdsl bench --json` and of the results files."""
    mlx_device = gpu_name = None
    with suppress(Error):
        adapter = load_adapter("mlx")
        mlx_device = "cpu" if adapter.get_device() == "cpu" else "gpu"
        if mlx_device == "gpu":
            gpu_name = adapter.module.device_info()["device_name"]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _read_processor_name(),
        "threads": get_thread_count(),
        "mlx_device": mlx_device,
        "gpu": gpu_name,
        "versions": _read_versions(),
    }

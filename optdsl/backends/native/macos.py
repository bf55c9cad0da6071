"""Queries macOS for its processor and its developer tools."""

__lazy_modules__ = ["subprocess"]

import ctypes
import functools
import subprocess
import sys
from pathlib import Path

_SYSCTL_BUFFER_BYTES = 256


def read_sysctl(name: str) -> bytes:
    """Return the raw value of the kernel variable `name`, or no bytes if it does not exist."""
    buffer = ctypes.create_string_buffer(_SYSCTL_BUFFER_BYTES)
    size = ctypes.c_size_t(_SYSCTL_BUFFER_BYTES)
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    status = sysctlbyname(name.encode(), buffer, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if status else buffer.raw[: size.value]


@functools.cache
def count_performance_cores() -> int:
    """Count the logical cores other than efficiency cores, or return 0 if macOS has no levels."""
    level_count = int.from_bytes(read_sysctl("hw.nperflevels"), sys.byteorder)
    return sum(
        int.from_bytes(read_sysctl(f"hw.perflevel{level}.logicalcpu"), sys.byteorder)
        for level in range(level_count)
        if not read_sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency")
    )


def is_installer_stub(compiler_path: str) -> bool:
    """Without developer tools, a compiler in /usr/bin only opens an installation dialog."""
    is_shim = sys.platform == "darwin" and Path(compiler_path).parent == Path("/usr/bin")
    return is_shim and not _has_developer_tools()


@functools.cache
def _has_developer_tools() -> bool:
    try:
        result = subprocess.run(["xcode-select", "-p"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    # The selected directory remains set after Xcode is deleted.
    return Path(result.stdout.strip()).is_dir()

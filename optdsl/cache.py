"""The cache directory for parser tables and compiled kernels, and atomic file writes."""

# Only checkpoints are synchronized to disk.
__lazy_modules__ = ["fcntl"]

import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return the user's cache directory, which may not exist yet or be writable.

    Its files are unpickled and executed, so it is never a directory that other users share.
    """
    return Path(os.environ.get("OPTDSL_CACHE_DIR") or platformdirs.user_cache_dir("optdsl"))


def create_cache_directory(directory: Path) -> None:
    """Create `directory` inside the cache, private to the user. Raises `OSError`."""
    for path in (get_cache_directory(), directory):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def write_atomically(path: Path, *, sync: bool = False, keep_mode: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` unless the block raises.

    Other processes see either the old file or the complete new one. With `sync`, that also holds
    after a power failure. With `keep_mode`, the file gets the permissions that `open` would give or
    keep, even if the block creates a private file. Raises `OSError`.
    """
    temporary_path, mode = path.with_name(f".{os.urandom(8).hex()}.tmp"), None
    try:
        if keep_mode:
            temporary_path.touch(exist_ok=False)
            mode = stat.S_IMODE((path if path.exists() else temporary_path).stat().st_mode)
        yield temporary_path
        if sync:
            _sync_to_disk(temporary_path)
        if mode is not None:
            temporary_path.chmod(mode)
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    if sync:
        # Makes the rename durable, on the file systems that can synchronize a directory.
        with suppress(OSError):
            _sync_to_disk(path.parent)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS, fsync leaves the data in the drive's cache. Some file systems, such as SMB,
        # reject F_FULLFSYNC.
        if hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def find_artifact(kind: str, identity: object) -> Path | None:
    """Return the file that `store_artifact` wrote for an `identity` with the same `repr`.

    A file is named by its digest and verified, because loading damaged code can kill the process.
    """
    with suppress(OSError):
        for path in _get_artifact_directory(kind, identity).glob("[!.]*"):
            if _compute_digest(path.read_bytes()) == path.stem:
                return path
    return None


def store_artifact(kind: str, identity: object, content: bytes, suffix: str) -> Path:
    """Cache compiled code. `identity` is all that it depends on. Raises `OSError`."""
    directory = _get_artifact_directory(kind, identity)
    create_cache_directory(directory)
    path = directory / f"{_compute_digest(content)}{suffix}"
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    return path


def _get_artifact_directory(kind: str, identity: object) -> Path:
    return get_cache_directory() / kind / _compute_digest(repr(identity).encode())


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]

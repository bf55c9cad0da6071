"""Finds and reads rule files."""

from collections.abc import Iterator
from pathlib import Path

from optdsl.diagnostics.errors import Error
from optdsl.frontend.syntax.source_files import UnreadableFileError, get_file_id, read_source_bytes

RULE_SUFFIX = ".opt"
_DEPENDENCY_DIRECTORIES = ("node_modules", "site-packages")


def find_rule_files(root: Path) -> Iterator[Path]:
    """Search `root` recursively, except hidden files, installed packages and linked directories."""
    for directory, subdirectories, names in root.walk():
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and name not in _DEPENDENCY_DIRECTORIES
        )
        for name in sorted(names):
            if name.endswith(RULE_SUFFIX) and not name.startswith("."):
                yield directory / name


def read_rule_file(path: Path) -> bytes:
    """Raises `Error` unless `path` is a readable regular file."""
    try:
        get_file_id(path)
        return read_source_bytes(path)
    except UnreadableFileError as error:
        raise Error(f"cannot read `{path}`: {error}") from None

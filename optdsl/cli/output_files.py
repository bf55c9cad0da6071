"""Validate output paths before a command starts its work, and write the files afterwards."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from optdsl.cache import write_atomically
from optdsl.diagnostics.errors import Error

IMAGE_SUFFIXES = (".png", ".svg")
ANIMATION_SUFFIX = ".gif"


def check_plot_path(path: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> None:
    if path.suffix.lower() not in suffixes:
        expected = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise Error(f"cannot plot to `{path}`: the file name must end in {expected}")
    check_output_path(path)


def get_image_format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def check_output_path(path: Path, input_paths: Iterable[Path] = ()) -> None:
    """Raise `Error` if `path` is an input or not writable. No file is left behind or modified."""
    with _translate_write_errors(path):
        if not path.exists():
            target = Path(os.path.realpath(path))
            target.touch(exist_ok=False)
            target.unlink()
        elif any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
            raise Error(f"`{path}` is an input of this command; choose another file")
        elif path.is_dir() or not os.access(path, os.W_OK):
            code = errno.EISDIR if path.is_dir() else errno.EACCES
            raise OSError(code, os.strerror(code))


def write_file(path: Path, content: bytes) -> None:
    with _translate_write_errors(path):
        path.write_bytes(content)


def replace_file(path: Path, content: bytes) -> None:
    """Replace a writable file, or a symbolic link's target, atomically and with its permissions."""
    check_output_path(path)
    with (
        _translate_write_errors(path),
        write_atomically(path.resolve(), sync=True, keep_mode=True) as temporary_path,
    ):
        temporary_path.write_bytes(content)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write `{path}`: {str(error.strerror).lower()}") from None

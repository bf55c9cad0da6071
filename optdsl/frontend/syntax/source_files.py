"""Reads and decodes rule files."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Source, Span
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector

type FileId = tuple[int, int]


class UnreadableFileError(Exception):
    """A file cannot be read. The message is only the reason; the caller adds the context."""


def get_file_id(path: Path) -> FileId:
    """Return the device and inode, which identify a file across links and letter case."""
    with _translate_read_errors():
        status = path.stat()
    # Opening a FIFO or reading a device can block indefinitely.
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableFileError(
            "it is a directory" if path.is_dir() else "it is not a regular file"
        )
    return status.st_dev, status.st_ino


def read_source_bytes(path: Path) -> bytes:
    """Read a regular file, up to one byte more than `limits.MAX_SOURCE_BYTES`."""
    with _translate_read_errors(), path.open("rb") as file:
        return file.read(limits.MAX_SOURCE_BYTES + 1)


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreadableFileError((error.strerror or str(error)).lower()) from None
    except ValueError:
        raise UnreadableFileError("it is not a valid path") from None


def decode_source(name: str, content: bytes, collector: DiagnosticCollector) -> Source | None:
    try:
        return make_source(name, content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        start = len(make_source(name, error.object[: error.start].decode()).text)
        span = Span(make_source(name, error.object.decode(errors="replace")), start, start + 1)
        collector.add_error(Code.NOT_UTF8, "this file is not UTF-8 text", span, "save it as UTF-8")
        return None


def make_source(name: str, text: str) -> Source:
    """Create a `Source` with the byte-order mark removed and line endings normalized."""
    return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))

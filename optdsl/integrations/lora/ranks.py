"""Communication between the ranks of a run. Only rank 0 reads and writes the adapter directory."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from optdsl.diagnostics.errors import Error
from optdsl.integrations.lora.upstream import mx

_CHUNK_BYTES = 1 << 26


def is_main_rank() -> bool:
    return bool(mx.distributed.init().rank() == 0)


def get_rank_count() -> int:
    return int(mx.distributed.init().size())


def sum_over_ranks(values: Sequence[float], dtype: Any = mx.float32) -> list[Any]:
    return list(mx.distributed.all_sum(mx.array(values, dtype), stream=mx.cpu).tolist())


def is_true_on_any_rank(condition: bool) -> bool:
    return bool(sum_over_ranks([float(condition)])[0])


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """Wait for all ranks at the end of the block, and raise on all if any has raised."""
    try:
        yield
    except (Error, OSError):
        is_true_on_any_rank(True)
        raise
    if is_true_on_any_rank(False):
        raise Error("another rank has failed; see its error message")


@contextmanager
def broadcast_file(path: Path) -> Iterator[Path]:
    """Yield `path` on rank 0, and a temporary copy of rank 0's file on the other ranks."""
    if get_rank_count() == 1:
        yield path
        return
    is_source = is_main_rank()
    with path.open("rb") if is_source else tempfile.NamedTemporaryFile() as file:
        (size,) = sum_over_ranks([path.stat().st_size if is_source else 0], mx.int64)
        for offset in range(0, size, _CHUNK_BYTES):
            chunk = np.zeros(min(_CHUNK_BYTES, size - offset), np.uint8)
            if is_source:
                chunk = np.frombuffer(file.read(chunk.size), np.uint8)
            received = np.asarray(mx.distributed.all_sum(mx.array(chunk), stream=mx.cpu))
            if not is_source:
                file.write(received.data)
        file.flush()
        yield Path(file.name)

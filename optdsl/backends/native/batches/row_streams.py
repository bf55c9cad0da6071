"""Finds how to run a plan on a tall matrix without any temporary of its size.

Such a temporary is recomputed for a few rows at a time, wherever a stage consumes it. That works if
it is the result of one kernel, multiplied on its short side by any number of small matrices.
"""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace

from optdsl.ir.ops import PRODUCT_OPS, Op
from optdsl.ir.plan import (
    Buffer,
    ExternCall,
    Kernel,
    Plan,
    get_read_buffers,
    get_written_buffers,
)
from optdsl.ir.types import resolve_shape

# Recomputation costs time, which only a large saving of memory justifies.
MIN_ELEMENTS = 1 << 22
# Multiplying the small factors with each other must cost much less than applying one of them.
_MIN_ASPECT_RATIO = 8


@dataclass(frozen=True)
class RowStream:
    """The matrix that `source` stores, times each of `factors`, and then possibly transposed."""

    source: Kernel
    factors: tuple[tuple[Buffer, bool], ...] = ()
    """Each small matrix, and whether it is transposed."""
    is_transposed: bool = False

    def list_dependencies(self) -> list[Buffer]:
        return [*get_read_buffers(self.source), *(buffer for buffer, _ in self.factors)]


class _NotStreamableError(Exception):
    pass


def find_row_streams(plan: Plan, shape: tuple[int, ...]) -> Mapping[Buffer, RowStream]:
    """Return the temporaries to stream for a parameter of `shape`: all its large ones, or none."""
    if len(shape) != 2 or math.prod(shape) < MIN_ELEMENTS:
        return {}
    if shape[0] < _MIN_ASPECT_RATIO * shape[1]:
        return {}
    streams: dict[Buffer, RowStream] = {}
    stale_streams: set[RowStream] = set()
    base_keys: dict[str, str] = {}
    """For the key of each view, that of the buffer which holds its elements."""
    try:
        for stage in plan.stages:
            inputs = [streams[buffer] for buffer in get_read_buffers(stage) if buffer in streams]
            written_keys = {b.key for b in get_written_buffers(stage) if not b.is_temporary}
            # A stage may overwrite the rows that a source has just loaded, but no view of them.
            if any(
                stream in stale_streams or base_keys.get(buffer.key) in written_keys
                for stream in inputs
                for buffer in stream.list_dependencies()
            ):
                return {}
            if isinstance(stage, Kernel):
                streams.update(_stream_kernel(stage, inputs, shape))
            elif isinstance(stage, ExternCall) and inputs:
                streams.update(_stream_extern_call(stage, streams, shape))
            if isinstance(stage, ExternCall) and stage.is_view:
                key = stage.loads[stage.node.operands[0]].key
                base_keys[stage.results[stage.node].key] = base_keys.get(key, key)
            stale_streams.update(_find_overwritten_streams(streams, written_keys, base_keys))
    except _NotStreamableError:
        return {}
    return streams


def _stream_kernel(
    kernel: Kernel, inputs: list[RowStream], shape: tuple[int, ...]
) -> Iterator[tuple[Buffer, RowStream]]:
    kernel_shape = resolve_shape(kernel.shape, shape)
    is_large = math.prod(kernel_shape) >= math.prod(shape)
    temporaries = [store.buffer for store in kernel.stores if store.buffer.is_temporary]
    if not inputs and not (temporaries and is_large):
        return
    is_source = len(kernel.roots) == len(temporaries) == 1 and not inputs
    is_sink = not temporaries and not any(stream.is_transposed for stream in inputs)
    if kernel_shape != shape or not (is_source or is_sink):
        raise _NotStreamableError
    if is_source:
        yield temporaries[0], RowStream(kernel)


def _stream_extern_call(
    call: ExternCall, streams: Mapping[Buffer, RowStream], shape: tuple[int, ...]
) -> Iterator[tuple[Buffer, RowStream]]:
    operands = [call.loads[operand] for operand in call.node.operands]
    result = call.results[call.node]
    if call.node.op is Op.TRANSPOSE:
        operand = streams[operands[0]]
        yield result, replace(operand, is_transposed=not operand.is_transposed)
        return
    if call.node.op not in PRODUCT_OPS:
        raise _NotStreamableError
    left, right = map(streams.get, operands)
    if left and right and left.is_transposed and not right.is_transposed:
        return  # The sum over the rows is small.
    stream, factor = left or right, operands[bool(left)]
    is_small = factor not in streams and resolve_shape(factor.shape, shape) == (shape[1],) * 2
    if not stream or not is_small or not factor.is_temporary:
        raise _NotStreamableError
    yield result, replace(stream, factors=(*stream.factors, (factor, stream.is_transposed)))


def _find_overwritten_streams(
    streams: Mapping[Buffer, RowStream], written_keys: Set[str], base_keys: Mapping[str, str]
) -> Iterator[RowStream]:
    """Yield the streams that cannot be recomputed, because they read a leaf in `written_keys`."""
    for stream in streams.values() if written_keys else ():
        keys = (base_keys.get(buffer.key, buffer.key) for buffer in stream.list_dependencies())
        if not written_keys.isdisjoint(keys):
            yield stream

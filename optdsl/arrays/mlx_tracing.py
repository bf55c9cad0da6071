"""Identifies the MLX transformation that is tracing the caller.

Fused kernels have no derivative and no `vmap` rule, so they may only enter a plain `mx.compile`.
MLX does not export its trace stack, and the placeholders of `mx.compile` and `mx.vmap` look alike.
But a transformation calls its function synchronously, so MLX's return addresses on the C stack
identify it. They are compared with those of reference calls; anything else counts as a
transformation, for which the `mlx` backend is always correct.
"""

import ctypes
import functools
import io
from collections.abc import Callable

import mlx.core as mx

from optdsl.arrays.protocol import TraceKind

type Frames = tuple[int, ...]
"""Return addresses inside MLX, innermost first."""

_MAX_FRAME_COUNT = 4096
_LIBC = ctypes.PyDLL(None)


def get_trace_kind() -> TraceKind:
    frames = _list_mlx_frames()
    compile_frames, inlined_frames, export_frames = _record_reference_frames()
    if compile_frames == inlined_frames:
        # Compilation is currently disabled, so the references are incomplete.
        _record_reference_frames.cache_clear()
    # A compiled function that is given traced arrays just calls its Python function.
    while inlined_frames and frames[: len(inlined_frames)] == inlined_frames:
        frames = frames[len(inlined_frames) :]
    if compile_frames and frames[: len(compile_frames)] == compile_frames:
        return TraceKind.SHAPELESS if _is_shapeless() else TraceKind.COMPILE
    if export_frames and frames[: len(export_frames)] == export_frames and not _is_shapeless():
        return TraceKind.EXPORT
    return TraceKind.TRANSFORM


def is_outside_transformations() -> bool:
    """Unlike `may_be_tracing`, this is exact, also while compilation is disabled."""
    # A stack trace without MLX's frames proves nothing unless that of an export has some.
    return not _list_mlx_frames() and bool(_record_reference_frames()[2])


def _is_shapeless() -> bool:
    """In a shapeless trace, MLX keeps a reduction over an axis of length 1 in the graph."""
    graph = io.StringIO()
    mx.export_to_dot(graph, mx.sum(mx.array([0.0]), keepdims=True))
    return "Sum" in graph.getvalue()


def _list_mlx_frames() -> Frames:
    addresses = (ctypes.c_void_p * _MAX_FRAME_COUNT)()
    frame_count = _LIBC.backtrace(addresses, _MAX_FRAME_COUNT)
    return tuple(address for address in addresses[:frame_count] if address and _is_in_mlx(address))


@functools.cache
def _is_in_mlx(address: int) -> bool:
    # `Dl_info` is four pointers, of which the first is the path of the shared object.
    info = (ctypes.c_char_p * 4)()
    _LIBC.dladdr(ctypes.c_void_p(address), info)
    return (info[0] or b"").rpartition(b"/")[2].startswith(b"libmlx.")


@functools.cache
def _record_reference_frames() -> tuple[Frames, Frames, Frames]:
    """Return the frames of a compile trace, of an inlined compiled call and of an export to a
    callback. An export to a file is not recognized, so it gets portable operations."""
    stacks: list[Frames] = []

    def record_stack(x: mx.array) -> mx.array:
        stacks.append(_list_mlx_frames())
        return x

    def record_added_frames(call: Callable[[], object]) -> Frames:
        outer_count = len(_list_mlx_frames())
        call()
        return stacks[-1][: len(stacks[-1]) - outer_count]

    def call_inlined(x: mx.array) -> mx.array:
        references.append(record_added_frames(lambda: mx.compile(record_stack)(x)))
        return x

    scalar = mx.array(0.0)
    references = [record_added_frames(lambda: mx.compile(record_stack)(scalar))]
    mx.compile(call_inlined)(scalar)
    export_frames = record_added_frames(
        lambda: mx.export_function(lambda _: None, record_stack, scalar)
    )
    return references[0], references[1], export_frames

"""Resolves an index or a slice to a window on one axis, and reads or writes that window."""

from collections.abc import Sequence
from dataclasses import dataclass

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.extents import resolve_extent
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.model_wide.global_states import find_shared_call_condition
from optdsl.frontend.lowering.values import (
    FatalLoweringError,
    LoweringError,
    SingleIndex,
    SliceIndex,
    Value,
)
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import ONE, Extent, Shape, Type
from optdsl.ir.updates import CHECKED_INDEX


@dataclass(frozen=True)
class Window:
    """`extent` positions on `axis`: those in `indices`, or else every `stride`-th from `start`."""

    axis: int
    extent: Extent
    start: int = 0
    stride: int = 1
    indices: Node | None = None
    """A tensor whose other axes have length 1, or the lengths of the indexed tensor."""


def replace_extent(shape: Shape, axis: int, extent: Extent) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def read_window(graph: GraphBuilder, tensor: Node, window: Window, span: Span) -> Node:
    shape = replace_extent(tensor.shape, window.axis, window.extent)
    op = Op.TAKE if window.indices else Op.SLICE
    return _add_window_node(graph, op, (tensor,), shape, window, span)


def write_window(graph: GraphBuilder, tensor: Node, window: Window, part: Node, span: Span) -> Node:
    op = Op.PUT if window.indices else Op.UPDATE_SLICE
    return _add_window_node(graph, op, (tensor, part), tensor.shape, window, span)


def _add_window_node(
    graph: GraphBuilder,
    op: Op,
    operands: tuple[Node, ...],
    shape: Shape,
    window: Window,
    span: Span,
) -> Node:
    node = Node(
        op,
        (*operands, window.indices) if window.indices else operands,
        Type(shape),
        label=CHECKED_INDEX if window.indices else "",
        axis=window.axis,
        start=window.start,
        stride=window.stride,
        span=span,
    )
    return graph.add_node(node)


def list_scalar_conditions(
    context: LoweringContext, operands: Sequence[Node], span: Span
) -> list[Node]:
    """Return the scalar run-time conditions around an operation on `operands`, innermost first."""
    context.add_cost(span, len(context.path_conditions) // 16)
    nodes = [condition.node for condition in context.path_conditions]
    if call_condition := find_shared_call_condition(context, operands, span):
        nodes[: context.frame.condition_depth] = [call_condition]
    return [node for node in reversed(nodes) if not node.is_tensor]


def resolve_runtime_indices(
    context: LoweringContext, tensor: Node, axis: int, indices: Node, span: Span
) -> Window:
    """Return the window at `indices`, a scalar or a tensor that is aligned with `tensor`."""
    graph = context.graph
    check_index_limit(graph, tensor.shape[axis], span)
    for condition in list_scalar_conditions(context, [tensor, indices], span):
        # An index in a branch that is not taken must not fail the step.
        indices = graph.add_select(condition, indices, graph.add_constant(0), span)
    if not indices.is_tensor:
        indices = graph.broadcast_node(indices, (ONE,) * len(tensor.shape), span)
    return Window(axis, indices.shape[axis], indices=indices)


def check_index_limit(graph: GraphBuilder, extent: Extent, span: Span) -> None:
    """Raise unless every index of an axis of this extent is exact in float32."""
    if graph.compare_lengths(Op.GREATER, extent, Extent(limits.MAX_INDEXED_LENGTH)):
        message = (
            f"run-time indices need an axis of length at most {limits.MAX_INDEXED_LENGTH:,},"
            f" not {graph.compute_length(extent):,}"
        )
        raise LoweringError(Code.LIMIT, message, span)


def resolve_index(
    context: LoweringContext, tensor: Node, axis: int, index: SingleIndex
) -> Window | None:
    """Return None if the index selects the whole axis, which then has length 1."""
    graph, extent, span = context.graph, tensor.shape[axis], index.span
    node = graph.convert_to_real(index.value, span)
    if node.shape:
        actual = graph.format_shape(node.shape)
        message = f"an index must be a scalar, but this has shape {actual}"
        fix = "`take(x, indices, axis)` reads at a tensor of indices; `x if mask else 0` masks"
        raise LoweringError(Code.WRONG_KIND, message, span, fix)
    if node.binding_time > BindingTime.ATTRIBUTE:
        scalar = graph.add_node(Node(Op.SUM, (node,), span=span)) if node.is_tensor else node
        return resolve_runtime_indices(context, tensor, axis, scalar, span)
    position = graph.require_static_integer(node, "an index", span)
    if _is_shorter(graph, extent, max(position + 1, -position)):
        length = graph.compute_length(extent)
        message = f"index {position:g} is out of range for axis {axis}, which has length {length}"
        raise LoweringError(Code.OUT_OF_RANGE, message, span)
    start = position if position >= 0 else position + get_static_length(graph, extent)
    return None if extent == ONE else Window(axis, ONE, start)


def resolve_slice(
    graph: GraphBuilder, tensor: Node, axis: int, bounds: SliceIndex
) -> Window | None:
    """Return None if the slice is the whole axis. As in NumPy, bounds are clipped to the axis."""
    extent, span = tensor.shape[axis], bounds.span
    start, stride = (_resolve_bound(graph, x, span) for x in (bounds.start, bounds.step))
    if stride == 0:
        raise LoweringError(Code.BAD_COUNT, "the step of a slice must not be 0", span)
    if not start and stride in (None, 1):
        if bounds.stop is None:
            return None
        # The lengths of a prefix stay symbolic, so that one program serves many sizes.
        if _is_positive_integer(graph, graph.convert_to_real(bounds.stop, span)):
            stop_extent = resolve_extent(graph, bounds.stop, "a bound of a slice", span)
            is_part = graph.compare_lengths(Op.LESS, stop_extent, extent)
            return Window(axis, stop_extent) if is_part else None
    stop, length = _resolve_bound(graph, bounds.stop, span), get_static_length(graph, extent)
    positions = range(length)[start:stop:stride]
    if not positions:
        text = ":".join("" if bound is None else f"{bound:g}" for bound in (start, stop, stride))
        message = f"the slice {text.removesuffix(':')} of an axis of length {length} is empty"
        raise LoweringError(Code.OUT_OF_RANGE, message, span)
    if positions == range(length):
        return None
    stride = positions.step if len(positions) > 1 else 1
    return Window(axis, Extent(len(positions)), positions.start, stride)


def _resolve_bound(graph: GraphBuilder, bound: Value | None, span: Span) -> int | None:
    if bound is None:
        return None
    return graph.require_static_integer(bound, "a bound of a slice", span)


def _is_positive_integer(graph: GraphBuilder, node: Node) -> bool:
    """Adds no guard. A size's own guards follow if this is true, and one on its value if not."""
    if node.binding_time > min(graph.known_binding_time, BindingTime.ATTRIBUTE):
        return False
    value = float(graph.evaluate_node(node))
    return value.is_integer() and 0 < value <= limits.MAX_INDEXED_LENGTH


def _is_shorter(graph: GraphBuilder, extent: Extent, length: int) -> bool:
    _require_known_length(graph, extent)
    return graph.compare_lengths(Op.LESS, extent, Extent(min(length, 1 << 62)))


def get_static_length(graph: GraphBuilder, extent: Extent) -> int:
    """Return the length of `extent`, and specialize the program on it."""
    _require_known_length(graph, extent)
    return int(graph.add_guard(graph.add_length(extent))) if extent.axes else extent.factor


def _require_known_length(graph: GraphBuilder, extent: Extent) -> None:
    if extent.axes and graph.known_binding_time < BindingTime.ATTRIBUTE:
        raise FatalLoweringError

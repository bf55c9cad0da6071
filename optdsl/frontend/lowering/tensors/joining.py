"""Lowers `concatenate` and `pad`."""

from collections.abc import Sequence

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.extents import check_element_count, resolve_axis, resolve_extent
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.lists import require_list
from optdsl.frontend.lowering.tensors.windows import get_static_length, replace_extent
from optdsl.frontend.lowering.values import CallArgument, LoweringError
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.types import ONE, Extent, Type, multiply_extents


def lower_concatenate(context: LoweringContext, arguments: list[CallArgument], span: Span) -> Node:
    """A scalar is a part of length 1 on the axis, so a list of scalars gives a vector."""
    graph, values_span = context.graph, arguments[0].span
    values = require_list(arguments[0].value, "`concatenate`", values_span)
    context.add_cost(span, len(values))
    parts = [graph.convert_to_real(value, values_span) for value in values]
    if not parts:
        raise LoweringError(Code.BAD_COUNT, "`concatenate` needs at least one value", values_span)
    first = next((part for part in parts if part.shape), None)
    first = first or graph.broadcast_node(parts[0], (ONE,), span)
    axis = resolve_axis(graph, first, arguments[1])
    slab_shape = replace_extent(first.shape, axis, ONE)
    parts = [part if part.shape else graph.broadcast_node(part, slab_shape, span) for part in parts]
    for part in parts:
        if len(part.shape) != len(first.shape) or not all(
            map(graph.has_equal_length, replace_extent(part.shape, axis, ONE), slab_shape)
        ):
            shapes = f"{graph.format_shape(first.shape)} and {graph.format_shape(part.shape)}"
            message = f"cannot concatenate shapes {shapes} along axis {axis}"
            fix = "all the other axes must have equal lengths"
            raise LoweringError(Code.SHAPE_MISMATCH, message, values_span, fix)
    extents = [part.shape[axis] for part in parts]
    if len(set(extents)) == 1:
        extent = multiply_extents([extents[0], Extent(len(extents))])
    else:
        extent = Extent(sum(get_static_length(graph, extent) for extent in extents))
    return _add_concatenation(graph, parts, axis, extent, span)


def lower_pad(graph: GraphBuilder, arguments: list[CallArgument], span: Span) -> Node:
    tensor = graph.convert_to_real(arguments[0].value, arguments[0].span)
    axis, length_span = resolve_axis(graph, tensor, arguments[1]), arguments[2].span
    extent = resolve_extent(graph, arguments[2].value, "the `length` of `pad`", length_span)
    if graph.has_equal_length(tensor.shape[axis], extent):
        return tensor
    old_length, length = (get_static_length(graph, x) for x in (tensor.shape[axis], extent))
    if length < old_length:
        message = f"the `length` of `pad` must be at least {old_length}, not {length}"
        fix = "a slice, as in `x[:length]`, shortens an axis"
        raise LoweringError(Code.OUT_OF_RANGE, message, length_span, fix)
    zeros_shape = replace_extent(tensor.shape, axis, Extent(length - old_length))
    zeros = graph.broadcast_node(graph.add_constant(0), zeros_shape, span)
    return _add_concatenation(graph, [tensor, zeros], axis, extent, span)


def _add_concatenation(
    graph: GraphBuilder, parts: Sequence[Node], axis: int, extent: Extent, span: Span
) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = replace_extent(parts[0].shape, axis, extent)
    check_element_count(graph, shape, span)
    return graph.add_node(Node(Op.CONCATENATE, tuple(parts), Type(shape), axis=axis, span=span))

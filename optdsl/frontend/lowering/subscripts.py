"""Lowers subscripts of tensors, with NumPy's meaning, to operations on one axis at a time."""

from collections.abc import Sequence

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.tensors import windows
from optdsl.frontend.lowering.tensors.reductions import add_reduction
from optdsl.frontend.lowering.tensors.windows import Window
from optdsl.frontend.lowering.values import Index, LoweringError, SingleIndex, SliceIndex
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.types import ONE, Shape
from optdsl.ir.updates import mask_update


def read_subscript(
    context: LoweringContext, tensor: Node, indices: Sequence[Index], span: Span
) -> Node:
    """Return `tensor[indices]`. A single element is a scalar."""
    graph = context.graph
    axis_windows, dropped_axes = _resolve_indices(context, tensor, indices, span)
    for window in axis_windows:
        tensor = windows.read_window(graph, tensor, window, span)
    if shape := _drop_axes(tensor.shape, dropped_axes):
        return graph.reshape_node(tensor, shape, span)
    return add_reduction(graph, Op.SUM, tensor, None, span)


def write_subscript(
    context: LoweringContext, tensor: Node, indices: Sequence[Index], value: Node, span: Span
) -> Node:
    """Return `tensor` with `tensor[indices]` replaced by `value`."""
    graph = context.graph
    axis_windows, dropped_axes = _resolve_indices(context, tensor, indices, span)
    parts = [tensor]
    for window in axis_windows:
        parts.append(windows.read_window(graph, parts[-1], window, span))
    value = _broadcast_to_part(graph, value, parts.pop().shape, dropped_axes, span)
    for part, window in zip(parts[::-1], axis_windows[::-1], strict=True):
        value = windows.write_window(graph, part, window, value, span)
    for condition in windows.list_scalar_conditions(context, [value], span) if axis_windows else ():
        # `GraphBuilder.add_select` then needs no select on the whole tensor after the branch.
        value = mask_update(value, condition)
        masked_part = value.operands[1]
        for node in (masked_part.operands[2], masked_part, value):
            graph.add_node(node)
    return value


def _resolve_indices(
    context: LoweringContext, tensor: Node, indices: Sequence[Index], span: Span
) -> tuple[list[Window], set[int]]:
    """Return the windows that are not a whole axis, and the axes that the result lacks."""
    graph, rank = context.graph, len(tensor.shape)
    if not tensor.is_tensor:
        is_state = tensor.op is Op.STATE
        fix = "initialize the state with a tensor, such as `full(0, n)`" if is_state else None
        raise LoweringError(Code.MISSING_AXIS, "a scalar cannot be indexed", span, fix)
    axis_indices = [index for index in indices if isinstance(index, SingleIndex | SliceIndex)]
    ellipsis_count = len(indices) - len(axis_indices)
    if ellipsis_count > 1:
        raise LoweringError(Code.WRONG_KIND, "a subscript can have only one `...`", span)
    if len(axis_indices) > rank:
        shape = graph.format_shape(tensor.shape)
        message = f"a tensor of shape {shape} takes at most {rank} indices, not {len(axis_indices)}"
        fix = "test `ndim` first, or use `as_matrix(x)`"
        raise LoweringError(Code.MISSING_AXIS, message, span, fix)
    single_windows, slice_windows, dropped_axes, axis = [], [], set(), 0
    for index in indices:
        if isinstance(index, SingleIndex):
            single_windows.append(windows.resolve_index(context, tensor, axis, index))
            dropped_axes.add(axis)
        elif isinstance(index, SliceIndex):
            slice_windows.append(windows.resolve_slice(graph, tensor, axis, index))
        else:
            axis += rank - len(axis_indices) - 1
        axis += 1
    # Single indices come first, because they leave the least to copy.
    return [window for window in single_windows + slice_windows if window], dropped_axes


def _drop_axes(shape: Shape, axes: set[int]) -> Shape:
    return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


def _broadcast_to_part(
    graph: GraphBuilder, value: Node, part_shape: Shape, dropped_axes: set[int], span: Span
) -> Node:
    """Return `value` with the shape of the part, in which the dropped axes have length 1."""
    shape = _drop_axes(part_shape, dropped_axes)
    if value.shape:
        is_compatible = len(value.shape) == len(shape) and all(
            extent == ONE or graph.has_equal_length(extent, expected)
            for extent, expected in zip(value.shape, shape, strict=True)
        )
        if not is_compatible:
            expected_text = f"has shape {graph.format_shape(shape)}" if shape else "is one element"
            actual_text = graph.format_shape(value.shape)
            message = f"this part {expected_text}, but the assigned value has shape {actual_text}"
            fix = "an integer index drops its axis, and the slice `i:i + 1` keeps it"
            raise LoweringError(Code.SHAPE_MISMATCH, message, span, fix)
        extents = iter(value.shape)
        aligned_shape = tuple(
            ONE if axis in dropped_axes else next(extents) for axis in range(len(part_shape))
        )
        value = graph.reshape_node(value, aligned_shape, span)
    return graph.broadcast_node(value, part_shape, span)

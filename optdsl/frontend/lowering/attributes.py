"""Lowers the parameter attributes, and the built-ins that view a parameter as matrices."""

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.diagnostics.suggestions import suggest_name
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.extents import resolve_axis, resolve_extent, specialize_extent
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.request import ROLES
from optdsl.frontend.lowering.tensors.shapes import swap_axes
from optdsl.frontend.lowering.values import (
    AllAxes,
    CallArgument,
    FatalLoweringError,
    LoweringError,
    Value,
)
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import ONE, Extent, Shape, Type, divide_extents, multiply_extents

_CHANNEL_AXES = {"mlx": (-1, 0), "torch": (1, 0), "jax": (-2, -1)}
"""The input axis and the output axis of a weight without batch axes, for each layout."""


class RoleValue(str):
    """The value of `role`. Unlike a literal, it can differ between parameters."""


def lower_attribute(context: LoweringContext, name: str, span: Span) -> Value:
    """Lower one of `builtins.PARAMETER_ATTRIBUTES`."""
    context.require_parameter(name, span)
    graph = context.graph
    rank, batch_axes = len(graph.shape), _count_batch_axes(graph)
    matrix_axes = range(batch_axes, rank)
    match name:
        case "ndim":
            return _add_attribute(graph, name, rank)
        case "size":
            return graph.add_length(multiply_extents(graph.shape))
        case "batch_axes":
            return _add_attribute(graph, name, batch_axes)
        case "is_matrix":
            axis_count = _add_attribute(graph, "ndim - batch_axes", len(matrix_axes))
            return graph.apply_op(Op.GREATER_EQUAL, span, axis_count, graph.add_constant(2))
        case "role":
            return RoleValue(graph.parameter_spec.role)
        case "layer_index" | "layer_count":
            return graph.add_node(Node(Op.LAYER, label=name))
    is_axis_list = name.endswith("_axes")
    if name == "matrix_axes" or (is_axis_list and len(matrix_axes) < 2):
        axes = (_add_attribute(graph, name, axis) for axis in matrix_axes)
        return tuple(axes) if batch_axes else AllAxes(axes)
    if len(matrix_axes) < 2:
        expected = "two axes" + f" besides `batch_axes` = {batch_axes}" * bool(batch_axes)
        actual = graph.format_shape(graph.shape)
        message = f"`{name}` needs {expected}, but the parameter has shape {actual}"
        raise LoweringError(Code.MISSING_AXIS, message, span, "test `is_matrix` first")
    is_library = context.frame.definition.module.is_library
    input_axis, output_axis = _get_channel_axes(graph, not (is_library or is_axis_list))
    if name in ("in_axis", "out_axis"):
        return _add_attribute(graph, name, input_axis if name == "in_axis" else output_axis)
    excluded_axis = output_axis if name.startswith("fan_in") else input_axis
    fan_axes = [axis for axis in matrix_axes if axis != excluded_axis]
    if is_axis_list:
        _require_known_batch_axes(context, span)
        return tuple(_add_attribute(graph, name, axis) for axis in fan_axes)
    return graph.add_length(multiply_extents(graph.shape[axis] for axis in fan_axes))


def compare_role(graph: GraphBuilder, left: str, right: str, span: Span) -> Node:
    """Return whether two strings, at least one of which is a `RoleValue`, are equal."""
    other = right if isinstance(left, RoleValue) else left
    if other not in ROLES:
        message = f"`role` is never {other!r:.100}; expected one of {', '.join(ROLES)}"
        raise LoweringError(Code.WRONG_KIND, message, span, suggest_name(other, ROLES))
    boolean, label = Type(is_boolean=True), f"role is {other}"
    return graph.add_node(Node(Op.ATTRIBUTE, type=boolean, value=left == right, label=label))


def lower_matrix_builtin(
    context: LoweringContext, name: str, arguments: list[CallArgument], span: Span
) -> Node:
    """Lower `as_matrices`, `from_matrices`, `as_matrix`, `rows` or `cols`."""
    graph = context.graph
    operand = graph.convert_to_real(arguments[0].value, arguments[0].span)
    if name in ("as_matrices", "from_matrices"):
        _require_known_batch_axes(context, span)
        if name == "from_matrices":
            return _lower_from_matrices(graph, operand, span)
        matrices = _lower_as_matrices(graph, operand, span)
        return _split_outputs(graph, matrices, arguments[1]) if arguments[1:] else matrices
    if arguments[1:]:
        shape = _merge_axes(operand.shape, 0, resolve_axis(graph, operand, arguments[1]))
    elif not operand.is_tensor:
        shape = (ONE,) * (_count_batch_axes(graph) + 2)
    else:
        # Any other tensor is a matrix or a batch that the rule has built.
        is_weight = _has_parameter_axes(graph, operand)
        batch_axes = _count_batch_axes(graph) if is_weight else max(len(operand.shape) - 2, 0)
        shape = _merge_axes(operand.shape, batch_axes, batch_axes + 1)
    if name == "as_matrix":
        return graph.reshape_node(operand, shape, span)
    return graph.add_length(shape[-2 if name == "rows" else -1])


def _add_attribute(graph: GraphBuilder, label: str, value: int) -> Node:
    return graph.add_node(Node(Op.ATTRIBUTE, value=float(value), label=label))


def _count_batch_axes(graph: GraphBuilder) -> int:
    return graph.parameter_spec.batch_axes or 0


def _get_channel_axes(graph: GraphBuilder, requires_layout: bool = False) -> tuple[int, int]:
    """Return the parameter's input axis and output axis. It must be a matrix."""
    matrix_axes = range(_count_batch_axes(graph), len(graph.shape))
    spec = graph.parameter_spec
    layout = "mlx" if spec.ignores_layout and not requires_layout else spec.layout
    input_index, output_index = _CHANNEL_AXES[layout]
    return matrix_axes[input_index], matrix_axes[output_index]


def _require_known_batch_axes(context: LoweringContext, span: Span) -> None:
    # An initializer is usually called on a bare array, which it takes for a convolution.
    if context.graph.parameter_spec.batch_axes is None and context.kind != "initializer":
        message = "`batch_axes` is unknown: three axes can be stacked matrices or a 1-D convolution"
        fix = (
            "pass the module instead of its arrays, or set the option `batch_axes`, for all"
            " parameters or in a group, to 1 for stacked matrices or 0 for a convolution"
        )
        raise LoweringError(Code.NOT_A_MATRIX, message, span, fix)


def _has_parameter_axes(graph: GraphBuilder, operand: Node) -> bool:
    """Return whether each axis of `operand` is that of the parameter, or has been reduced."""
    return len(operand.shape) == len(graph.shape) and all(
        extent in (ONE, expected)
        for extent, expected in zip(operand.shape, graph.shape, strict=True)
    )


def _merge_axes(shape: Shape, batch_axes: int, split_axis: int) -> Shape:
    row_extents, column_extents = shape[batch_axes:split_axis], shape[split_axis:]
    return (*shape[:batch_axes], multiply_extents(row_extents), multiply_extents(column_extents))


def _get_stored_shape(graph: GraphBuilder, shape: Shape) -> tuple[Shape, bool]:
    """Return the matrices of `shape` in memory order, and whether their outputs are columns."""
    batch_axes = _count_batch_axes(graph)
    output_axis = _get_channel_axes(graph)[1] if len(shape) - batch_axes >= 2 else batch_axes
    is_transposed = output_axis != batch_axes
    return _merge_axes(shape, batch_axes, max(output_axis, batch_axes + 1)), is_transposed


def _transpose_matrices(graph: GraphBuilder, matrices: Node, span: Span) -> Node:
    rank = len(matrices.shape)
    return swap_axes(graph, matrices, rank - 2, rank - 1, span)


def _lower_as_matrices(graph: GraphBuilder, operand: Node, span: Span) -> Node:
    if not (operand.is_tensor and _has_parameter_axes(graph, operand)):
        operand = graph.broadcast_to_parameter(operand, "the argument of `as_matrices`", span)
    shape, is_transposed = _get_stored_shape(graph, operand.shape)
    matrices = graph.reshape_node(operand, shape, span)
    return _transpose_matrices(graph, matrices, span) if is_transposed else matrices


def _split_outputs(graph: GraphBuilder, matrices: Node, blocks: CallArgument) -> Node:
    count = resolve_extent(graph, blocks.value, "`blocks`", blocks.span)
    if count == ONE:
        return matrices
    if graph.known_binding_time < BindingTime.ATTRIBUTE:
        raise FatalLoweringError
    *batch, outputs, inputs = matrices.shape
    if quotient := divide_extents(outputs, count):
        block_outputs = specialize_extent(graph, quotient)
    else:
        operands = graph.add_length(outputs), graph.add_length(count)
        ratio = graph.add_guard(graph.apply_op(Op.DIVIDE, blocks.span, *operands))
        block_outputs = Extent(int(ratio)) if float(ratio).is_integer() else None
    if block_outputs is None:
        lengths = graph.compute_length(count), graph.compute_length(outputs)
        message = "`blocks` is {}; expected a divisor of the {} outputs".format(*lengths)
        fix = "set `blocks` in a group that has only the fused weights"
        raise LoweringError(Code.INDIVISIBLE, message, blocks.span, fix)
    return graph.reshape_node(matrices, (*batch, count, block_outputs, inputs), blocks.span)


def _lower_from_matrices(graph: GraphBuilder, matrices: Node, span: Span) -> Node:
    if not matrices.is_tensor:
        return graph.broadcast_node(matrices, graph.shape, span)
    stored_shape, is_transposed = _get_stored_shape(graph, graph.shape)
    shape = (*stored_shape[:-2], *stored_shape[:-3:-1]) if is_transposed else stored_shape
    if not (
        len(matrices.shape) >= len(shape)
        and graph.has_equal_length(matrices.shape[-1], shape[-1])
        and graph.has_equal_length(multiply_extents(matrices.shape), multiply_extents(shape))
    ):
        actual, expected = graph.format_shape(matrices.shape), graph.format_shape(shape)
        message = f"`from_matrices` needs shape {expected}, but this has shape {actual}"
        fix = "it takes the shape that `as_matrices` returns; is a `.T` missing?"
        raise LoweringError(Code.SHAPE_MISMATCH, message, span, fix)
    if is_transposed:
        matrices = _transpose_matrices(graph, graph.reshape_node(matrices, shape, span), span)
    return graph.reshape_node(matrices, graph.shape, span)

"""Lowers `sort`, `argsort`, `take` and `quantile`."""

import math

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.extents import resolve_axis
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.tensors import windows
from optdsl.frontend.lowering.tensors.reductions import add_reduction
from optdsl.frontend.lowering.values import CallArgument, LoweringError
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.types import ONE, Type, multiply_extents


def lower_sort(graph: GraphBuilder, op: Op, arguments: list[CallArgument], span: Span) -> Node:
    """`op` is `Op.SORT` or `Op.ARGSORT`."""
    tensor = graph.convert_to_real(arguments[0].value, arguments[0].span)
    axis = resolve_axis(graph, tensor, arguments[1])
    if op is Op.ARGSORT:
        windows.check_index_limit(graph, tensor.shape[axis], span)
    return graph.add_node(Node(op, (tensor,), tensor.type, axis=axis, span=span))


def lower_take(context: LoweringContext, arguments: list[CallArgument], span: Span) -> Node:
    """The indices are a vector, or a tensor that broadcasts against `x` along the other axes."""
    graph, indices_span = context.graph, arguments[1].span
    tensor, indices = (graph.convert_to_real(x.value, x.span) for x in arguments[:2])
    axis = resolve_axis(graph, tensor, arguments[2])
    if len(indices.shape) == 1:
        shape = windows.replace_extent((ONE,) * len(tensor.shape), axis, indices.shape[0])
        indices = graph.reshape_node(indices, shape, span)
    if len(indices.shape) != len(tensor.shape) or not all(
        index == axis or extent == ONE or graph.has_equal_length(extent, tensor.shape[index])
        for index, extent in enumerate(indices.shape)
    ):
        actual = f"shape {graph.format_shape(indices.shape)}" if indices.shape else "no axes"
        tensor_shape = graph.format_shape(tensor.shape)
        message = f"`indices` has {actual}, which does not fit axis {axis} of shape {tensor_shape}"
        fix = "pass a vector, or a tensor whose other axes have length 1 or the lengths of `x`"
        raise LoweringError(Code.SHAPE_MISMATCH, message, indices_span, fix)
    window = windows.resolve_runtime_indices(context, tensor, axis, indices, indices_span)
    return windows.read_window(graph, tensor, window, span)


def lower_quantile(graph: GraphBuilder, arguments: list[CallArgument], span: Span) -> Node:
    """Interpolate linearly between the two nearest sorted values, as NumPy does by default."""

    def apply_op(op: Op, *values: Node | float) -> Node:
        nodes = (x if isinstance(x, Node) else graph.add_constant(x) for x in values)
        return graph.apply_op(op, span, *nodes)

    tensor = graph.convert_to_real(arguments[0].value, arguments[0].span)
    fraction, is_valid = _resolve_fraction(graph, arguments[1])
    if arguments[2:]:
        axis = resolve_axis(graph, tensor, arguments[2])
    else:
        axis, tensor = 0, graph.reshape_node(tensor, (multiply_extents(tensor.shape),), span)
    ordered = graph.add_node(Node(Op.SORT, (tensor,), tensor.type, axis=axis, span=span))
    last_index = apply_op(Op.SUBTRACT, graph.add_length(tensor.shape[axis]), 1)
    position = apply_op(Op.MULTIPLY, fraction, last_index)

    def read_sorted(index: Node) -> Node:
        indices = graph.broadcast_node(index, (ONE,) * len(tensor.shape), span)
        result_type = Type(windows.replace_extent(tensor.shape, axis, ONE))
        part = graph.add_node(Node(Op.TAKE, (ordered, indices), result_type, axis=axis, span=span))
        return part if arguments[2:] else add_reduction(graph, Op.SUM, part, None, span)

    low, high = (read_sorted(apply_op(op, position)) for op in (Op.FLOOR, Op.CEIL))
    # Unlike `lerp`, these terms are right if a neighbor is infinite.
    weight = apply_op(Op.MODULO, position, 1)
    low_term = apply_op(Op.MULTIPLY, apply_op(Op.SUBTRACT, 1, weight), low)
    between = apply_op(Op.ADD, low_term, apply_op(Op.MULTIPLY, weight, high))
    result = graph.add_select(apply_op(Op.EQUAL, low, high), low, between, span)
    # NaN is sorted last.
    last = read_sorted(graph.add_constant(-1))
    is_defined = apply_op(Op.AND, is_valid, apply_op(Op.EQUAL, last, last))
    return graph.add_select(is_defined, result, graph.add_constant(math.nan), span)


def _resolve_fraction(graph: GraphBuilder, argument: CallArgument) -> tuple[Node, Node]:
    """Return the `q` of a quantile, and whether it is from 0 to 1."""
    fraction, span = graph.convert_to_real(argument.value, argument.span), argument.span
    if fraction.is_tensor:
        message = f"`q` must be a scalar, but this has shape {graph.format_shape(fraction.shape)}"
        raise LoweringError(Code.WRONG_KIND, message, span)
    is_valid = graph.apply_op(
        Op.AND,
        span,
        graph.apply_op(Op.GREATER_EQUAL, span, fraction, graph.add_constant(0)),
        graph.apply_op(Op.LESS_EQUAL, span, fraction, graph.add_constant(1)),
    )
    if graph.get_static_value(is_valid) == 0:
        message = f"`q` must be from 0 to 1, not {graph.evaluate_node(fraction):g}"
        raise LoweringError(Code.BAD_COUNT, message, span)
    return fraction, is_valid

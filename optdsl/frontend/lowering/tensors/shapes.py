"""Lowers the built-ins that read a tensor's shape or rearrange its elements."""

from collections.abc import Sequence
from itertools import combinations

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering.extents import (
    check_element_count,
    resolve_axis,
    resolve_extent,
    specialize_extent,
)
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.values import CallArgument, FatalLoweringError, LoweringError, Value
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import ONE, Extent, Shape, Type, divide_extents, multiply_extents

FUNCTION_NAMES = ("reshape", "swap_axes", "shape", "length", "position", "as_param")


def lower_shape_builtin(
    graph: GraphBuilder, name: str, arguments: list[CallArgument], span: Span
) -> Value:
    """Lower one of `FUNCTION_NAMES`."""
    operand = graph.convert_to_real(arguments[0].value, arguments[0].span)
    match name:
        case "shape":
            return tuple(map(graph.add_length, operand.shape))
        case "reshape":
            return _lower_reshape(graph, operand, list_sizes(arguments[1:], span), span)
        case "as_param":
            return _lower_as_param(graph, operand, span)
    axes = [resolve_axis(graph, operand, argument) for argument in arguments[1:]]
    if name == "swap_axes":
        return swap_axes(graph, operand, axes[0], axes[1], span)
    if name == "length":
        return graph.add_length(operand.shape[axes[0]])
    shape = tuple(extent if axis in axes else ONE for axis, extent in enumerate(operand.shape))
    return graph.add_tensor(Op.POSITION, (), shape, span)


def list_sizes(arguments: Sequence[CallArgument], span: Span) -> list[CallArgument]:
    """Return the sizes of a shape, each of whose `arguments` is a size or a list of sizes."""
    sizes: list[CallArgument] = []
    for argument in arguments:
        values = argument.value if isinstance(argument.value, tuple) else (argument.value,)
        if len(sizes) + len(values) > limits.MAX_RANK:
            message = f"a shape can have at most {limits.MAX_RANK} axes"
            raise LoweringError(Code.LIMIT, message, span)
        sizes += [CallArgument(value, argument.span) for value in values]
    return sizes


def swap_axes(graph: GraphBuilder, operand: Node, first: int, second: int, span: Span) -> Node:
    """Exchange two non-negative axes, by a sequence of exchanges of adjacent axes."""
    first, second = sorted((first, second))
    for axis in [*range(first, second), *reversed(range(first, second - 1))]:
        old_shape = operand.shape
        pair = old_shape[axis + 1], old_shape[axis]
        shape = (*old_shape[:axis], *pair, *old_shape[axis + 2 :])
        if ONE in pair:
            operand = graph.reshape_node(operand, shape, span)
        elif axis == len(shape) - 2:
            operand = graph.add_tensor(Op.TRANSPOSE, (operand,), shape, span)
        else:
            node = Node(Op.SWAP_AXES, (operand,), Type(shape), axis=axis, span=span)
            operand = graph.add_node(node)
    return operand


def _lower_reshape(
    graph: GraphBuilder, operand: Node, sizes: list[CallArgument], span: Span
) -> Node:
    extents = [
        None
        if _is_inferred_size(graph, size.value)
        else resolve_extent(graph, size.value, "a size of `reshape`", size.span)
        for size in sizes
    ]
    if extents.count(None) > 1:
        raise LoweringError(Code.BAD_COUNT, "only one size of `reshape` can be -1", span)
    known_size, size = multiply_extents(filter(None, extents)), multiply_extents(operand.shape)
    if None in extents:
        inferred = _infer_extent(graph, size, known_size)
    else:
        # A scalar stands for a tensor of any shape, such as a state before its shape is inferred.
        is_valid = not operand.is_tensor or graph.has_equal_length(size, known_size)
        inferred = ONE if is_valid else None
    if inferred is None:
        lengths = tuple(graph.compute_length(extent) if extent else -1 for extent in extents)
        count, known_count = graph.compute_length(size), graph.compute_length(known_size)
        relation = "a multiple of" if None in extents else "equal to"
        source = graph.format_shape(operand.shape) if operand.is_tensor else "a scalar"
        message = f"cannot reshape {source} to {lengths}: {count} is not {relation} {known_count}"
        fix = "`pad` the axis to a multiple of the block size, or test its length first"
        if not operand.is_tensor:
            fix = "if this is a state, initialize it with a tensor, as in `state m = as_param(0)`"
        raise LoweringError(Code.INDIVISIBLE, message, span, fix)
    shape = tuple(extent or inferred for extent in extents)
    if not operand.is_tensor:
        check_element_count(graph, shape, span)
    return graph.reshape_node(operand, shape, span)


def _is_inferred_size(graph: GraphBuilder, value: Value) -> bool:
    """Return whether `value` is -1. An expression of lengths is never inferred."""
    if not isinstance(value, Node) or value.binding_time > BindingTime.ARGUMENT:
        return False
    return graph.get_static_value(value) == -1


def _infer_extent(graph: GraphBuilder, size: Extent, known_size: Extent) -> Extent | None:
    """Return `size / known_size`, or None if that is not an integer."""
    if quotient := divide_extents(size, known_size):
        return specialize_extent(graph, quotient)
    if graph.known_binding_time < BindingTime.ATTRIBUTE:
        raise FatalLoweringError
    count, known_count = (int(graph.add_guard(graph.add_length(x))) for x in (size, known_size))
    return Extent(count // known_count) if known_count and count % known_count == 0 else None


def _lower_as_param(graph: GraphBuilder, operand: Node, span: Span) -> Node:
    if operand.is_tensor and operand.shape != graph.shape:
        actual, expected = graph.format_shape(operand.shape), graph.format_shape(graph.shape)
        sizes = multiply_extents(operand.shape), multiply_extents(graph.shape)
        if not graph.has_equal_length(*sizes):
            message = f"`as_param` cannot reshape {actual} to {expected}"
            raise LoweringError(Code.SHAPE_MISMATCH, message, span)
        if _has_permuted_axes(graph, operand.shape):
            message = f"`as_param` would scramble {actual}, a transpose of the axes of {expected}"
            fix = (
                "undo the `.T` or `swap_axes` first; `reshape(x, shape(param))` keeps the elements"
                " in their present order"
            )
            raise LoweringError(Code.SHAPE_MISMATCH, message, span, fix)
    return graph.reshape_node(operand, graph.shape, span)


def _has_permuted_axes(graph: GraphBuilder, shape: Shape) -> bool:
    """Return whether `shape` has the parameter's axes in another order, with other lengths."""
    if len(shape) == len(graph.shape) and all(map(graph.has_equal_length, shape, graph.shape)):
        return False
    extents, parameter_extents = ([x for x in s if x != ONE] for s in (shape, graph.shape))
    if len(extents) == len(parameter_extents) == 2:
        is_reversed = all(map(graph.has_equal_length, extents, reversed(parameter_extents)))
        return is_reversed and not graph.has_equal_length(*extents)
    return any(
        first.axes[0] > second.axes[-1] and not graph.has_equal_length(first, second)
        for first, second in combinations((extent for extent in extents if extent.axes), 2)
    )

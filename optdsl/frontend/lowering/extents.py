"""Converts compile-time size expressions to extents, and axis numbers to indices.

A product or quotient of axis lengths and integers stays symbolic, so that one program serves many
sizes. Any other size is a literal, with a specialization guard on its value.
"""

from dataclasses import replace

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.values import CallArgument, FatalLoweringError, LoweringError, Value
from optdsl.ir.nodes import Node, make_elementwise
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import ONE, Extent, Shape, divide_extents, multiply_extents

_MAX_MONOMIAL_DEPTH = 4


def resolve_extent(
    graph: GraphBuilder, value: Value, description: str, span: Span, minimum: int = 1
) -> Extent:
    """Return the extent of the size `value`, which `description` names in an error message.

    The size must be an integer of at least `minimum`, unless it is the length of an empty axis.
    """
    node = graph.convert_to_real(value, span)
    if node.op is Op.LENGTH:
        return node.extent
    if node.binding_time is BindingTime.ATTRIBUTE:
        monomial = _find_monomial(graph, node, _MAX_MONOMIAL_DEPTH)
        if monomial and monomial.axes and (extent := specialize_extent(graph, monomial)):
            _check_size_limit(graph.compute_length(extent), description, span)
            return extent
    try:
        length = graph.require_static_integer(node, description, span)
        if length < minimum:
            message = f"{description} must be at least {minimum}, not {length:g}"
            raise LoweringError(Code.BAD_COUNT, message, span)
    except LoweringError as error:
        if error.diagnostic.code is Code.BAD_COUNT and node.binding_time is BindingTime.ATTRIBUTE:
            error.diagnostic = replace(error.diagnostic, code=Code.INDIVISIBLE)
        raise
    _check_size_limit(length, description, span)
    return Extent(length)


def resolve_axis(graph: GraphBuilder, operand: Node, argument: CallArgument) -> int:
    """Return `argument` as a non-negative axis index of `operand`."""
    axis = graph.require_static_integer(argument.value, "an axis", argument.span)
    rank = len(operand.shape)
    if not -rank <= axis < rank:
        shape = graph.format_shape(operand.shape)
        description = f"a tensor of shape {shape}" if operand.is_tensor else "a scalar"
        message = f"{description} has no axis {axis}"
        fix = "test `ndim` first, or use `as_matrix(x)`"
        raise LoweringError(Code.MISSING_AXIS, message, argument.span, fix)
    return axis % rank


def check_element_count(graph: GraphBuilder, shape: Shape, span: Span) -> None:
    limit = limits.MAX_TENSOR_ELEMENTS
    if graph.compare_lengths(Op.GREATER, multiply_extents(shape), Extent(limit)):
        message = f"a tensor can have at most {limit:,} elements, but this has shape"
        raise LoweringError(Code.LIMIT, f"{message} {graph.format_shape(shape)}", span)


def specialize_extent(graph: GraphBuilder, extent: Extent) -> Extent | None:
    """Add the guards that make a quotient a valid extent. Return None if it is not an integer."""
    if extent.divisor == 1:
        return extent
    if not extent.axes:
        return None
    if graph.known_binding_time < BindingTime.ATTRIBUTE:
        raise FatalLoweringError
    dividend = replace(extent, divisor=1)
    length, remainder = divmod(graph.compute_length(dividend), extent.divisor)
    is_one = (length, remainder) == (1, 0)
    operands = graph.add_length(dividend), graph.add_constant(extent.divisor)
    # `graph.add_guard` would present these as conditions whose other outcome might run other code.
    graph.guards[graph.add_node(make_elementwise(Op.MODULO, *operands))] = remainder
    graph.guards[graph.add_node(make_elementwise(Op.EQUAL, *operands))] = (
        not remainder and length == 1
    )
    return None if remainder else ONE if is_one else extent


def _find_monomial(graph: GraphBuilder, node: Node, depth: int) -> Extent | None:
    """Return `node` as a possibly fractional extent. Adds a guard on each numeric factor."""
    if node.op is Op.LENGTH:
        return node.extent
    if node.op in (Op.MULTIPLY, Op.DIVIDE) and depth:
        left, right = (_find_monomial(graph, operand, depth - 1) for operand in node.operands)
        if not (left and right):
            return None
        is_product = node.op is Op.MULTIPLY
        return multiply_extents([left, right]) if is_product else divide_extents(left, right)
    factor = float(graph.get_static_value(node) or 0)
    return Extent(int(factor)) if factor.is_integer() and 0 < factor <= limits.MAX_SIZE else None


def _check_size_limit(length: int, description: str, span: Span) -> None:
    if length > limits.MAX_SIZE:
        message = f"{description} must be at most {limits.MAX_SIZE:,}, not {length:.10g}"
        raise LoweringError(Code.LIMIT, message, span)

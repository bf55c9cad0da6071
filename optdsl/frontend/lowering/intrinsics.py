"""Lowers built-in functions to IR nodes."""

from fnmatch import fnmatchcase
from functools import reduce

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering import attributes
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.extents import resolve_axis
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.model_evaluations import lower_model_evaluation
from optdsl.frontend.lowering.siblings import lower_sibling_builtin
from optdsl.frontend.lowering.tensors import linear_algebra, shapes
from optdsl.frontend.lowering.tensors.dispatch import lower_tensor_builtin
from optdsl.frontend.lowering.tensors.reductions import add_reduction, lower_reduction, resolve_axes
from optdsl.frontend.lowering.values import CallArgument, LoweringError, Value, describe_value
from optdsl.frontend.semantic import builtins
from optdsl.ir.nodes import Node
from optdsl.ir.ops import REDUCTION_COMBINERS, Op
from optdsl.ir.types import Type, multiply_extents


def lower_builtin_call(
    context: LoweringContext, name: str, arguments: list[CallArgument], site: str, span: Span
) -> Value:
    graph = context.graph
    if builtins.FUNCTIONS[name].needs_parameter:
        context.require_parameter(name, span)
    if name in builtins.ELEMENTWISE:
        operands = [_convert_argument(graph, argument) for argument in arguments]
        return _lower_elementwise(graph, name, operands, span)
    if name in builtins.REDUCTIONS:
        operand = _convert_argument(graph, arguments[0])
        axes = resolve_axes(graph, operand, arguments[1]) if arguments[1:] else None
        return lower_reduction(graph, name, operand, axes, span)
    if name in shapes.FUNCTION_NAMES:
        return shapes.lower_shape_builtin(graph, name, arguments, span)
    if name in linear_algebra.FUNCTION_NAMES:
        return linear_algebra.lower_matrix_builtin(graph, name, arguments, span)
    if name in builtins.MODEL_EVALUATIONS:
        return lower_model_evaluation(context, name, arguments[0].value, site, span)
    if name in builtins.SIBLING_FUNCTIONS:
        return lower_sibling_builtin(context, name, arguments[0], span)
    if name in builtins.GLOBAL_REDUCTIONS:
        operand = _convert_argument(graph, arguments[0])
        return _lower_global_reduction(context, name, operand, site, span)
    if name in builtins.TENSOR_FUNCTIONS:
        return lower_tensor_builtin(context, name, arguments, site, span)
    match name:
        case "matches":
            return _lower_matches(context, arguments[0])
        case "sort_rank":
            return _lower_sort_rank(graph, arguments, span)
    return attributes.lower_matrix_builtin(context, name, arguments, span)


def _convert_argument(graph: GraphBuilder, argument: CallArgument) -> Node:
    return graph.convert_to_real(argument.value, argument.span)


def _lower_elementwise(graph: GraphBuilder, name: str, operands: list[Node], span: Span) -> Node:
    def apply_op(op: Op, *values: Node) -> Node:
        return graph.apply_op(op, span, *values)

    match name, operands:
        case "lerp", [start, end, weight]:
            difference = apply_op(Op.SUBTRACT, end, start)
            return apply_op(Op.ADD, start, apply_op(Op.MULTIPLY, weight, difference))
        case "clamp", [value, low, high]:
            return apply_op(Op.MINIMUM, apply_op(Op.MAXIMUM, value, low), high)
        case (("min" | "max"), _):
            op = Op.MINIMUM if name == "min" else Op.MAXIMUM
            return reduce(lambda left, right: apply_op(op, left, right), operands)
    return apply_op(Op[name.upper()], *operands)


def _lower_global_reduction(
    context: LoweringContext, name: str, operand: Node, site: str, span: Span
) -> Node:
    graph = context.graph
    if name == "global_min":
        negated = graph.apply_op(Op.NEGATE, span, operand)
        maximum = _lower_global_reduction(context, "global_max", negated, site, span)
        return graph.apply_op(Op.NEGATE, span, maximum)
    if name == "global_mean":
        total = _lower_global_reduction(context, "global_sum", operand, site, span)
        size = graph.add_length(multiply_extents(operand.shape))
        count = _lower_global_reduction(context, "global_sum", size, f"{site}/size", span)
        return graph.apply_op(Op.DIVIDE, span, total, count)
    op, local_op = (Op.GLOBAL_MAX, Op.AMAX) if name == "global_max" else (Op.GLOBAL_SUM, Op.SUM)
    _, identity = REDUCTION_COMBINERS[op]
    if name == "global_norm":
        operand = graph.apply_op(Op.MULTIPLY, span, operand, operand)
    partial = add_reduction(graph, local_op, operand, None, span)
    context.add_cost(span, len(context.path_conditions) // 32)
    # A parameter that does not reach the call contributes the identity element.
    for condition in reversed(context.path_conditions):
        if not condition.node.is_tensor:
            partial = graph.add_select(condition.node, partial, graph.add_constant(identity), span)
    total = graph.add_node(Node(op, (partial,), label=site, span=span))
    return graph.apply_op(Op.SQRT, span, total) if name == "global_norm" else total


def _lower_matches(context: LoweringContext, argument: CallArgument) -> Node:
    graph, pattern = context.graph, argument.value
    if not isinstance(pattern, str):
        message = f"`matches` needs a string, found {describe_value(pattern)}"
        raise LoweringError(Code.WRONG_KIND, message, argument.span, 'write `matches("*bias")`')
    context.add_cost(argument.span, len(pattern))
    is_match = context.glob_matches[pattern] = fnmatchcase(graph.parameter_spec.name, pattern)
    return graph.add_node(
        Node(Op.ATTRIBUTE, type=Type(is_boolean=True), value=is_match, label="matches")
    )


def _lower_sort_rank(graph: GraphBuilder, arguments: list[CallArgument], span: Span) -> Node:
    operand = _convert_argument(graph, arguments[0])
    axis = resolve_axis(graph, operand, arguments[1])
    return graph.add_node(Node(Op.SORT_RANK, (operand,), operand.type, axis=axis, span=span))

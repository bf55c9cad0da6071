"""Lowers reductions over one axis, a list of axes, or a whole tensor."""

from itertools import groupby

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.extents import resolve_axis
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.values import AllAxes, CallArgument, LoweringError
from optdsl.ir.nodes import Node, make_axis_reduction
from optdsl.ir.ops import Op
from optdsl.ir.types import ONE, multiply_extents

type Axes = tuple[int, ...] | None
"""Distinct non-negative axes, which keep length 1. None reduces a tensor to a scalar."""


def resolve_axes(graph: GraphBuilder, operand: Node, argument: CallArgument) -> Axes:
    """Return the axes of `operand` that `argument`, an axis or a list of them, names."""
    if isinstance(argument.value, AllAxes) and len(operand.shape) in (0, len(argument.value)):
        return None
    values = argument.value if isinstance(argument.value, tuple) else (argument.value,)
    axes: list[int] = []
    for value in values:
        axis = resolve_axis(graph, operand, CallArgument(value, argument.span))
        if axis in axes:
            message = f"this list has axis {axis} twice"
            raise LoweringError(Code.MISSING_AXIS, message, argument.span)
        axes.append(axis)
    return tuple(axes)


def lower_reduction(graph: GraphBuilder, name: str, operand: Node, axes: Axes, span: Span) -> Node:
    """Lower the built-in `name`, one of `builtins.REDUCTIONS`."""
    if name in ("amax", "amin"):
        return add_reduction(graph, Op[name.upper()], operand, axes, span)
    if name == "variance":
        # The mean of the squares minus the squared mean would cancel if the mean is large.
        mean = lower_reduction(graph, "mean", operand, axes, span)
        operand = graph.apply_op(Op.SUBTRACT, span, operand, mean)
    if name in ("norm", "rms", "variance"):
        operand = graph.apply_op(Op.MULTIPLY, span, operand, operand)
    result = add_reduction(graph, Op.SUM, operand, axes, span)
    if name in ("mean", "rms", "variance"):
        extents = operand.shape if axes is None else [operand.shape[axis] for axis in axes]
        count = graph.add_length(multiply_extents(extents))
        result = graph.apply_op(Op.DIVIDE, span, result, count)
    return graph.apply_op(Op.SQRT, span, result) if name in ("norm", "rms") else result


def add_reduction(graph: GraphBuilder, op: Op, operand: Node, axes: Axes, span: Span) -> Node:
    """Add the reduction `op`. It reads `operand` once, however many `axes` there are."""
    if not operand.is_tensor:
        return operand
    if axes is None:
        return graph.add_node(Node(op, (operand,), span=span))
    shape = operand.shape
    long_axes = [axis for axis, extent in enumerate(shape) if extent != ONE]
    reduced_axes = [axis for axis in long_axes if axis in axes]
    if not reduced_axes:
        return operand
    if len(reduced_axes) == 1:
        return graph.add_node(make_axis_reduction(op, operand, reduced_axes[0], span))
    result_shape = tuple(ONE if axis in axes else extent for axis, extent in enumerate(shape))
    if reduced_axes == long_axes:
        total = add_reduction(graph, op, operand, None, span)
        return graph.broadcast_node(total, result_shape, span)
    # Each run of adjacent axes becomes one axis. Only the first reduction has all the elements.
    runs = [list(run) for _, run in groupby(long_axes, key=axes.__contains__)]
    merged_shape = tuple(multiply_extents(shape[axis] for axis in run) for run in runs)
    result = graph.reshape_node(operand, merged_shape, span)
    for index in reversed(range(len(runs))):
        if runs[index][0] in axes:
            result = graph.add_node(make_axis_reduction(op, result, index, span))
    return graph.reshape_node(result, result_shape, span)

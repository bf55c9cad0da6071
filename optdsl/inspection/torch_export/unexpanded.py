"""Finds the expressions for which Python can hold a smaller tensor than the language's shape.

A run-time branch has the broadcast of both sides' shapes, and a state that of all its values, but
Python computes only one of them. `Value` does not track single axes, so this reads them from the
IR, for sample parameters.
"""

from collections.abc import Iterator
from contextlib import suppress

from optdsl.compiler import ParameterSpec
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.values import Value
from optdsl.frontend.syntax import ast as syntax
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.types import ONE
from optdsl.runtime.settings.hyperparameters import Hyperparameters

# The matrix's lengths are multiples of the usual block sizes.
_SAMPLE_SHAPES = ((15 * 1024, 15 * 512), (4, 3), (5,), (4, 2, 2, 3))

type _Axes = frozenset[int]
"""Negative indices, which align as broadcasting does."""


def find_unexpanded_spans(hyperparameters: Hyperparameters) -> set[Span]:
    spans = set[Span]()
    for shape in _SAMPLE_SHAPES:
        with suppress(RuleError):
            spans.update(_iterate_unexpanded_spans(hyperparameters, ParameterSpec("weight", shape)))
    return spans


def _iterate_unexpanded_spans(
    hyperparameters: Hyperparameters, parameter: ParameterSpec
) -> Iterator[Span]:
    attempts: list[tuple[LoweringContext, list[tuple[Span, Node]], set[Node]]] = []

    def prepare_context(context: LoweringContext) -> None:
        def observe_expression(expression: syntax.Expression, value: Value) -> None:
            if isinstance(value, Node):
                values.append((expression.span, value))
                if isinstance(expression, syntax.Call) and value.span == expression.span:
                    call_results.add(value)

        values, call_results = list[tuple[Span, Node]](), set[Node]()
        attempts.append((context, values, call_results))
        context.observe_expression = observe_expression

    resolved = hyperparameters.resolve_group()
    lower_rule(
        resolved.invocation, resolved.numeric_values, parameter, prepare_context=prepare_context
    )
    context, values, call_results = attempts[-1]
    held_axes = _compute_held_axes(context, call_results | context.state_table.param_values)
    return (span for span, x in values if x in held_axes and held_axes[x] < _get_axes(x))


def _get_axes(node: Node) -> _Axes:
    return frozenset(i - len(node.shape) for i, extent in enumerate(node.shape) if extent != ONE)


def _compute_held_axes(context: LoweringContext, explicit_nodes: set[Node]) -> dict[Node, _Axes]:
    """Return each node's axes that are full in Python, which broadcasts only `explicit_nodes`."""
    nodes, initial_values = context.graph.nodes, context.state_table.initial_values
    next_values = {output.target: output.value for output in context.state_table.build_outputs()}
    held = {node: _get_axes(node) for node in nodes}
    has_changed = True
    while has_changed:
        has_changed = False
        for node in nodes:
            operands = [held[operand] for operand in node.operands]
            if node.op is Op.STATE:
                axes = held[initial_values[node.label]] & held[next_values[node]]
            elif node.op is Op.SELECT and not node.operands[0].is_tensor:
                axes = operands[1] & operands[2]
            elif node.op is Op.MATMUL:
                axes = (operands[0] - {-1}) | (operands[1] - {-2})
            elif node.op is Op.BROADCAST and node in explicit_nodes:
                continue
            elif node.op.kind in (OpKind.ELEMENTWISE, OpKind.REDUCTION) or _adds_axes(node):
                axes = frozenset[int]().union(*operands)
            else:
                continue
            has_changed |= not held[node] <= axes
            held[node] &= axes
    return held


def _adds_axes(node: Node) -> bool:
    """Return whether `node` prepends axes of length 1, as a matrix needs to join a batch."""
    shape = node.operands[0].shape if node.op is Op.RESHAPE else None
    return shape is not None and node.shape == (ONE,) * (len(node.shape) - len(shape)) + shape

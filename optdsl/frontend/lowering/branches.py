"""If-conversion: lowers both sides of a run-time condition and merges them with selects."""

from collections.abc import Callable, Sequence
from functools import reduce

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import Condition, LoweringContext
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.values import (
    ErrorValue,
    LoweringError,
    PartiallyDefined,
    Value,
    describe_value,
)
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.updates import is_masked_chain


def build_conjunction(graph: GraphBuilder, conditions: Sequence[Condition], span: Span) -> Node:
    if not conditions:
        return graph.add_constant(True, is_boolean=True)
    nodes = (condition.node for condition in conditions)
    return reduce(lambda left, right: graph.add_conjunction(left, right, span), nodes)


def negate_condition(graph: GraphBuilder, condition: Condition) -> Condition:
    return Condition(graph.apply_op(Op.NOT, condition.span, condition.node), condition.span)


def lower_under_condition[T](
    context: LoweringContext, condition: Condition, lower_body: Callable[[], T]
) -> T:
    depth = len(context.path_conditions)
    context.path_conditions.append(condition)
    try:
        return lower_body()
    finally:
        del context.path_conditions[depth:]


def lower_conditional_expression(
    context: LoweringContext,
    condition: Condition,
    lower_then: Callable[[], Value],
    lower_else: Callable[[], Value],
) -> Value:
    """Lower `a if condition else b`. A transform updates its state only if its side is taken."""
    graph, state_table = context.graph, context.state_table
    context.add_cost(condition.span, len(state_table.current_values) // 32)
    initial_states = dict(state_table.current_values)
    then_value = lower_under_condition(context, condition, lower_then)
    then_states, state_table.current_values = state_table.current_values, initial_states
    else_value = lower_under_condition(context, negate_condition(graph, condition), lower_else)
    state_table.merge_values(condition.node, then_states, condition.span)
    return select_value(context, condition, then_value, else_value)


def select_value(
    context: LoweringContext, condition: Condition, then_value: Value, else_value: Value
) -> Value:
    if then_value is else_value or (isinstance(then_value, str) and then_value == else_value):
        return then_value
    if isinstance(then_value, tuple) and isinstance(else_value, tuple):
        if len(then_value) != len(else_value):
            lengths = f"{len(then_value)} and {len(else_value)}"
            message = f"a run-time condition cannot choose between lists of lengths {lengths}"
            fix = "give both lists the same length, with a value such as 0 for an absent element"
            raise LoweringError(Code.NOT_STATIC, message, condition.span, fix)
        context.add_cost(condition.span, 1 + len(then_value) // 32)
        pairs = zip(then_value, else_value, strict=True)
        return tuple(select_value(context, condition, *pair) for pair in pairs)
    for value in (then_value, else_value):
        if isinstance(value, ErrorValue | PartiallyDefined):
            return value
    for value in (then_value, else_value):
        if not isinstance(value, Node):
            message = f"a run-time condition cannot choose {describe_value(value)}"
            if isinstance(value, tuple):
                kinds = f"{describe_value(then_value)} and {describe_value(else_value)}"
                message = f"a run-time condition cannot choose between {kinds}"
            fix = "choose between scalars or tensors, or test the condition where the value is used"
            raise LoweringError(Code.NOT_STATIC, message, condition.span, fix)
    return context.graph.add_select(condition.node, then_value, else_value, condition.span)


def lower_runtime_branch(
    context: LoweringContext,
    condition: Condition,
    lower_then: Callable[[], bool],
    lower_else: Callable[[], bool],
) -> bool:
    """Lower an `if` statement. Like the two callbacks, return whether all paths have returned."""
    frame, state_table, graph = context.frame, context.state_table, context.graph
    context.add_cost(condition.span, (len(frame.variables) + len(state_table.current_values)) // 16)
    initial_variables, initial_states = dict(frame.variables), dict(state_table.current_values)
    return_point_count = len(frame.return_points)
    then_returned = lower_under_condition(context, condition, lower_then)
    then_variables, then_states = frame.variables, state_table.current_values
    for label, value in then_states.items():
        initial_value = initial_states.get(label) or state_table.leaves[label]
        if is_masked_chain(value, initial_value, condition.node, outcome=True):
            # Both sides can then update parts of the state in its own buffer.
            initial_states[label] = value
    frame.variables, state_table.current_values = initial_variables, initial_states
    else_returned = lower_under_condition(context, negate_condition(graph, condition), lower_else)
    if else_returned:
        frame.variables, state_table.current_values = then_variables, then_states
    elif not then_returned:
        with context.recover_from_errors():
            state_table.merge_values(condition.node, then_states, condition.span)
        _merge_variables(context, condition, then_variables)
    if then_returned and else_returned:
        return True
    # The statements after the `if` run only if none of its return points was reached.
    for point in frame.return_points[return_point_count:]:
        context.add_cost(point.span, len(point.conditions) // 16)
        is_reached = build_conjunction(graph, point.conditions, point.span)
        context.path_conditions.append(negate_condition(graph, Condition(is_reached, point.span)))
    return False


def _merge_variables(
    context: LoweringContext, condition: Condition, then_variables: dict[str, Value]
) -> None:
    variables, undefined = context.frame.variables, PartiallyDefined(condition.span)
    for name in {**then_variables, **variables}:
        sides = then_variables.get(name, undefined), variables.get(name, undefined)
        try:
            value = select_value(context, condition, *sides)
        except LoweringError as error:
            # Both sides may use one name for unrelated temporaries. Only reading it is an error.
            value = PartiallyDefined(condition.span, error.diagnostic)
        variables[name] = value
        if isinstance(value, Node):
            context.graph.names.setdefault(value, name)

"""Assigns values to the targets of an assignment or of a `for` loop."""

from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering import lists, subscripts
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.expressions import lower_expression, lower_indices, read_element
from optdsl.frontend.lowering.model_wide import global_states
from optdsl.frontend.lowering.request import TracedAssignment
from optdsl.frontend.lowering.state_table import PARAM
from optdsl.frontend.lowering.values import ErrorValue, Value, iter_leaves
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.labels import is_global_label
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime


def assign_targets(
    context: LoweringContext, statement: syntax.Assign | syntax.For, result: Value, span: Span
) -> None:
    """Assign `result`, whose source is at `span`. With several targets, unpack it."""
    target_count = len(statement.targets)
    context.add_cost(span, target_count - 1)
    values: tuple[Value, ...] = (ErrorValue(),) * target_count
    with context.recover_from_errors():
        values = (result,) if target_count == 1 else lists.unpack_list(result, target_count, span)
    names = walk.list_assigned_names(statement)
    for target, name, value in zip(statement.targets, names, values, strict=True):
        if isinstance(target, syntax.Subscript):
            value = _replace_element(context, name, target, value)
        _assign_name(context, name.text, value, span, statement.span)
        if context.observe_expression:
            context.observe_expression(name, value)


def _replace_element(
    context: LoweringContext, name: syntax.Name, target: syntax.Subscript, value: Value
) -> Value:
    """Return the value that `name` has after `target`, a subscript of it, is set to `value`."""
    chain = [target]
    while isinstance(chain[0].value, syntax.Subscript):
        chain.insert(0, chain[0].value)
    containers = [lower_expression(context, name)]
    levels = [(lower_indices(context, subscript), subscript.span) for subscript in chain]
    for indices, span in levels[:-1]:
        containers.append(read_element(context, containers[-1], indices, span))
    for container, (indices, span) in zip(containers[::-1], levels[::-1], strict=True):
        if isinstance(container, tuple):
            value = lists.write_list(context, container, indices, value, span)
        else:
            tensor = context.graph.convert_to_real(container, span)
            element = context.graph.convert_to_real(value, span)
            value = subscripts.write_subscript(context, tensor, indices, element, span)
    return value


def _assign_name(
    context: LoweringContext, name: str, value: Value, span: Span, statement_span: Span
) -> None:
    frame, graph = context.frame, context.graph
    previous = frame.variables.get(name, ())
    if name == PARAM or name in frame.state_labels:
        label = frame.state_labels.get(name, PARAM)
        if label not in context.state_table.leaves:
            return
        value = graph.convert_to_real(value, span)
        if is_global_label(label):
            global_states.check_global_assignment(context, name, value, span)
        value = context.state_table.write_value(label, value, span)
    elif name == "grad" and isinstance(value, Node) and not value.is_tensor:
        value = frame.variables[name] = graph.broadcast_to_parameter(value, "`grad`", span)
    else:
        frame.variables[name] = value
    for path, node in _list_traced_nodes(context, value, previous, span) if name != "_" else ():
        graph.names.setdefault(node, name)
        qualified_name = name if name == PARAM else frame.prefix + name + frame.iteration_suffix
        conditions = tuple(condition.node for condition in context.path_conditions)
        context.add_cost(span, len(conditions) // 64)
        assignment = TracedAssignment(qualified_name + path, node, conditions, statement_span)
        context.assignments.append(assignment)


def _list_traced_nodes(
    context: LoweringContext, value: Value, previous: Value, span: Span
) -> list[tuple[str, Node]]:
    """List what `trace` shows: a node, or a list's computed elements that `previous` lacks."""
    if not isinstance(value, tuple):
        return [("", value)] if isinstance(value, Node) else []
    previous_ids = set(map(id, previous if isinstance(previous, tuple) else ()))
    leaves = [
        leaf
        for index, item in enumerate(value)
        if id(item) not in previous_ids
        for leaf in iter_leaves(item, f".{index}")
    ]
    nodes = [
        (path, leaf)
        for path, leaf in leaves
        if isinstance(leaf, Node) and leaf.binding_time > BindingTime.CONSTANT
    ]
    context.add_cost(span, len(nodes) + len(leaves) // 8 + (len(value) + len(previous_ids)) // 128)
    return nodes

"""Lowers the declarative statements: `state`, `input`, `require` and `evaluate`."""

from collections.abc import Iterator

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Note
from optdsl.diagnostics.source import Span
from optdsl.frontend import nested_lists
from optdsl.frontend.lowering import lists
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.expressions import lower_boolean, lower_expression, lower_real
from optdsl.frontend.lowering.state_table import PARAM
from optdsl.frontend.lowering.values import CascadingError, ErrorValue, LoweringError, list_nodes
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.nodes import Node, collect_ancestors, substitute_operands
from optdsl.ir.ops import BindingTime, Op, OpKind
from optdsl.ir.types import Type


def declare_state(context: LoweringContext, statement: syntax.StateStatement) -> None:
    frame, state_table, name = context.frame, context.state_table, statement.name.text
    label = frame.prefix + name
    initial_value = lower_initial_value(context, statement, label)
    state_table.declare_state(label, initial_value, frame.counter, statement.span)
    for node in (state_table.leaves[label], state_table.read_value(label)):
        context.graph.names.setdefault(node, name)


def lower_initial_value(
    context: LoweringContext, statement: syntax.StateStatement, label: str
) -> Node:
    """Also bind the state's name to `label`, and raise if it cannot be declared here."""
    try:
        initial_value = lower_real(context, statement.value)
    finally:
        context.frame.state_labels[statement.name.text] = label
    if note := _describe_enclosing_condition(context):
        raise LoweringError(
            Code.STATE_UNDER_CONDITION,
            "a state cannot be declared under a run-time condition, or after a run-time `return`",
            statement.span,
            "move it to the top, or into a transform and call that here",
            note,
        )
    context.reject_tensor_conditions("`state`", statement.span)
    return initial_value


def _describe_enclosing_condition(context: LoweringContext) -> Note | None:
    """Return a note on the outermost path condition inside the current call, if there is one."""
    depth = context.frame.condition_depth
    if len(context.path_conditions) <= depth:
        return None
    return Note("this is known only during the update", context.path_conditions[depth].span)


def declare_input(context: LoweringContext, statement: syntax.Input) -> None:
    graph, spec, name = context.graph, context.graph.parameter_spec, statement.name.text
    if name not in context.inputs:
        shape = graph.shape if statement.like_param else None
        storage = (statement.like_param and spec.input_dtype) or spec.compute_dtype
        leaf = Node(Op.INPUT, (), Type(shape), 0, name, storage=storage, span=statement.span)
        context.inputs[name] = graph.add_node(leaf)
        graph.names[leaf] = name
    leaf = context.frame.variables[name] = context.inputs[name]
    if leaf.is_tensor != statement.like_param:
        assert leaf.span
        context.frame.variables[name] = ErrorValue()
        message = f"the input `{name}` is declared both as a scalar and as a tensor"
        note = Note("the other declaration", leaf.span)
        raise LoweringError(Code.INPUT_CONFLICT, message, statement.span, "rename one", note)


def lower_require(context: LoweringContext, statement: syntax.Require) -> None:
    if note := _describe_enclosing_condition(context):
        raise LoweringError(
            Code.REQUIRE_AT_RUN_TIME,
            "`require` cannot appear under a run-time condition, or after a run-time `return`",
            statement.span,
            "move it to the top",
            note,
        )
    for clause in _split_conjunction(statement.condition):
        test = lower_boolean(context, clause)
        if test.binding_time is BindingTime.SCHEDULED:
            context.step_checks.append(test)
        elif test.binding_time > BindingTime.SCHEDULED:
            _reject_runtime_locals(context, clause)
        is_known = test.binding_time <= context.graph.known_binding_time
        if is_known and not _is_satisfied(context, test):
            default_message = f"`{' '.join(clause.span.text.split())}` does not hold"
            message = statement.message or default_message
            message += _format_variable_values(context, clause)
            context.raise_fatal_error(Code.REQUIRE_FAILED, message, clause.span)


def _is_satisfied(context: LoweringContext, test: Node) -> bool:
    outcome = context.graph.get_static_value(test)
    return bool(context.graph.evaluate_node(test) if outcome is None else outcome)


def _split_conjunction(condition: syntax.Expression) -> Iterator[syntax.Expression]:
    """Yield the operands of an `and`, so that a diagnostic can point at the one that fails."""
    if isinstance(condition, syntax.Logical) and condition.operator == "and":
        yield from condition.operands
    else:
        yield condition


def collect_variables(context: LoweringContext, expression: syntax.Expression) -> list[syntax.Name]:
    nodes = list(walk.iter_nodes(expression))
    context.add_cost(expression.span, len(nodes) // 4)
    names = (node for node in nodes if isinstance(node, syntax.Name))
    return [name for name in names if name.text in context.frame.variables]


def _reject_runtime_locals(context: LoweringContext, clause: syntax.Expression) -> None:
    """Raise if the `require` clause reads a run-time value that was computed in this call.

    If the caller passed a run-time value as an argument, the requirement is skipped instead.
    """
    frame = context.frame
    argument_names = {parameter.name.text for parameter in frame.definition.declaration.parameters}
    context.add_cost(clause.span, len(argument_names) // 16)

    def is_runtime_value(name: str) -> bool:
        nodes = list_nodes(frame.variables[name])
        context.add_cost(clause.span, len(nodes) // 64)
        return any(node.binding_time > BindingTime.SCHEDULED for node in nodes)

    if frame.call_span and any(map(is_runtime_value, argument_names)):
        return
    for name in collect_variables(context, clause):
        if is_runtime_value(name.text) and name.text not in argument_names:
            message = f"`require` cannot read `{name.text}`, which is known only during the update"
            fix = "to skip an update instead, write `if ...: return`"
            raise LoweringError(Code.REQUIRE_AT_RUN_TIME, message, name.span, fix)


def _format_variable_values(context: LoweringContext, clause: syntax.Expression) -> str:
    """Format the known values of the variables in `clause`, as in ` (lr = -1)`."""
    graph, entries = context.graph, {}
    for name in collect_variables(context, clause):
        value = context.frame.variables[name.text]
        if isinstance(value, str):
            entries[name.text] = f'{name.text} = "{value}"'
        elif isinstance(value, tuple):
            items = lists.evaluate_list(graph, value)
            text = (
                f"a list of length {len(value)}"
                if items is None
                else nested_lists.format_list(items)
            )
            entries[name.text] = f"{name.text} = {text}"
        elif isinstance(value, Node) and value.binding_time <= graph.known_binding_time:
            entries[name.text] = f"{name.text} = {graph.evaluate_node(value):.12g}"
    return f" ({', '.join(entries.values())})" if entries else ""


def lower_evaluate(context: LoweringContext, statement: syntax.Evaluate) -> None:
    graph, span = context.graph, statement.value.span
    context.is_in_evaluate = True
    try:
        result = lower_expression(context, statement.value)
        value = graph.broadcast_to_parameter(result, "`param`", span)
    finally:
        context.is_in_evaluate = False
    for name in collect_variables(context, statement.value):
        _reject_transient_variable(context, name)
    # Until the call has run, its states are uninitialized.
    has_run = graph.apply_op(Op.GREATER, span, context.frame.counter, graph.add_constant(0))
    fallback = context.evaluation_value or context.state_table.leaves[PARAM]
    value = _remove_step_increment(context, value, span)
    context.evaluation_value = graph.add_select(has_run, value, fallback, span)


def _remove_step_increment(context: LoweringContext, value: Node, span: Span) -> Node:
    """Rewrite each `step` in `value`, also in locals and arguments, from `count + 1` to `count`.

    An `evaluate` runs after the update, which has already incremented the counters.
    """
    graph = context.graph
    replacements: dict[Node, Node] = {}
    for node in collect_ancestors([value]):
        if node.op is Op.ADD and node.operands[0].op is Op.COUNT:
            step = graph.apply_op(Op.ADD, span, node.operands[0], graph.add_constant(0))
            graph.names[step] = "step"
            replacements[node] = step
        else:
            substituted = substitute_operands(node, replacements)
            replacements[node] = node if substituted is node else graph.add_node(substituted)
    context.add_cost(span, len(replacements) // 8)
    return replacements[value]


def _reject_transient_variable(context: LoweringContext, name: syntax.Name) -> None:
    """Raise if the variable `name` depends on data that exists only during an update."""
    value = context.frame.variables[name.text]
    if isinstance(value, ErrorValue):
        raise CascadingError
    if name.text in context.frame.state_labels:
        return
    nodes = list_nodes(value)
    sources = collect_ancestors(nodes, stop=context.persistent_nodes.__contains__)
    context.add_cost(name.span, (len(nodes) + len(sources)) // 8)
    if any(
        node.op.kind is not OpKind.ELEMENTWISE and node.binding_time is BindingTime.DATA
        for node in sources
    ):
        message = f"`evaluate` cannot read `{name.text}`, which exists only during an update"
        fix = "recompute it here from `param`, states and arguments, or store it in a state"
        raise LoweringError(Code.EVALUATE_READS, message, name.span, fix)
    context.persistent_nodes.update(sources)

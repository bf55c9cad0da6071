"""Lowers `global state`, `metric` and input defaults."""

import math

from optdsl.diagnostics.codes import Code
from optdsl.frontend.lowering import declarations
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.expressions import lower_real
from optdsl.frontend.lowering.model_wide import global_states
from optdsl.frontend.lowering.request import TracedAssignment
from optdsl.frontend.lowering.values import ErrorValue, LoweringError
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.labels import GLOBAL_PREFIX, METRIC_PREFIX
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime, Op


def declare_global_state(context: LoweringContext, statement: syntax.StateStatement) -> None:
    frame, state_table, name = context.frame, context.state_table, statement.name.text
    label = GLOBAL_PREFIX + frame.prefix + name
    initial_value = declarations.lower_initial_value(context, statement, label)
    frame.declaration_conditions[name] = frozenset(frame.static_conditions)
    global_states.check_global_assignment(context, name, initial_value, statement.value.span)
    # An argument is a constant unless it is passed, which must not change the set of counters.
    is_constant = initial_value.binding_time is BindingTime.CONSTANT
    counter = frame.counter
    if not is_constant or declarations.collect_variables(context, statement.value):
        counter = global_states.get_global_counter(context, statement.span)
    state_table.declare_state(label, initial_value, counter, statement.span)
    # Another parameter's branch may read it, even if this one's does not.
    state_table.pinned_keys.add(state_table.leaves[label].key)
    for node in (state_table.leaves[label], state_table.read_value(label)):
        context.graph.names.setdefault(node, name)


def declare_defaulted_input(context: LoweringContext, statement: syntax.Input) -> None:
    """Lower the input if the update receives it, and otherwise its default."""
    assert statement.default
    frame, graph, state_table = context.frame, context.graph, context.state_table
    name, span = statement.name.text, statement.default.span
    if name in graph.parameter_spec.given_inputs:
        # Updates with and without the input share one state.
        state_table.pinned_keys.update(
            f"{Op.STATE}:{frame.state_labels[node.text]}"
            for node in walk.iter_nodes(statement.default)
            if isinstance(node, syntax.Name) and node.text in frame.state_labels
        )
        declarations.declare_input(context, statement)
        return
    value: Node | ErrorValue = ErrorValue()
    try:
        default = lower_real(context, statement.default)
        if statement.like_param:
            value = graph.broadcast_to_parameter(default, f"the input `{name}`", span)
        elif default.is_tensor:
            message = f"the default of the scalar input `{name}` is a tensor"
            fix = f"reduce it, or write `input {name} like param = ...`"
            raise LoweringError(Code.WRONG_KIND, message, span, fix)
        else:
            value = _defer_to_run_time(context, default, statement)
    finally:
        frame.variables[name] = value


def _defer_to_run_time(context: LoweringContext, value: Node, statement: syntax.Input) -> Node:
    """Return a copy of `value` that cannot decide a compile-time condition, as an input cannot."""
    graph = context.graph
    deferred = graph.apply_op(Op.MULTIPLY, statement.span, value, graph.add_constant(1))
    object.__setattr__(deferred, "binding_time", BindingTime.DATA)
    graph.names[deferred] = statement.name.text
    return deferred


def lower_metric(context: LoweringContext, statement: syntax.Metric) -> None:
    """Store the value in a scalar state, which is dead code without the option `metrics`."""
    frame, span = context.frame, statement.value.span
    value, name = lower_real(context, statement.value), statement.name.text
    if value.is_tensor:
        message = f"the metric `{name}` is a tensor; expected a scalar"
        raise LoweringError(Code.WRONG_KIND, message, span, "reduce it, as in `rms(x)`")
    conditions = tuple(condition.node for condition in context.path_conditions)
    if any(condition.is_tensor for condition in conditions):
        message = f"the metric `{name}` cannot be under a tensor condition"
        fix = "move it after the condition"
        raise LoweringError(Code.STATE_UNDER_TENSOR_CONDITION, message, statement.span, fix)
    qualified_name = frame.prefix + name + frame.iteration_suffix
    leaf = context.state_table.write_report(METRIC_PREFIX + qualified_name, value, math.nan, span)
    if context.graph.parameter_spec.has_metrics:
        context.state_table.pinned_keys.add(leaf.key)
    context.assignments.append(TracedAssignment(qualified_name, value, conditions, statement.span))

"""Inlines a call by symbolically executing the statements of its body on IR values."""

from collections.abc import Iterator, Sequence
from typing import assert_never

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering import (
    assignments,
    branches,
    declarations,
    lists,
    model_statements,
)
from optdsl.frontend.lowering.context import CallFrame, Condition, LoweringContext, ReturnPoint
from optdsl.frontend.lowering.expressions import (
    bind_closure,
    bind_inner_optimizer,
    lower_boolean,
    lower_expression,
)
from optdsl.frontend.lowering.model_wide import global_states, overrides
from optdsl.frontend.lowering.request import InlinedCall
from optdsl.frontend.lowering.values import (
    CascadingError,
    Closure,
    ErrorValue,
    LoweringError,
    Value,
)
from optdsl.frontend.syntax import ast as syntax
from optdsl.ir.nodes import STEP_LABEL, Node


def inline_call(
    context: LoweringContext, closure: Closure, prefix: str, call_span: Span | None
) -> Value | None:
    """Lower the body of `closure` and return its result. The outermost call has no `call_span`."""
    declaration = closure.definition.declaration
    counter = _select_counter(context, prefix, call_span)
    frame = CallFrame(closure.definition, prefix, call_span, len(context.path_conditions), counter)
    if context.frames and "grad" in context.frame.variables:
        frame.variables["grad"] = context.frame.variables["grad"]
    elif "grad" in closure.arguments:
        frame.variables["grad"] = closure.arguments["grad"]
    context.add_cost(call_span or declaration.span, len(closure.arguments) // 16)
    for key in closure.scheduled_keys:
        context.step_counters.setdefault(key, counter.label)
    if declaration.kind in ("optimizer", "transform"):
        context.calls.append(InlinedCall(declaration.name.text, prefix, counter.label))
        overrides.record_learning_rate(context, closure, call_span or declaration.span)
    context.frames.append(frame)
    try:
        for parameter in declaration.parameters:
            name = parameter.name.text
            # Bound one at a time, so that a later argument cannot shadow a parameter attribute in
            # an earlier default.
            if name in closure.arguments:
                frame.variables[name] = closure.arguments[name]
            elif parameter.default:
                frame.variables[name] = lower_expression(context, parameter.default)
            if isinstance(value := frame.variables[name], Node):
                context.graph.names.setdefault(value, name)
        diagnostic_count = len(context.diagnostics)
        if not _lower_block(context, declaration.body):
            _lower_implicit_return(context, has_errors=len(context.diagnostics) > diagnostic_count)
        result = _merge_return_points(context)
        global_states.finish_global_states(context, call_span or declaration.span)
        return result
    finally:
        del context.path_conditions[frame.condition_depth :]
        context.frames.pop()


def _select_counter(context: LoweringContext, prefix: str, call_span: Span | None) -> Node:
    """Return the caller's step counter, or a new one if only some steps make the call."""
    if call_span is None:
        return context.update_counter
    conditions = context.path_conditions
    own_conditions = conditions[context.frame.condition_depth :]
    if all(context.graph.is_step_invariant(condition.node) for condition in own_conditions):
        return context.frame.counter
    context.add_cost(call_span, len(conditions) // 16)
    scalar_conditions = [condition for condition in conditions if not condition.node.is_tensor]
    is_reached = branches.build_conjunction(context.graph, scalar_conditions, call_span)
    return context.state_table.add_counter(prefix + STEP_LABEL, is_reached)


def _lower_implicit_return(context: LoweringContext, has_errors: bool) -> None:
    declaration = context.frame.definition.declaration
    if declaration.kind != "optimizer":
        if has_errors:
            raise CascadingError
        name = declaration.name
        message = f"`{name.text}` can reach its end without a `return`"
        raise LoweringError(Code.NO_RETURN, message, name.span, "end it with a `return`")
    _add_return_point(context, None, declaration.span)


def _add_return_point(context: LoweringContext, value: Value | None, span: Span) -> None:
    conditions = tuple(context.path_conditions[context.frame.condition_depth :])
    state_values = context.state_table.current_values
    context.add_cost(span, len(conditions) // 16 + len(state_values) // 256)
    context.frame.return_points.append(ReturnPoint(conditions, value, dict(state_values), span))


def _merge_return_points(context: LoweringContext) -> Value | None:
    graph, state_table = context.graph, context.state_table
    *earlier_points, last_point = context.frame.return_points
    result, state_table.current_values = last_point.value, last_point.state_values
    for point in reversed(earlier_points):
        context.add_cost(point.span, len(point.state_values) // 32)
        is_reached = branches.build_conjunction(graph, point.conditions, point.span)
        state_table.merge_values(is_reached, point.state_values, point.span)
        if point.value is not None and result is not None:
            condition = Condition(is_reached, point.span)
            result = branches.select_value(context, condition, point.value, result)
    return result


def _lower_block(context: LoweringContext, body: Sequence[syntax.Statement]) -> bool:
    """Lower `body`, and return whether every path through it has returned."""
    for statement in body:
        with context.recover_from_errors(), context.enter_nested(statement.span):
            if _lower_statement(context, statement):
                return True
    return False


def _lower_statement(context: LoweringContext, statement: syntax.Statement) -> bool:
    match statement:
        case syntax.Assign():
            result = _try_lower_expression(context, statement.value)
            assignments.assign_targets(context, statement, result, statement.value.span)
        case syntax.If():
            return _lower_if(context, statement.branches, statement.otherwise)
        case syntax.Repeat():
            _lower_repeat(context, statement)
        case syntax.For():
            _lower_for(context, statement)
        case syntax.Return():
            value = _try_lower_expression(context, statement.value) if statement.value else None
            _add_return_point(context, value, statement.span)
            return True
        case syntax.CallStatement():
            _lower_optimizer_call(context, statement.call)
        case syntax.StateStatement(is_global=True):
            model_statements.declare_global_state(context, statement)
        case syntax.Input() if statement.default:
            model_statements.declare_defaulted_input(context, statement)
        case syntax.Metric():
            model_statements.lower_metric(context, statement)
        case syntax.StateStatement():
            declarations.declare_state(context, statement)
        case syntax.Input():
            declarations.declare_input(context, statement)
        case syntax.Require():
            declarations.lower_require(context, statement)
        case syntax.Evaluate():
            declarations.lower_evaluate(context, statement)
        case _:
            assert_never(statement)
    return False


def _try_lower_expression(context: LoweringContext, expression: syntax.Expression) -> Value:
    with context.recover_from_errors():
        return lower_expression(context, expression)
    return ErrorValue()


def _lower_if(
    context: LoweringContext, arms: Sequence[syntax.Branch], else_body: Sequence[syntax.Statement]
) -> bool:
    static_conditions = context.frame.static_conditions
    depth = len(static_conditions)
    try:
        for index, arm in enumerate(arms):
            test = lower_boolean(context, arm.condition)
            outcome = context.graph.get_static_value(test)
            if outcome is None:
                return _lower_runtime_if(context, test, arm, arms[index + 1 :], else_body)
            static_conditions.append(Condition(test, arm.condition.span))
            if outcome:
                return _lower_block(context, arm.body)
        return _lower_block(context, else_body)
    finally:
        del static_conditions[depth:]


def _lower_runtime_if(
    context: LoweringContext,
    test: Node,
    arm: syntax.Branch,
    remaining_arms: Sequence[syntax.Branch],
    else_body: Sequence[syntax.Statement],
) -> bool:
    def lower_else() -> bool:
        with context.recover_from_errors():
            return _lower_if(context, remaining_arms, else_body)
        return False

    with context.enter_nested(arm.condition.span):
        condition = Condition(test, arm.condition.span)
        return branches.lower_runtime_branch(
            context, condition, lambda: _lower_block(context, arm.body), lower_else
        )


def _lower_repeat(context: LoweringContext, statement: syntax.Repeat) -> None:
    span = statement.count.span
    count_value = lower_expression(context, statement.count)
    count = context.graph.require_static_integer(count_value, "a `repeat` count", span)
    if not 0 <= count <= limits.MAX_REPEAT_COUNT:
        message = f"a `repeat` count must be from 0 to {limits.MAX_REPEAT_COUNT}, not {count:g}"
        raise LoweringError(Code.BAD_COUNT if count < 0 else Code.LIMIT, message, span)
    for _ in _iter_iterations(context.frame, count):
        _lower_block(context, statement.body)


def _lower_for(context: LoweringContext, statement: syntax.For) -> None:
    span = statement.iterable.span
    # After an error, one iteration on an `ErrorValue` finds the independent errors of the body.
    items: tuple[Value, ...] = (ErrorValue(),)
    with context.recover_from_errors():
        iterable = lower_expression(context, statement.iterable)
        lists.reject_unknown_list_name(context.graph, iterable, span)
        items = lists.require_list(iterable, "`for`", span)
    for index in _iter_iterations(context.frame, len(items)):
        with context.recover_from_errors():
            assignments.assign_targets(context, statement, items[index], span)
        _lower_block(context, statement.body)


def _iter_iterations(frame: CallFrame, count: int) -> Iterator[int]:
    """Yield each iteration's index, and append it to the labels that the iteration creates."""
    outer_suffix = frame.iteration_suffix
    for index in range(count):
        frame.iteration_suffix = f"{outer_suffix}[{index}]"
        yield index
    frame.iteration_suffix = outer_suffix


def _lower_optimizer_call(context: LoweringContext, call: syntax.Call) -> None:
    frame, name = context.frame, call.function.text
    argument = None if call.arguments else frame.variables.get(name)
    definition = frame.definition.module.resolve_name(name)
    if (
        not isinstance(argument, Closure)
        and definition
        and definition.declaration.kind == "optimizer"
        and _has_required_arguments(call, definition.declaration)
    ):
        closure = bind_closure(context, call, definition)
    else:
        closure = bind_inner_optimizer(context, call)
    context.inline_call(context, closure, context.get_call_site_label(call) + "/", call.span)


def _has_required_arguments(call: syntax.Call, callee: syntax.Declaration) -> bool:
    # The checker has matched the arguments of every call that has some. A call without arguments
    # may refer either to `callee` or to an inner optimizer of the same name.
    return bool(call.arguments) or all(parameter.default for parameter in callee.parameters)

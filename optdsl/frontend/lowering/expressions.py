"""Lowers expressions to values. Calls of declarations are inlined."""

import math
from typing import assert_never

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Note
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering import (
    attributes,
    branches,
    intrinsics,
    lists,
    subscripts,
)
from optdsl.frontend.lowering.context import Condition, LoweringContext
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.model_wide import global_states, overrides
from optdsl.frontend.lowering.state_table import PARAM
from optdsl.frontend.lowering.tensors.linear_algebra import multiply_matrices, transpose_matrices
from optdsl.frontend.lowering.values import (
    CallArgument,
    CascadingError,
    Closure,
    ErrorValue,
    Index,
    LoweringError,
    PartiallyDefined,
    SingleIndex,
    SliceIndex,
    Value,
    describe_value,
)
from optdsl.frontend.semantic import builtins
from optdsl.frontend.semantic.modules import Definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime, Op

OPERATORS = {
    "+": Op.ADD,
    "-": Op.SUBTRACT,
    "*": Op.MULTIPLY,
    "/": Op.DIVIDE,
    "%": Op.MODULO,
    "^": Op.POWER,
    "<": Op.LESS,
    "<=": Op.LESS_EQUAL,
    ">": Op.GREATER,
    ">=": Op.GREATER_EQUAL,
    "==": Op.EQUAL,
    "!=": Op.NOT_EQUAL,
}


def lower_expression(context: LoweringContext, expression: syntax.Expression) -> Value:
    with context.enter_nested(expression.span):
        match expression:
            case syntax.Constant(value=str(text)):
                value: Value = text
            case syntax.Constant(value=number):
                value = context.graph.add_constant(float(number), isinstance(number, bool))
            case syntax.Name():
                value = _lower_name(context, expression)
            case syntax.Unary():
                value = _lower_unary(context, expression)
            case syntax.Arithmetic():
                value = _lower_arithmetic(context, expression)
            case syntax.Comparison():
                value = _lower_comparison(context, expression)
            case syntax.Logical():
                value = _lower_logical(context, expression)
            case syntax.Membership():
                value = _lower_membership(context, expression)
            case syntax.Conditional():
                value = _lower_conditional(context, expression)
            case syntax.Call():
                value = _lower_call(context, expression)
            case syntax.ArgumentAccess():
                inner = _lower_inner_optimizer(context, expression.optimizer, expression.span)
                value = overrides.read_argument(context, inner, expression.name, lower_expression)
            case syntax.ListLiteral():
                items = tuple(lower_expression(context, item) for item in expression.items)
                value = lists.check_list_size(context, items, expression.span)
            case syntax.Subscript():
                container = lower_expression(context, expression.value)
                indices = lower_indices(context, expression)
                value = read_element(context, container, indices, expression.span)
            case _:
                assert_never(expression)
    if context.observe_expression:
        context.observe_expression(expression, value)
    return value


def lower_real(context: LoweringContext, expression: syntax.Expression) -> Node:
    return context.graph.convert_to_real(lower_expression(context, expression), expression.span)


def lower_boolean(context: LoweringContext, expression: syntax.Expression) -> Node:
    return context.graph.convert_to_boolean(lower_expression(context, expression), expression.span)


def lower_indices(context: LoweringContext, subscript: syntax.Subscript) -> list[Index]:
    indices: list[Index] = []
    for index in subscript.indices:
        if isinstance(index, syntax.Slice):
            start, stop, step = (
                lower_expression(context, bound) if bound else None
                for bound in (index.start, index.stop, index.step)
            )
            indices.append(SliceIndex(start, stop, step, index.span))
        elif isinstance(index, syntax.EllipsisIndex):
            indices.append(index)
        else:
            indices.append(SingleIndex(lower_expression(context, index), index.span))
    return indices


def read_element(
    context: LoweringContext, container: Value, indices: list[Index], span: Span
) -> Value:
    if isinstance(container, tuple):
        return lists.read_list(context, container, indices, span)
    tensor = context.graph.convert_to_real(container, span)
    return subscripts.read_subscript(context, tensor, indices, span)


def _lower_name(context: LoweringContext, name: syntax.Name) -> Value:
    frame, graph, state_table = context.frame, context.graph, context.state_table
    if name.text == PARAM or name.text in frame.state_labels:
        label = frame.state_labels.get(name.text, PARAM)
        if label not in state_table.leaves:
            raise CascadingError
        if context.is_in_evaluate:
            return state_table.leaves[label]
        return state_table.read_value(label)
    if name.text == "step":
        context.reject_tensor_conditions("`step`", name.span)
        step = graph.apply_op(Op.ADD, name.span, frame.counter, graph.add_constant(1))
        graph.names[step] = "step"
        return step
    match frame.variables.get(name.text):
        case None if name.text == builtins.GLOBAL_STEP:
            return global_states.lower_global_step(context, name.span)
        case None if name.text in builtins.CONSTANTS:
            return graph.add_constant(math.pi if name.text == "pi" else math.inf)
        case None if name.text in builtins.PARAMETER_ATTRIBUTES:
            return attributes.lower_attribute(context, name.text, name.span)
        case None if not _is_assigned(frame.definition, name.text):
            # The checker has not seen a library file.
            raise LoweringError(Code.UNKNOWN_NAME, f"unknown name `{name.text}`", name.span)
        case None:
            message = f"`{name.text}` is set only in a branch that is not taken"
            raise LoweringError(Code.NOT_SET, message, name.span, "give it a value before the `if`")
        case PartiallyDefined(conflict=conflict) if conflict:
            note = Note(f"`{name.text}` is merged here, after this condition", conflict.span)
            raise LoweringError(conflict.code, conflict.message, name.span, conflict.fix, note)
        case PartiallyDefined(span=span):
            message = f"`{name.text}` is set on only one path of a run-time condition"
            fix = "give it a value before the `if`, or in an `else`"
            note = Note("this is known only during the update", span)
            raise LoweringError(Code.SET_ON_ONE_PATH, message, name.span, fix, note)
        case ErrorValue():
            raise CascadingError
        case value:
            return value


def _lower_unary(context: LoweringContext, expression: syntax.Unary) -> Node:
    graph, span = context.graph, expression.span
    if expression.operator == "not":
        return graph.apply_op(Op.NOT, span, lower_boolean(context, expression.operand))
    operand = lower_real(context, expression.operand)
    if expression.operator == ".T":
        matrix = graph.require_matrix(operand, "`.T`", expression.operand.span)
        return transpose_matrices(graph, matrix, span)
    return graph.apply_op(Op.NEGATE, span, operand) if expression.operator == "-" else operand


def _lower_arithmetic(context: LoweringContext, expression: syntax.Arithmetic) -> Value:
    graph = context.graph
    first, left_span = lower_expression(context, expression.first), expression.first.span
    if isinstance(first, tuple):
        for chained in expression.rest:
            operand = lower_expression(context, chained.operand)
            first = lists.concatenate_lists(context, first, chained, operand)
        return first
    left = graph.convert_to_real(first, left_span)
    for chained in expression.rest:
        right, right_span = lower_real(context, chained.operand), chained.operand.span
        span = left_span.extend_to(right_span)
        if chained.operator == "@":
            left = graph.require_matrix(left, "`@`", left_span)
            right = graph.require_matrix(right, "`@`", right_span)
            left = multiply_matrices(graph, left, right, span)
        else:
            left = graph.apply_op(OPERATORS[chained.operator], span, left, right)
        left_span = span
    return left


def _is_assigned(definition: Definition, name: str) -> bool:
    """Return whether any statement of `definition` assigns or declares the variable `name`."""
    for node in walk.iter_nodes(definition.declaration):
        targets = walk.list_assigned_names(node)
        if isinstance(node, syntax.StateStatement | syntax.Input):
            targets = [node.name]
        if any(target.text == name for target in targets):
            return True
    return False


def _compare_values(
    graph: GraphBuilder, operator: str, left: Value, right: Value, span: Span
) -> Node:
    if isinstance(left, str) or isinstance(right, str):
        # A list equals no string, so that an argument can be a list or the name of one.
        is_comparable = isinstance(left, str | tuple) and isinstance(right, str | tuple)
        if not (is_comparable and operator in ("==", "!=")):
            operands = f"{describe_value(left)} and {describe_value(right)}"
            message = f"cannot compare {operands} with `{operator}`"
            raise LoweringError(Code.WRONG_KIND, message, span)
        if isinstance(left, str) and isinstance(right, str):
            graph.compared_strings.update([(left, right), (right, left)])
            if isinstance(left, attributes.RoleValue) or isinstance(right, attributes.RoleValue):
                is_equal = attributes.compare_role(graph, left, right, span)
                return is_equal if operator == "==" else graph.apply_op(Op.NOT, span, is_equal)
        return graph.add_constant((left == right) == (operator == "=="), is_boolean=True)
    return graph.apply_op(OPERATORS[operator], span, left, right)


def _combine_tests(graph: GraphBuilder, op: Op, tests: list[Node], span: Span) -> Node:
    """Combine `tests` with `Op.AND` or `Op.OR`. One static test can short-circuit the result."""
    short_circuit_value = op is Op.OR
    if any(test.binding_time > BindingTime.ATTRIBUTE for test in tests):
        for test in tests:
            if graph.get_static_value(test) == short_circuit_value:
                return graph.add_constant(short_circuit_value, is_boolean=True)
        tests = [test for test in tests if test.binding_time > BindingTime.ATTRIBUTE]
    result = tests[0]
    for test in tests[1:]:
        result = graph.apply_op(op, span, result, test)
    return result


def _lower_comparison(context: LoweringContext, expression: syntax.Comparison) -> Node:
    left, tests = lower_expression(context, expression.first), []
    for chained in expression.rest:
        right = lower_expression(context, chained.operand)
        tests.append(_compare_values(context.graph, chained.operator, left, right, expression.span))
        left = right
    return _combine_tests(context.graph, Op.AND, tests, expression.span)


def _lower_membership(context: LoweringContext, expression: syntax.Membership) -> Node:
    graph, span = context.graph, expression.span
    item = lower_expression(context, expression.item)
    options_value, options_span = (
        lower_expression(context, expression.options),
        expression.options.span,
    )
    options = lists.require_list(options_value, "`in`", options_span)
    tests = [_compare_values(graph, "==", item, option, options_span) for option in options]
    tests = tests or [graph.add_constant(False, is_boolean=True)]
    is_member = _combine_tests(graph, Op.OR, tests, span)
    return graph.apply_op(Op.NOT, span, is_member) if expression.negated else is_member


def _lower_logical(context: LoweringContext, expression: syntax.Logical) -> Node:
    graph, op = context.graph, Op[expression.operator.upper()]
    short_circuit_value = op is Op.OR
    diagnostic_count = len(context.diagnostics)
    tests: list[Node] = []
    first_error: LoweringError | CascadingError | None = None
    short_circuit_test: Node | None = None
    for operand in expression.operands:
        if short_circuit_test and _has_side_effects(context, operand):
            break
        try:
            tests.append(test := lower_boolean(context, operand))
        except (LoweringError, CascadingError) as error:
            first_error = first_error or error
        else:
            is_static = test.binding_time <= BindingTime.ATTRIBUTE
            if is_static and graph.evaluate_node(test) == short_circuit_value:
                short_circuit_test = short_circuit_test or test
    is_complete = (
        len(tests) == len(expression.operands) and len(context.diagnostics) == diagnostic_count
    )
    if short_circuit_test and not is_complete:
        # `ndim == 2 and norm(grad.T) > 0` is valid for a vector: the operand that fails is dead.
        context.truncate_diagnostics(diagnostic_count)
        graph.get_static_value(short_circuit_test)  # Adds the guard.
        return graph.add_constant(short_circuit_value, is_boolean=True)
    if first_error:
        raise first_error
    return _combine_tests(graph, op, tests, expression.span)


def _has_side_effects(context: LoweringContext, expression: syntax.Expression) -> bool:
    """Return whether it may contribute to a global reduction, or reach an `input` or `require`."""
    nodes = list(walk.iter_nodes(expression))
    context.add_cost(expression.span, len(nodes) // 4)
    names = (node.function.text for node in nodes if isinstance(node, syntax.Call))
    module = context.frame.definition.module
    model_wide = builtins.GLOBAL_REDUCTIONS | builtins.MODEL_EVALUATIONS
    return any(name in model_wide or module.resolve_name(name) for name in names)


def _lower_conditional(context: LoweringContext, expression: syntax.Conditional) -> Value:
    test = lower_boolean(context, expression.condition)
    if (outcome := context.graph.get_static_value(test)) is not None:
        return lower_expression(context, expression.then if outcome else expression.otherwise)
    return branches.lower_conditional_expression(
        context,
        Condition(test, expression.condition.span),
        lambda: lower_expression(context, expression.then),
        lambda: lower_expression(context, expression.otherwise),
    )


def _lower_call(context: LoweringContext, call: syntax.Call) -> Value:
    name = call.function.text
    definition = context.frame.definition.module.resolve_name(name)
    if definition is None and name not in builtins.FUNCTIONS:
        return bind_inner_optimizer(context, call)
    if definition is None:
        signature = builtins.FUNCTIONS[name]
        parameter_names = signature.required + signature.optional
        arguments = _lower_arguments(context, call, parameter_names)
        ordered = [arguments.pop(key) for key in parameter_names if key in arguments]
        ordered += arguments.values()
        if name == "len":
            return lists.lower_len(context, ordered[0].value, ordered[0].span)
        if name == "range":
            return lists.lower_range(context, [bound.value for bound in ordered], call.span)
        site = context.get_call_site_label(call)
        return intrinsics.lower_builtin_call(context, name, ordered, site, call.span)
    closure = bind_closure(context, call, definition)
    if definition.declaration.kind == "optimizer":
        return closure
    prefix = context.get_call_site_label(call) + "/"
    result = context.inline_call(context, closure, prefix, call.span)
    if result is None or isinstance(result, ErrorValue):
        raise CascadingError
    return result


def bind_closure(context: LoweringContext, call: syntax.Call, definition: Definition) -> Closure:
    parameter_names = tuple(parameter.name.text for parameter in definition.declaration.parameters)
    arguments = _lower_arguments(context, call, parameter_names)
    return Closure(definition, {name: argument.value for name, argument in arguments.items()})


def bind_inner_optimizer(context: LoweringContext, call: syntax.Call) -> Closure:
    """Return the optimizer that is the argument `call.function`, with the overrides of `call`."""
    inner = _lower_inner_optimizer(context, call.function, call.span)
    return overrides.override_arguments(context, inner, _lower_arguments(context, call, ()))


def _lower_inner_optimizer(context: LoweringContext, argument: syntax.Name, span: Span) -> Closure:
    name, inner = argument.text, lower_expression(context, argument)
    if not isinstance(inner, Closure):
        message = f"`{name}` must be an optimizer, but it is {describe_value(inner)}"
        declaration = context.frame.definition.declaration
        note = Note(f"`{name}` is an argument of this", declaration.name.span)
        fix = "pass one, as in `adamw(lr)`"
        raise LoweringError(Code.WRONG_KIND, message, span, fix, note)
    return inner


def _lower_arguments(
    context: LoweringContext, call: syntax.Call, parameter_names: tuple[str, ...]
) -> dict[str, CallArgument]:
    """Lower the arguments of `call`, keyed by parameter name or, if variadic, by index."""
    arguments = {}
    for index, argument in enumerate(call.arguments):
        name = parameter_names[index] if index < len(parameter_names) else str(index)
        value = lower_expression(context, argument.value)
        keyword = argument.keyword.text if argument.keyword else None
        arguments[keyword or name] = CallArgument(value, argument.value.span, keyword)
    return arguments

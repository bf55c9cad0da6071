"""Translates an expression to Python, with a description of its value."""

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from optdsl.frontend.semantic import builtins
from optdsl.frontend.syntax import ast as syntax
from optdsl.inspection.torch_export.code import (
    Code,
    ListDisplay,
    format_call,
    format_literal,
    join_items,
)
from optdsl.inspection.torch_export.intervals import Interval
from optdsl.inspection.torch_export.translation import (
    arithmetic,
    builtin_calls,
    calls,
    conditions,
    conversions,
)
from optdsl.inspection.torch_export.translation.scope import Need, Scope
from optdsl.inspection.torch_export.values import (
    Kind,
    Shape,
    Value,
    describe_literal,
    join_values,
    make_list,
    make_tensor,
)

_STEP = Value(Kind.INTEGER, is_runtime=True, bounds=Interval(1, 2**31))


def translate_expression(scope: Scope, node: syntax.Expression) -> Code:
    match node:
        case syntax.Constant():
            return _translate_constant(node)
        case syntax.Name():
            return _translate_name(scope, node)
        case syntax.Unary():
            return _translate_unary(scope, node)
        case syntax.Arithmetic():
            result = scope.translate(node.first)
            for chained in node.rest:
                right = scope.translate(chained.operand)
                result = arithmetic.apply_operator(
                    scope, chained.operator, result, right, node.span
                )
            return result
        case syntax.Comparison():
            return conditions.translate_comparison(scope, node)
        case syntax.Logical():
            return conditions.translate_logical(scope, node)
        case syntax.Membership():
            return conditions.translate_membership(scope, node)
        case syntax.Conditional():
            return conditions.translate_conditional(scope, node)
        case syntax.Call():
            return _translate_call(scope, node)
        case syntax.ArgumentAccess():
            return calls.translate_argument_access(scope, node)
        case syntax.ListLiteral():
            items = [scope.translate(item) for item in node.items]
            text, value = join_items(items), make_list([item.value for item in items])
            return ListDisplay(f"[{text}]", value) if node.has_brackets else Code(text, value)
        case syntax.Subscript():
            return read_subscript(scope, scope.translate(node.value), node)
        case _:
            assert_never(node)


def read_subscript(scope: Scope, container: Code, node: syntax.Subscript) -> Code:
    container = expand_container(scope, container, node)
    value = _describe_part(container.value, node.indices)
    steps = (x.step for x in node.indices if isinstance(x, syntax.Slice) and x.step)
    if container.value.can_be(Kind.ARRAY) and not all(
        isinstance(x, syntax.Constant) for x in steps
    ):
        return Code(format_call("read_part", container, *format_indices(scope, node)), value)
    indices = format_indices(scope, node, has_brackets=True)
    return Code(f"{container.format_operand()}[{join_items(indices)}]", value)


def expand_container(scope: Scope, container: Code, node: syntax.Subscript) -> Code:
    if container.value.can_be(Kind.LIST | Kind.STRING):
        return container
    return conversions.expand_to_shape(scope, container, node.span)


def format_indices(scope: Scope, node: syntax.Subscript, has_brackets: bool = False) -> list[str]:
    def format_integer(expression: syntax.Expression) -> str:
        return str(conversions.convert_to_integer(scope.translate(expression)))

    texts = []
    for index in node.indices:
        if not isinstance(index, syntax.Slice):
            texts.append(
                "..." if isinstance(index, syntax.EllipsisIndex) else format_integer(index)
            )
            continue
        expressions = (index.start, index.stop, index.step)[: 3 if index.step else 2]
        bounds = [x and format_integer(x) for x in expressions]
        colons = ":".join(bound or "" for bound in bounds)
        texts.append(colons if has_brackets else format_call("slice", *bounds))
    return texts


def _describe_part(
    container: Value, indices: Sequence[syntax.Expression | syntax.Slice | syntax.EllipsisIndex]
) -> Value:
    has_slice = any(isinstance(index, syntax.Slice) for index in indices)
    part = make_tensor(Shape.OTHER) if has_slice else make_tensor(Shape.OTHER, Shape.SCALAR)
    if not container.can_be(Kind.LIST):
        return part
    item = make_list(container.items, has_length=False) if has_slice else container.item
    match indices:
        case [syntax.Constant(value=float(index))] if container.has_length:
            item = container.items[int(index)] if index < len(container.items) else item
    return join_values(item, part) if container.can_be(Kind.ARRAY) else item


def _translate_constant(node: syntax.Constant) -> Code:
    text = format_literal(node.value, node.span.text)
    if not isinstance(node.value, float):
        return Code(text, describe_literal(node.value))
    kind = Kind.INTEGER if text.isdigit() else Kind.FLOAT
    return Code(text, Value(kind, bounds=Interval(node.value, node.value)))


def _translate_name(scope: Scope, node: syntax.Name) -> Code:
    name = node.text
    if name in ("param", "grad"):
        scope.needs |= Need[name.upper()]
    if name in scope.variables:
        return scope.variables[name]
    if name in ("step", builtins.GLOBAL_STEP):
        scope.prologue.add(name)
        scope.needs |= Need.LABEL
        if name != "step":
            scope.use_context()
        return Code(name, _STEP)
    if name in builtins.CONSTANTS + builtins.PARAMETER_ATTRIBUTES:
        return builtin_calls.translate_attribute(scope, name, node.span)
    # No path assigns it, so the language too fails if this is reached.
    return Code(scope.names.get_variable(name), make_tensor(Shape.OTHER))


def _translate_unary(scope: Scope, node: syntax.Unary) -> Code:
    operand = scope.translate(node.operand)
    match node.operator:
        case "not":
            return conditions.negate_code(operand)
        case "-":
            return arithmetic.negate_number(scope, operand)
        case "+":
            return conversions.convert_to_real(scope, operand)
    matrix = conversions.expand_to_shape(scope, operand, node.span)
    value = replace(matrix.value, shapes=frozenset([Shape.OTHER]))
    return Code(f"{matrix.format_operand()}.mT", value)


def _translate_call(scope: Scope, call: syntax.Call) -> Code:
    definition = scope.definition.module.resolve_name(call.function.text)
    if definition and definition.declaration.kind != "optimizer":
        return calls.translate_call(scope, call, definition)
    if not definition and call.function.text in builtins.FUNCTIONS:
        return builtin_calls.translate_builtin_call(scope, call)
    return calls.translate_optimizer_value(scope, call, definition)

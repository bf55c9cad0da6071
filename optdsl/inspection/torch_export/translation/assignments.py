"""Translates assignments. No tensor or list is modified, because other names can share it."""

from dataclasses import replace

from optdsl.frontend.syntax import ast as syntax
from optdsl.inspection.torch_export.code import Code, Precedence, format_call, join_items
from optdsl.inspection.torch_export.translation import conversions, expressions
from optdsl.inspection.torch_export.translation.scope import PARAMETER, Scope
from optdsl.inspection.torch_export.values import (
    Kind,
    Value,
    broadcast_values,
    make_list,
)


def translate_assignment(scope: Scope, statement: syntax.Assign) -> None:
    code = scope.translate(statement.value)
    if len(statement.targets) == 1:
        assign_target(scope, statement.targets[0], code)
        return
    names, remaining = unpack_targets(scope, statement.targets, code.value)
    scope.add_line(f"{names} = {code.text}")
    for target, item in remaining:
        assign_target(scope, target, item)


def unpack_targets(
    scope: Scope, targets: tuple[syntax.Target, ...], value: Value
) -> tuple[str, list[tuple[syntax.Target, Code]]]:
    """Return Python's targets, and the assignments that must follow. One target is not unpacked."""
    has_length = value.has_length and len(value.items) == len(targets)
    items = value.items if has_length else [value.item] * len(targets)
    texts, remaining = list[str](), list[tuple[syntax.Target, Code]]()
    for target, item in zip(targets, items if targets[1:] else [value], strict=True):
        code = Code(scope.names.get_temporary(f"part{len(texts) + 1}"), item)
        # Targets are assigned from left to right, so none can precede a remaining one.
        if isinstance(target, syntax.Name) and not remaining:
            coerced = _coerce_value(scope, target.text, code)
            if coerced.text == code.text:
                texts.append(bind_name(scope, target.text, coerced.value))
                continue
        texts.append(code.text)
        remaining.append((target, code))
    return join_items(texts), remaining


def assign_target(scope: Scope, target: syntax.Expression, code: Code) -> None:
    if isinstance(target, syntax.Name):
        assign_name(scope, target.text, code)
        return
    assert isinstance(target, syntax.Subscript)
    container = expressions.expand_container(scope, scope.translate(target.value), target)
    value = container.value
    if value.can_be(Kind.LIST):
        items = make_list([value.item, code.value], has_length=False)
        value = replace(items, kind=value.kind, shapes=value.shapes)
    text = format_call("replace_part", container, code, *expressions.format_indices(scope, target))
    assign_target(scope, target.value, Code(text, value))


def assign_name(scope: Scope, name: str, code: Code) -> None:
    code = _coerce_value(scope, name, code)
    scope.add_line(f"{bind_name(scope, name, code.value)} = {code.text}")


def bind_name(scope: Scope, name: str, value: Value) -> str:
    """Record that the variable `name` has `value`, and return the target that stores it."""
    text = scope.masked_names.get(name) or scope.state_targets.get(name)
    if scope.is_runtime_conditional:
        value = replace(value, is_runtime=True)
    scope.variables[name] = Code(text or scope.names.get_variable(name), value)
    return scope.variables[name].text


def _coerce_value(scope: Scope, name: str, code: Code) -> Code:
    """Give a value that is assigned to `param`, `grad` or a state the shape and type of that."""
    if (
        name == "param"
        and code.precedence is Precedence.SUM
        and code.text.startswith(("param + ", "param - "))
    ):
        return replace(code, value=PARAMETER)
    if name == "param" or (name == "grad" and code.value.is_scalar):
        return conversions.expand_to_parameter(scope, code)
    if name not in scope.state_targets or name not in scope.variables:
        return code
    previous = scope.variables[name].value
    if previous.has_parameter_shape and max(code.value.shapes) <= max(previous.shapes):
        return conversions.expand_to_parameter(scope, code)
    convert = (
        conversions.convert_to_tensor
        if previous.kind is Kind.TENSOR
        else conversions.convert_to_real
    )
    code = convert(scope, code)
    if code.value.is_always(Kind.NUMBER) and code.value.can_be(Kind.INTEGER) and "*" in code.text:
        # A product that is repeated in each step would outgrow the integers that PyTorch accepts.
        code = conversions.convert_to_float(code)
    shapes = broadcast_values(Kind.TENSOR, [previous, code.value]).shapes
    is_unexpanded = code.value.is_unexpanded or (code.value.is_scalar and not previous.is_scalar)
    value = replace(code.value, shapes=shapes, is_runtime=True, is_unexpanded=is_unexpanded)
    return replace(code, value=replace(value, argument=None))

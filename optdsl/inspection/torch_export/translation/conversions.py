"""Converts between the Python types of a value, where its use needs one of them."""

from collections.abc import Sequence
from dataclasses import replace

from optdsl.diagnostics.source import Span
from optdsl.inspection.torch_export.code import Code, Precedence, format_call
from optdsl.inspection.torch_export.intervals import UNIT
from optdsl.inspection.torch_export.translation.scope import Scope, make_export_error
from optdsl.inspection.torch_export.values import (
    INTEGER,
    PARAMETER_SHAPES,
    Kind,
    Value,
    make_list,
)


def convert_to_real(scope: Scope, code: Code) -> Code:
    """PyTorch adds Booleans logically, and refuses to subtract them."""
    value = code.value
    if value.can_be(Kind.MASK):
        return convert_to_tensor(scope, code)
    if value.kind is Kind.BOOLEAN:
        return convert_to_float(code)
    if value.can_be(Kind.BOOLEAN):
        text = f"1.0 * {code.format_operand(Precedence.UNARY)}"
        kind = value.kind & ~Kind.NUMBER | Kind.FLOAT
        return Code(text, replace(value, kind=kind), Precedence.PRODUCT)
    return code


def convert_to_float(code: Code) -> Code:
    return Code(format_call("float", code), replace(code.value, kind=Kind.FLOAT))


def convert_to_tensor(scope: Scope, code: Code) -> Code:
    if code.value.kind is Kind.TENSOR:
        return code
    value, template = replace(code.value, kind=Kind.TENSOR, argument=None), scope.use_template()
    if code.value.is_always(Kind.ARRAY):
        return Code(f"{code.format_operand()}.to({template}.dtype)", value)
    return Code(format_call("to_tensor", code, template), value)


def expand_to_parameter(scope: Scope, code: Code) -> Code:
    if code.value.has_parameter_shape:
        return convert_to_tensor(scope, code)
    value = Value(Kind.TENSOR, PARAMETER_SHAPES, is_runtime=True)
    template = scope.use_template()
    if code.text == "0":
        return Code(format_call("torch.zeros_like", template), value)
    if code.value.is_always(Kind.NUMBER):
        return Code(format_call("torch.full_like", template, code), value)
    return Code(f"{convert_to_tensor(scope, code).format_operand()}.expand_as({template})", value)


def expand_to_shape(scope: Scope, code: Code, span: Span) -> Code:
    """Return a tensor that has all the axes and elements that the value has in the language."""
    if not code.value.is_unexpanded:
        return convert_to_tensor(scope, code)
    if code.value.shapes == PARAMETER_SHAPES:
        return expand_to_parameter(scope, code)
    refuse_unexpanded(scope, span)
    return convert_to_tensor(scope, code)


def refuse_unexpanded(scope: Scope, span: Span) -> None:
    reason = (
        "its operand can be smaller in a first step or in one branch than in the others; give"
        " it the full shape in its `state` statement and in each branch, as with `full(0, ...)`"
    )
    scope.errors.append(make_export_error(reason, span))


def convert_to_boolean(code: Code) -> Code:
    if code.value.is_always(Kind.TRUTH):
        return code
    value = replace(code.value, kind=get_truth_kind([code.value]), bounds=UNIT, argument=None)
    return Code(f"{code.format_operand(Precedence.BITWISE_OR)} != 0", value, Precedence.COMPARISON)


def convert_to_integer(code: Code) -> Code:
    """Convert a count, a size, an axis or an index, or a list of them."""
    value = code.value
    if value.is_always(Kind.INTEGER | Kind.LIST) and value.item.kind is Kind.INTEGER:
        return code
    result = make_list([INTEGER], has_length=False) if value.kind is Kind.LIST else INTEGER
    kind = result.kind | value.kind & Kind.LIST
    return Code(format_call("to_integer", code), replace(result, kind=kind, bounds=value.bounds))


def get_truth_kind(operands: Sequence[Value]) -> Kind:
    return _get_result_kind(operands, Kind.MASK, Kind.BOOLEAN)


def get_real_kind(operands: Sequence[Value], number_kind: Kind = Kind.FLOAT) -> Kind:
    return _get_result_kind(operands, Kind.TENSOR, number_kind)


def get_common_number_kind(operands: Sequence[Value]) -> Kind:
    """Return the type of a number that is computed by an operation which preserves integers."""
    if any(operand.kind is Kind.FLOAT for operand in operands):
        return Kind.FLOAT
    has_float = any(operand.can_be(Kind.FLOAT) for operand in operands)
    return Kind.INTEGER | Kind.FLOAT if has_float else Kind.INTEGER


def _get_result_kind(operands: Sequence[Value], array_kind: Kind, number_kind: Kind) -> Kind:
    if any(operand.is_always(Kind.ARRAY) for operand in operands):
        return array_kind
    has_array = any(operand.can_be(Kind.ARRAY) for operand in operands)
    return array_kind | number_kind if has_array else number_kind

"""Translates arithmetic operators and elementwise built-ins, on numbers and on tensors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from optdsl.diagnostics.source import Span
from optdsl.inspection.torch_export import intervals
from optdsl.inspection.torch_export.code import (
    Code,
    ListDisplay,
    Precedence,
    format_call,
    join_items,
    unpack_list,
)
from optdsl.inspection.torch_export.intervals import Interval
from optdsl.inspection.torch_export.translation import conversions
from optdsl.inspection.torch_export.translation.scope import Scope, make_export_error
from optdsl.inspection.torch_export.values import (
    PARAMETER_SHAPES,
    Kind,
    Shape,
    Value,
    broadcast_values,
    make_list,
    make_tensor,
)

_FINITE = Interval(-1e308, 1e308)
_MATH_DOMAINS = {
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "atan2", "isfinite"), intervals.UNBOUNDED),
    **dict.fromkeys(("exp", "expm1"), Interval(high=709)),
    **dict.fromkeys(("floor", "ceil"), _FINITE),
    "sqrt": intervals.NON_NEGATIVE,
    "log": Interval(math.ulp(0)),
    "log1p": Interval(math.nextafter(-1, 0)),
}
"""The operands for which the function of this name in `math` is right, and does not raise."""


def apply_operator(scope: Scope, operator: str, left: Code, right: Code, span: Span) -> Code:
    if left.value.can_be(Kind.LIST) or right.value.can_be(Kind.LIST):
        return _concatenate_lists(left, right, span)
    if operator == "@":
        # If only one operand lacks the inner length, PyTorch raises. Batch axes broadcast.
        are_unexpanded = left.value.is_unexpanded and right.value.is_unexpanded
        left, right = (
            conversions.expand_to_shape(scope, x, span)
            if are_unexpanded or x.value.shapes == PARAMETER_SHAPES
            else conversions.convert_to_tensor(scope, x)
            for x in (left, right)
        )
    elif operator == "*" and Kind.TENSOR in (left.value.kind, right.value.kind):
        pass  # A product of a tensor and a Boolean is already real.
    elif left.value.can_be(Kind.ARRAY) or right.value.can_be(Kind.ARRAY):
        left, right = (conversions.convert_to_real(scope, x) for x in (left, right))
    operands = left.value, right.value
    number_kind = Kind.FLOAT if operator in "/^" else conversions.get_common_number_kind(operands)
    kind = conversions.get_real_kind(operands, number_kind)
    bounds = intervals.apply_operator(operator, left.value.bounds, right.value.bounds)
    value = broadcast_values(kind, operands, bounds)
    are_integers = left.value.kind is right.value.kind is Kind.INTEGER
    if operator == "^" and are_integers and not bounds.fits_int64:
        # Python's integers have no limit, and PyTorch refuses large ones.
        left = conversions.convert_to_float(left)
    if kind is not Kind.TENSOR and _can_raise(operator, *operands, bounds):
        if operator == "/":
            return Code(format_call("divide", left, right), value)
        function = "torch.pow" if operator == "^" else "torch.remainder"
        value = replace(value, kind=conversions.get_real_kind(operands))
        return Code(format_call("apply_elementwise", function, left, right), value)
    if operator == "^":
        is_simple = right.precedence is Precedence.ATOM and " " not in right.text
        symbol = "**" if is_simple else " ** "
        text = left.format_operand() + symbol + right.format_operand(Precedence.UNARY)
        return Code(text, value, Precedence.POWER)
    precedence = Precedence.SUM if operator in "+-" else Precedence.PRODUCT
    text = f"{left.format_operand(precedence)} {operator} {right.format_operand(precedence + 1)}"
    return Code(text, make_tensor(Shape.OTHER) if operator == "@" else value, precedence)


def negate_number(scope: Scope, code: Code) -> Code:
    code = conversions.convert_to_real(scope, code)
    low, high = code.value.bounds
    value = replace(code.value, bounds=Interval(-high, -low), argument=None)
    return Code(f"-{code.format_operand(Precedence.POWER)}", value, Precedence.UNARY)


def translate_elementwise(scope: Scope, name: str, arguments: Sequence[Code]) -> Code:
    """Translate one of `builtins.ELEMENTWISE`."""
    operands = [conversions.convert_to_real(scope, argument) for argument in arguments]
    values = [operand.value for operand in operands]
    if name in ("min", "max"):
        return reduce(lambda a, b: _select_extreme(name, a, b), operands)
    get_kind = conversions.get_truth_kind if name == "isfinite" else conversions.get_real_kind
    bounds = intervals.apply_function(name, values[0].bounds)
    value = broadcast_values(get_kind(values), values, bounds)
    are_tensors = [x.kind is Kind.TENSOR for x in values]
    if name == "lerp":
        function = "torch.lerp" if all(are_tensors[:2]) else "interpolate"
        return Code(format_call(function, *operands), value)
    if name == "clamp":
        if are_tensors[0] and (
            all(are_tensors) or not any(x.can_be(Kind.ARRAY) for x in values[1:])
        ):
            return Code(format_call("torch.clamp", *operands), value)
        return _select_extreme("min", _select_extreme("max", *operands[:2]), operands[2])
    function = "compute_sign" if name == "sign" else f"torch.{name}"
    if name == "abs" or all(are_tensors):
        return Code(format_call("abs" if name == "abs" else function, *operands), value)
    domain, (low, high) = _MATH_DOMAINS.get(name), values[0].bounds
    if domain and not value.can_be(Kind.ARRAY) and domain.low <= low and high <= domain.high:
        value = replace(value, kind=Kind.INTEGER) if name in ("floor", "ceil") else value
        return Code(format_call(f"math.{name}", *operands), value)
    return Code(format_call("apply_elementwise", function, *operands), value)


def _select_extreme(name: str, first: Code, second: Code) -> Code:
    """`name` is "min" or "max"."""
    if first.value.is_always(Kind.NUMBER) and second.value.kind is Kind.TENSOR:
        first, second = second, first
    values = first.value, second.value
    kind = conversions.get_real_kind(values, conversions.get_common_number_kind(values))
    bounds = intervals.apply_operator(name, first.value.bounds, second.value.bounds)
    value = broadcast_values(kind, values, bounds)
    if not value.can_be(Kind.ARRAY):
        return Code(format_call(name, first, second), value)
    if first.value.kind is second.value.kind is Kind.TENSOR:
        return Code(format_call(f"torch.{name}imum", first, second), value)
    if first.value.kind is Kind.TENSOR and second.value.is_always(Kind.NUMBER):
        bound = f"{'max' if name == 'min' else 'min'}={second}"
        return Code(format_call("torch.clamp", first, bound), value)
    value = replace(value, kind=conversions.get_real_kind(values))
    return Code(format_call("apply_elementwise", f"torch.{name}imum", first, second), value)


def _can_raise(operator: str, left: Value, right: Value, result: Interval) -> bool:
    """Return whether Python's operator can raise, or give a complex number, on these numbers."""
    if operator != "^":
        return operator in "/%" and not right.bounds.excludes_zero
    has_integer_exponent = right.kind is Kind.INTEGER and not right.is_runtime
    is_real = has_integer_exponent or left.bounds.low >= 0
    has_no_pole = right.bounds.low >= 0 or left.bounds.excludes_zero
    # An exponent that grows with the step can overflow.
    return not (is_real and has_no_pole and (result.is_finite or not right.is_runtime))


def _concatenate_lists(left: Code, right: Code, span: Span) -> Code:
    """Unpacking also joins tuples, ranges and shapes."""
    if all(x.value.can_be(Kind.NUMBER | Kind.ARRAY) for x in (left, right)):
        raise make_export_error("its operands can be both lists and numbers; use two `def`s", span)
    has_length = left.value.has_length and right.value.has_length
    value = make_list([*left.value.items, *right.value.items], has_length)
    return ListDisplay(f"[{join_items(filter(None, map(unpack_list, (left, right))))}]", value)

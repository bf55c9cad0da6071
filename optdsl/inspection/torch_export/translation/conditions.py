"""Translates comparisons, logical operators and conditional expressions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.torch_export.code import Code, Precedence, format_call
from optdsl.inspection.torch_export.intervals import UNIT, restrict_interval
from optdsl.inspection.torch_export.translation import conversions
from optdsl.inspection.torch_export.translation.scope import Scope
from optdsl.inspection.torch_export.values import Kind, Shape, Value, broadcast_values, join_values

_NEGATIONS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_REVERSALS = str.maketrans("<>", "><")


def translate_comparison(scope: Scope, node: syntax.Comparison) -> Code:
    expressions = [node.first, *(chained.operand for chained in node.rest)]
    operands = [scope.translate(expression) for expression in expressions]
    texts = [operand.format_operand(Precedence.BITWISE_OR) for operand in operands]
    value = _describe_test([operand.value for operand in operands])
    if value.is_scalar or len(node.rest) == 1:
        tail = (f" {x.operator} {text}" for x, text in zip(node.rest, texts[1:], strict=True))
        return Code(texts[0] + "".join(tail), value, Precedence.COMPARISON)
    right_texts = texts[1:]
    for index, expression in enumerate(expressions[1:-1], 1):
        if not isinstance(expression, syntax.Name | syntax.Constant):
            name = scope.names.get_temporary(f"operand{expression.span.start}")
            texts[index], right_texts[index - 1] = name, f"({name} := {operands[index]})"
    tests = zip(texts[:-1], node.rest, right_texts, strict=True)
    text = " & ".join(f"({left} {chained.operator} {right})" for left, chained, right in tests)
    return Code(text, value, Precedence.BITWISE_AND)


def translate_membership(scope: Scope, node: syntax.Membership) -> Code:
    item, options = scope.translate(node.item), scope.translate(node.options)
    value = _describe_test([item.value, options.value.item])
    if value.can_be(Kind.MASK):
        kind = value.kind if options.value.has_length and options.value.items else Kind.TRUTH
        code = Code(format_call("is_member", item, options), replace(value, kind=kind))
        return negate_code(code) if node.negated else code
    operator = " not in " if node.negated else " in "
    text = operator.join(x.format_operand(Precedence.BITWISE_OR) for x in (item, options))
    return Code(text, value, Precedence.COMPARISON)


def negate_code(code: Code) -> Code:
    value = _describe_test([code.value])
    if code.value.kind is Kind.MASK:
        return Code(f"~{code.format_operand(Precedence.UNARY)}", value, Precedence.UNARY)
    if code.value.can_be(Kind.ARRAY):
        text = f"{code.format_operand(Precedence.BITWISE_OR)} == 0"
        return Code(text, value, Precedence.COMPARISON)
    return Code(f"not {code.format_operand(Precedence.NOT)}", value, Precedence.NOT)


def translate_logical(scope: Scope, node: syntax.Logical) -> Code:
    """Python's operator is used where short-circuiting has no effect that the language lacks."""
    operands = []
    for index, operand in enumerate(node.operands):
        with scope.enter_condition(is_runtime=False):
            code = conversions.convert_to_boolean(scope.translate(operand))
        operands.append((code, index > 0 and scope.has_effects(operand)))
    if not scope.has_effects(node):
        # A compile-time operand decides the result even if an earlier one would fail.
        operands.sort(key=lambda operand: operand[0].value.is_runtime)
    result, has_effects = operands.pop()
    for left, left_has_effects in reversed(operands):
        value = _describe_test([left.value, result.value])
        if not left.value.is_runtime or (value.is_scalar and not has_effects):
            operator, precedence = str(node.operator), Precedence[node.operator.upper()]
            value = join_values(left.value, result.value)
        elif node.operator == "and":
            operator, precedence = "&", Precedence.BITWISE_AND
        else:
            operator, precedence = "|", Precedence.BITWISE_OR
        text = f" {operator} ".join(x.format_operand(precedence) for x in (left, result))
        if operator == "or":
            text = " or ".join(_format_disjunct(x) for x in (left, result))
        result = Code(text, replace(value, argument=None), precedence)
        has_effects |= left_has_effects
    return result


def translate_conditional(scope: Scope, node: syntax.Conditional) -> Code:
    condition = scope.translate(node.condition)
    is_runtime = condition.value.is_runtime
    is_masked = is_elementwise(scope, condition, [node.then, node.otherwise])
    variables, sides = scope.variables, []
    for outcome, expression in ((True, node.then), (False, node.otherwise)):
        if not is_masked:
            scope.variables = variables | restrict_variables(scope, node.condition, outcome)
        with scope.enter_condition(is_runtime):
            sides.append(scope.translate(expression))
        scope.variables = variables
    then, otherwise = sides
    if is_masked:
        return select_elements(scope, conversions.convert_to_boolean(condition), then, otherwise)
    then_text, condition_text = (x.format_operand(Precedence.OR) for x in (then, condition))
    text = f"{then_text} if {condition_text} else {otherwise}"
    return Code(text, join_values(then.value, otherwise.value, is_runtime), Precedence.CONDITIONAL)


def is_elementwise(scope: Scope, condition: Code, bodies: Sequence[walk.SyntaxNode]) -> bool:
    """Return whether both sides must be computed, because `condition` can be a tensor."""
    shapes = condition.value.shapes
    if condition.value.is_scalar:
        return False
    # The language allows a state in a call only if its condition is a scalar.
    return Shape.SCALAR not in shapes or not scope.has_effects(*bodies)


def select_elements(scope: Scope, mask: Code, then: Code, otherwise: Code) -> Code:
    if then.value.can_be(Kind.LIST):
        value = _select_value(mask.value, then.value, otherwise.value)
    else:
        value = broadcast_values(Kind.TENSOR, [mask.value, then.value, otherwise.value])
        kinds = then.value.kind, otherwise.value.kind
        is_real = not Kind.TRUTH & (kinds[0] | kinds[1])
        if mask.value.kind is Kind.MASK and Kind.TENSOR in kinds and is_real:
            return Code(format_call("torch.where", mask, then, otherwise), value)
        if mask.value.can_be(Kind.BOOLEAN):
            value = join_values(value, join_values(then.value, otherwise.value, True))
    return Code(format_call("select_elements", mask, then, otherwise, scope.use_template()), value)


def restrict_variables(
    scope: Scope, condition: syntax.Expression, outcome: bool
) -> dict[str, Code]:
    """Return the variables whose bounds are tighter if `condition` has this outcome."""
    variables = scope.variables
    scope.variables = dict(variables)
    _restrict_in_place(scope, condition, outcome)
    restricted, scope.variables = scope.variables, variables
    return {name: code for name, code in restricted.items() if code is not variables.get(name)}


def _restrict_in_place(scope: Scope, condition: syntax.Expression, outcome: bool) -> None:
    match condition:
        case syntax.Unary(operator="not"):
            _restrict_in_place(scope, condition.operand, not outcome)
        case syntax.Logical() if outcome == (condition.operator == "and"):
            for operand in condition.operands:
                _restrict_in_place(scope, operand, outcome)
        case syntax.Comparison() if outcome or len(condition.rest) == 1:
            operands = [condition.first, *(chained.operand for chained in condition.rest)]
            for (left, right), chained in zip(pairwise(operands), condition.rest, strict=True):
                operator = chained.operator if outcome else _NEGATIONS[chained.operator]
                _restrict_name(scope, left, operator, right)
                _restrict_name(scope, right, operator.translate(_REVERSALS), left)


def _restrict_name(
    scope: Scope, name: syntax.Expression, operator: str, other: syntax.Expression
) -> None:
    if not isinstance(name, syntax.Name) or not isinstance(other, syntax.Name | syntax.Constant):
        return
    if name.text in scope.variables or name.text == "step":
        code = scope.translate(name)
        bounds = restrict_interval(code.value.bounds, operator, scope.translate(other).value.bounds)
        scope.variables[name.text] = replace(code, value=replace(code.value, bounds=bounds))


def _select_value(mask: Value, then: Value, otherwise: Value) -> Value:
    """Describe the result of the helper `select_elements`."""
    value = join_values(then, otherwise, is_runtime_choice=True)
    if value.can_be(Kind.LIST):
        return replace(value, items=tuple(_select_value(mask, x, x) for x in value.items))
    selected = broadcast_values(Kind.TENSOR, [mask, value])
    return join_values(selected, value) if mask.can_be(Kind.BOOLEAN) else selected


def _describe_test(operands: Sequence[Value]) -> Value:
    return broadcast_values(conversions.get_truth_kind(operands), operands, UNIT)


def _format_disjunct(code: Code) -> str:
    return (
        f"({code.text})"
        if code.precedence is Precedence.AND
        else code.format_operand(Precedence.OR)
    )

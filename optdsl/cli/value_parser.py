"""Convert `--set` values and call arguments to Python values. The text is never executed."""

import ast
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from optdsl.api.rules import Rule, get_rule
from optdsl.cli.options import OptionAssignment
from optdsl.compiler import Module, list_rule_arguments
from optdsl.diagnostics.errors import Error
from optdsl.runtime.settings.values import normalize_argument_name

_BOOLEANS = {"true": True, "false": False}
_ACCEPTED_FORMS = "a number, true, false, a string, a list, or a call such as cosine(1e-3, 500)"


def parse_assignments(rule: Rule, assignments: Sequence[OptionAssignment]) -> dict[str, Any]:
    """Return keyword arguments for `rule`. The last assignment to a name wins.

    Rule names in the values are resolved in the scope of the rule's file.
    """
    module, keywords = rule.definition.module, dict[str, Any]()
    defaults = {
        argument.name: argument.literal_default for argument in list_rule_arguments(rule.definition)
    }
    for assignment in assignments:
        name, text = normalize_argument_name(assignment.name), assignment.text
        if isinstance(defaults.get(name), str) and text[0] not in "'\"":
            keywords[name] = text
        elif name in defaults and (definition := module.resolve_name(text)):
            keywords[name] = Rule(definition)
        else:
            keywords[name] = parse_value(text, module)
    return keywords


def parse_value(text: str, module: Module) -> Any:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    if text[0] not in "'\"[{" and "(" not in text:
        return _BOOLEANS.get(text.lower(), text)
    try:
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(text, mode="eval").body
        return _evaluate_node(node, module)
    # Python's parser raises MemoryError for deep nesting.
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Error(f"cannot parse the value `{text[:200]}`; expected {_ACCEPTED_FORMS}") from None


def parse_arguments(call: ast.Call, module: Module) -> tuple[list[Any], dict[str, Any]]:
    try:
        return _evaluate_arguments(call, module)
    except (ValueError, RecursionError):
        raise Error(f"cannot parse the arguments; each must be {_ACCEPTED_FORMS}") from None


def _evaluate_node(node: ast.expr | None, module: Module) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.Name(id=identifier):
            return parse_value(identifier, module)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            if isinstance(number := _evaluate_node(operand, module), int | float):
                return -number if isinstance(sign, ast.USub) else number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(_evaluate_node(item, module) for item in items)
        case ast.Dict(keys=keys, values=items):
            return {
                str(_evaluate_node(key, module)): _evaluate_node(item, module)
                for key, item in zip(keys, items, strict=True)
            }
        case ast.Call(func=ast.Name(id=name)):
            return _evaluate_call(name, node, module)
    raise ValueError(node)


def _evaluate_call(name: str, call: ast.Call, module: Module) -> Any:
    rule = get_rule(name, module, ("optimizer", "schedule"), include_library=True)
    positional, keywords = _evaluate_arguments(call, module)
    return rule(*positional, **keywords)


def _evaluate_arguments(call: ast.Call, module: Module) -> tuple[list[Any], dict[str, Any]]:
    keywords = {
        keyword.arg: _evaluate_node(keyword.value, module)
        for keyword in call.keywords
        if keyword.arg
    }
    # The call has a `**` argument or repeats a keyword.
    if len(keywords) < len(call.keywords):
        raise ValueError(call)
    return [_evaluate_node(argument, module) for argument in call.args], keywords

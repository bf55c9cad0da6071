"""What a rule's declaration says about its arguments and inputs, without lowering it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from optdsl.frontend.nested_lists import ListArgument, find_list_excess
from optdsl.frontend.semantic.modules import (
    Definition,
    collect_reachable_definitions,
    get_rule_arguments,
)
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk


class RuleArgument(NamedTuple):
    name: str
    default_source: str | None
    """The default as it is written, or None for a required argument."""
    literal_default: float | str | ListArgument | None
    """The default if it is a literal. A number can then change without recompiling."""


def list_rule_arguments(definition: Definition) -> list[RuleArgument]:
    return [
        RuleArgument(
            parameter.name.text,
            parameter.default.span.text if parameter.default else None,
            _evaluate_literal(parameter.default),
        )
        for parameter in get_rule_arguments(definition)
    ]


def list_optimizer_arguments(definition: Definition) -> set[str]:
    """Return the names that the rule calls without positional arguments, as a wrapped optimizer."""
    calls = (
        node.call
        for node in walk.iter_nodes(definition.declaration)
        if isinstance(node, syntax.CallStatement)
    )
    return {call.function.text for call in calls if all(x.keyword for x in call.arguments)}


def list_declared_inputs(definitions: Sequence[Definition]) -> set[str]:
    """Return the inputs of these rules and of all that they call, in dead branches too."""
    return {node.name.text for node in _list_input_statements(*definitions)}


def list_defaulted_inputs(definitions: Sequence[Definition]) -> frozenset[str]:
    statements = _list_input_statements(*definitions)
    return frozenset(node.name.text for node in statements if node.default)


@functools.lru_cache(maxsize=256)
def _list_input_statements(*definitions: Definition) -> list[syntax.Input]:
    return [
        node
        for definition in collect_reachable_definitions(definitions)
        for node in walk.iter_nodes(definition.declaration)
        if isinstance(node, syntax.Input)
    ]


def _evaluate_literal(expression: syntax.Expression | None) -> float | str | ListArgument | None:
    match expression:
        case syntax.ListLiteral(items=items):
            values = tuple(value for value in map(_evaluate_literal, items) if value is not None)
            is_literal = len(values) == len(items) and not find_list_excess(values)
            return values if is_literal else None
        case syntax.Constant(value=value):
            return value
        case syntax.Unary(operator="-", operand=syntax.Constant(value=float(value))):
            return -value
        case syntax.Name(text="inf"):
            return math.inf
        case syntax.Unary(operator="-", operand=syntax.Name(text="inf")):
            return -math.inf
    return None

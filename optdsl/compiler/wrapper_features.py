"""Decides from a wrapper's declaration whether a run can continue with it and without it."""

import functools
from typing import NamedTuple

from optdsl.frontend.semantic.modules import Definition, collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.labels import GLOBAL_PREFIX


class OptionalWrapper(NamedTuple):
    """A wrapper that calls one optimizer at most once, and has no state other than counters."""

    argument: str = "inner"
    """The name of the wrapped optimizer."""
    is_conditional: bool = False
    """Whether a branch or a `return` may skip the call."""
    counters: tuple[str, ...] = ()
    """The labels of its counter states, which start at 0."""


@functools.lru_cache(maxsize=256)
def analyze_wrapper(definition: Definition) -> OptionalWrapper | None:
    """Return None unless `definition` is an optional wrapper."""
    declaration = definition.declaration
    nodes = list(walk.iter_nodes(declaration))
    names = {parameter.name.text for parameter in declaration.parameters}
    calls = [node for node in nodes if isinstance(node, syntax.CallStatement)]
    if len(calls) != 1 or calls[0].call.function.text not in names:
        return None
    ancestors = [x for x in nodes if any(node is calls[0] for node in walk.iter_nodes(x))]
    states = [node for node in nodes if isinstance(node, syntax.StateStatement)]
    callees = collect_reachable_definitions([definition])[1:]
    if (
        any(isinstance(node, syntax.Repeat | syntax.For) for node in ancestors)
        or not all(_is_counter(state, nodes) for state in states)
        or any(
            isinstance(node, syntax.StateStatement)
            for callee in callees
            for node in walk.iter_nodes(callee.declaration)
        )
    ):
        return None
    return OptionalWrapper(
        calls[0].call.function.text,
        any(isinstance(node, syntax.Return) for node in nodes)
        or any(isinstance(node, syntax.If) for node in ancestors),
        tuple(GLOBAL_PREFIX * state.is_global + state.name.text for state in states),
    )


def reads_name(definition: Definition, name: str) -> bool:
    """Return whether `definition`, or a declaration that it calls, has the variable `name`."""
    return any(
        isinstance(node, syntax.Name) and node.text == name
        for reachable in collect_reachable_definitions([definition])
        for node in walk.iter_nodes(reachable.declaration)
    )


def _is_counter(state: syntax.StateStatement, nodes: list[walk.SyntaxNode]) -> bool:
    """A counter starts at 0, and is only assigned constants or its own value plus constants."""
    name = state.name.text

    def is_count(value: syntax.Expression) -> bool:
        match value:
            case syntax.Conditional():
                return is_count(value.then) and is_count(value.otherwise)
            case syntax.Arithmetic():
                return is_count(value.first) and all(
                    x.operator in ("+", "-", "%") and isinstance(x.operand, syntax.Constant)
                    for x in value.rest
                )
        return isinstance(value, syntax.Constant) or (
            isinstance(value, syntax.Name) and value.text == name
        )

    return (
        isinstance(state.value, syntax.Constant)
        and state.value.value == 0
        and all(
            isinstance(node, syntax.Assign) and is_count(node.value)
            for node in nodes
            if any(target.text == name for target in walk.list_assigned_names(node))
        )
    )

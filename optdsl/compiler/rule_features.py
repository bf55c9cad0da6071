"""Which language features a rule can reach, in dead branches too, without lowering it."""

import functools
from collections.abc import Iterable

from optdsl.frontend.semantic.builtins import MODEL_EVALUATIONS, SIBLING_FUNCTIONS
from optdsl.frontend.semantic.modules import Definition, collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk

_RANDOM_BUILTINS = ("uniform", "normal")


def calls_random_builtin(definitions: Iterable[Definition]) -> bool:
    return any(not _list_callees(root).isdisjoint(_RANDOM_BUILTINS) for root in definitions)


def evaluates_model(definitions: Iterable[Definition]) -> bool:
    """Return whether an update may need a closure."""
    return any(not _list_callees(root).isdisjoint(MODEL_EVALUATIONS) for root in definitions)


def reads_siblings(definitions: Iterable[Definition]) -> bool:
    return any(not _list_callees(root).isdisjoint(SIBLING_FUNCTIONS) for root in definitions)


def reads_names(definitions: Iterable[Definition]) -> bool:
    return any(
        not _list_callees(root).isdisjoint(("matches", *SIBLING_FUNCTIONS)) for root in definitions
    )


def has_evaluate_statement(definitions: Iterable[Definition]) -> bool:
    return any(
        isinstance(node, syntax.Evaluate)
        for definition in collect_reachable_definitions(list(definitions))
        for node in walk.iter_nodes(definition.declaration)
    )


@functools.lru_cache(maxsize=256)
def _list_callees(root: Definition) -> frozenset[str]:
    return frozenset(
        call.function.text
        for definition in collect_reachable_definitions([root])
        for call in walk.find_calls(definition.declaration)
    )

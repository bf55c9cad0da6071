"""Computes each node's predicate: the branch outcomes that are necessary for it to be used."""

from collections.abc import Callable, Collection, Mapping

from optdsl.ir.nodes import Node, Program

type Predicate = tuple[tuple[Node, bool], ...]
"""A conjunction of (condition, required outcome) pairs, outermost condition first."""

# A truncated predicate is still correct; it only skips less work. Without a bound, a chain of
# branches takes cubic time.
_MAX_PREDICATE_LENGTH = 8


def compute_predicates(program: Program) -> dict[Node, Predicate]:
    predicates: dict[Node, Predicate] = dict.fromkeys(program.get_roots(), ())
    for node in reversed(program.body):
        for index, operand in enumerate(node.operands if node in predicates else ()):
            predicate = predicates[node]
            if node.is_branch and index > 0:
                term = (node.operands[0], index == 1)
                if term not in predicate:
                    predicate = (*predicate, term)[:_MAX_PREDICATE_LENGTH]
            if operand in predicates:
                predicate = tuple(term for term in predicates[operand] if term in predicate)
            predicates[operand] = predicate
    return predicates


def format_unchanged_choice(
    value: Node,
    old_values: Collection[Node],
    computed_nodes: Collection[Node],
    format_branch: Callable[[Node, str, str], str],
    unchanged: str,
    changed: str,
) -> str:
    """Return code that is `unchanged` if `value`'s branches select one of `old_values`.

    A quantized state then keeps its blocks, because encoding decoded values may change them.
    `format_branch` takes a condition and the code of both sides. Only the branches among
    `computed_nodes` are followed.
    """

    def format_choice(node: Node, depth: int) -> str:
        if not (node.is_branch and node in computed_nodes) or depth == _MAX_PREDICATE_LENGTH:
            return unchanged if node in old_values else changed
        then, otherwise = (format_choice(side, depth + 1) for side in node.operands[1:])
        return then if then == otherwise else format_branch(node.operands[0], then, otherwise)

    return format_choice(value, 0)


def is_satisfiable(outcomes: Mapping[Node, bool], predicate: Predicate) -> bool:
    """Return False if one of the known `outcomes` contradicts `predicate`."""
    return all(outcomes.get(condition, expected) == expected for condition, expected in predicate)

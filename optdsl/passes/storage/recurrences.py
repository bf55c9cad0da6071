"""Describes how the next value of a state depends on its old value."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from optdsl.ir.nodes import (
    Node,
    collect_ancestors,
    make_constant,
    make_elementwise,
    substitute_operands,
)
from optdsl.ir.ops import VIEW_OPS, Op

_ADDITIVE_OPS = (Op.ADD, Op.SUBTRACT, Op.NEGATE)
_SELECTING_OPS = (Op.SELECT, Op.MINIMUM, Op.MAXIMUM, Op.BROADCAST, *VIEW_OPS)
# A step after the usual warm-up periods.
_LATE_STEP = 2.0**20


class Interpolation(NamedTuple):
    """`start + weight * (end - start)`, or with `is_divided`, `start + (end - start) / weight`."""

    start: Node
    end: Node
    weight: Node
    is_divided: bool
    difference: Node


def match_interpolation(node: Node) -> Interpolation | None:
    """Recognize a `lerp`, also in the form `start - weight * (start - end)`."""
    if node.op not in (Op.ADD, Op.SUBTRACT):
        return None
    start, increment = node.operands
    if increment.op not in (Op.MULTIPLY, Op.DIVIDE):
        return None
    is_divided, start_index = increment.op is Op.DIVIDE, int(node.op is Op.ADD)
    for difference, weight in (increment.operands, increment.operands[::-1])[: 2 - is_divided]:
        if difference.op is Op.SUBTRACT and difference.operands[start_index] is start:
            end = difference.operands[1 - start_index]
            return Interpolation(start, end, weight, is_divided, difference)
    return None


def collect_linear_terms(roots: Iterable[Node]) -> list[Node]:
    """Return the nodes that `roots` add, scale by scalars or select from, operands first."""
    return collect_ancestors(roots, stop=lambda node: not is_linear(node))


def build_decay(state: Node, next_value: Node) -> Node | None:
    """Return the factor of `state` in `next_value` late in a run, or None if it has no such term.

    It is 1 for a running sum or maximum. Branches that keep the old value are ignored, and of the
    others the largest factor counts. It is a tensor if the factor differs between elements.
    """
    factors = {state: make_constant(1)}
    for node in collect_ancestors([next_value], stop=lambda node: not _is_multilinear(node)):
        if _is_multilinear(node) and (factor := _build_factor(node, factors)):
            factors[node] = factor
    sides = collect_ancestors([next_value], stop=lambda node: node.op is not Op.SELECT)
    updates = [x for x in sides if x.op is not Op.SELECT and x is not state and x in factors]
    if not updates:
        return None
    decay = _build_maximum([factors[update] for update in updates])
    replacements: dict[Node, Node] = {}
    for node in collect_ancestors([decay], stop=lambda node: node.is_tensor):
        is_counter = node.op is Op.COUNT
        replacements[node] = (
            make_constant(_LATE_STEP) if is_counter else substitute_operands(node, replacements)
        )
    return replacements[decay]


def is_linear(node: Node) -> bool:
    """Return whether `node` adds tensors, scales one by a scalar, or selects from them."""
    if not node.is_tensor:
        return False
    if node.op is Op.MULTIPLY:
        return not all(operand.is_tensor for operand in node.operands)
    if node.op is Op.DIVIDE:
        return not node.operands[1].is_tensor
    return node.op in _ADDITIVE_OPS or node.op in _SELECTING_OPS


def _is_multilinear(node: Node) -> bool:
    return is_linear(node) or (node.is_tensor and node.op is Op.MULTIPLY)


def _build_factor(node: Node, factors: Mapping[Node, Node]) -> Node | None:
    """Return the state's factor in the multilinear `node`, from its `factors` in the operands."""
    known_factors = [factors[operand] for operand in node.operands if operand in factors]
    if not known_factors or (node.op is Op.MULTIPLY and len(known_factors) > 1):
        return None
    if node.op in _SELECTING_OPS:
        return _build_maximum(known_factors)
    is_additive = node.op in _ADDITIVE_OPS
    operands = (factors.get(x, make_constant(0) if is_additive else x) for x in node.operands)
    return make_elementwise(node.op, *operands)


def _build_maximum(factors: Sequence[Node]) -> Node:
    return reduce(partial(make_elementwise, Op.MAXIMUM), factors)

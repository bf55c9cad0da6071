"""Proves that states are never negative, by interval arithmetic and a fixed point over the states.

A range says nothing about NaN, which every format can store.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from optdsl.ir.evaluate import fold_operation
from optdsl.ir.nodes import Node, collect_ancestors, make_constant, make_elementwise
from optdsl.ir.ops import VIEW_OPS, Op
from optdsl.passes.storage.copies import PART_OPS
from optdsl.passes.storage.recurrences import collect_linear_terms, match_interpolation

# Each round finds the states that read one with unknown sign. This bounds the time of a long chain.
_MAX_ROUNDS = 16


class _Range(NamedTuple):
    low: float
    high: float


_ANY, _NON_NEGATIVE, _UNIT = _Range(-math.inf, math.inf), _Range(0, math.inf), _Range(0, 1)
_ARGUMENT_RANGES = (_Range(1, 1), _UNIT, _Range(1, math.inf), _Range(-1, 0), _Range(-math.inf, -1))
"""A proof knows only the first of these that contains an argument, so most values share it."""
_FIXED_RANGES = {
    **dict.fromkeys((Op.NUMBER, Op.UNIFORM), _UNIT),
    **dict.fromkeys((Op.COUNT, Op.POSITION, Op.SORT_RANK, Op.ARGSORT), _NON_NEGATIVE),
    **dict.fromkeys((Op.SIN, Op.COS, Op.SIGN), _Range(-1, 1)),
    Op.LENGTH: _Range(1, math.inf),
}
_MONOTONIC_OPS = (
    *(Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.MULTIPLY, Op.MINIMUM, Op.MAXIMUM, Op.EXP, Op.EXPM1),
    *(Op.TANH, Op.ERF, Op.FLOOR, Op.CEIL, Op.ROUND),
)
"""They are monotonic in each operand, so their extrema are at the bounds of their operands."""
_ROOT_OPS = (Op.SQRT, Op.RSQRT, Op.LOG)
"""They are monotonic too, and give NaN for a negative operand."""
_SELECTING_OPS = (
    *(Op.SELECT, Op.BROADCAST, Op.SORT, Op.AMAX, Op.AMIN, Op.GLOBAL_MAX),
    *VIEW_OPS,
    *PART_OPS,
)
"""Each element of the result is an element of an operand."""
_SIGN_PRESERVING_OPS = (Op.SUM, Op.GLOBAL_SUM, Op.MATMUL, Op.LOG1P, Op.MODULO)
_DERIVED_OPS = frozenset(
    (*_MONOTONIC_OPS, *_ROOT_OPS, *_SELECTING_OPS, *_SIGN_PRESERVING_OPS, Op.DIVIDE, Op.POWER)
)


def find_non_negative_states(
    next_values: Mapping[Node, Node],
    step_checks: Sequence[Node],
    test_condition: Callable[[Node], bool],
) -> set[Node]:
    """Return those of the states in `next_values` that no sequence of updates makes negative.

    `step_checks` are the rule's requirements on scheduled arguments. `test_condition` evaluates a
    condition on the other arguments, and the result is valid wherever the outcomes are the same.
    """
    states = {x for x, value in next_values.items() if x.value >= 0 and not _adds_gradient(value)}
    roots = [value for state, value in next_values.items() if state in states]
    nodes = collect_ancestors(roots, stop=_is_source)
    sources = {
        node: _bound_source(node, step_checks, test_condition) for node in nodes if _is_source(node)
    }
    for _ in range(_MAX_ROUNDS):
        ranges = sources | dict.fromkeys(states, _NON_NEGATIVE)
        for node in nodes:
            if node not in sources:
                ranges[node] = _compute_range(node, ranges)
        signed_states = {state for state in states if ranges[next_values[state]].low < 0}
        if not signed_states:
            return states
        states -= signed_states
    return set()


def _adds_gradient(node: Node) -> bool:
    """Such a value needs no analysis, and so no guards on its arguments."""
    ops = {term.op for term in collect_linear_terms([node])}
    return Op.GRAD in ops and Op.MAXIMUM not in ops


def _is_magnitude(node: Node) -> bool:
    """Return whether `node` is an absolute value or an even power."""
    if node.op is Op.POWER:
        return node.operands[1].op is Op.CONSTANT and node.operands[1].value % 2 == 0
    return node.op is Op.ABS or (node.op is Op.MULTIPLY and node.operands[0] is node.operands[1])


def _is_source(node: Node) -> bool:
    """Return whether the range of `node` is found without those of its operands."""
    is_derived = node.op in _DERIVED_OPS and not node.type.is_boolean
    return not is_derived or (node.is_tensor and _is_magnitude(node))


def _bound_source(
    node: Node, step_checks: Sequence[Node], test_condition: Callable[[Node], bool]
) -> _Range:
    def test_range(bounds: _Range) -> bool:
        low, high = map(make_constant, bounds)
        tests = [make_elementwise(Op.LESS_EQUAL, *pair) for pair in ((low, node), (node, high))]
        return test_condition(make_elementwise(Op.AND, *tests))

    match node.op:
        case Op.CONSTANT | Op.ATTRIBUTE if not math.isnan(node.value):
            return _Range(node.value, node.value)
        case Op.ARGUMENT:
            return next(filter(test_range, _ARGUMENT_RANGES), _ANY)
        case Op.LAYER:
            # A parameter before the first layer has the index -1.
            return _Range(-1 if node.label == "layer_index" else 0, math.inf)
        case Op.SCHEDULED:
            return _bound_scheduled_argument(node.label, step_checks)
    return _NON_NEGATIVE if _is_magnitude(node) else _FIXED_RANGES.get(node.op, _ANY)


def _bound_scheduled_argument(label: str, step_checks: Sequence[Node]) -> _Range:
    """A step that fails one of `step_checks` stores nothing."""
    low, high = _ANY
    for check in collect_ancestors(step_checks, stop=lambda node: node.op is not Op.AND):
        if check.op in (Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL):
            is_ascending = check.op in (Op.LESS, Op.LESS_EQUAL)
            match check.operands if is_ascending else check.operands[::-1]:
                case Node(op=Op.CONSTANT) as bound, Node(op=Op.SCHEDULED) as x if x.label == label:
                    low = max(low, bound.value)
                case Node(op=Op.SCHEDULED) as x, Node(op=Op.CONSTANT) as bound if x.label == label:
                    high = min(high, bound.value)
    return _Range(low, high)


def _compute_range(node: Node, ranges: Mapping[Node, _Range]) -> _Range:
    op, operands = node.op, [ranges[x] for x in node.operands if not x.type.is_boolean]
    if op in _SELECTING_OPS:
        return _join_ranges(operands[:-1] if op in (Op.TAKE, Op.PUT) else operands)
    if op in _SIGN_PRESERVING_OPS:
        return _NON_NEGATIVE if _join_ranges(operands).low >= 0 else _ANY
    if interpolation := match_interpolation(node):
        weight = ranges[interpolation.weight]
        if interpolation.is_divided:
            weight = _invert_range(weight)
        if weight.low >= 0 and weight.high <= 1:
            return _join_ranges([ranges[interpolation.start], ranges[interpolation.end]])
    if op is Op.DIVIDE:
        op, operands = Op.MULTIPLY, [operands[0], _invert_range(operands[1])]
    elif op in _ROOT_OPS:
        operands = [_Range(*(max(0.0, bound) for bound in operands[0]))]
    elif op is Op.POWER and operands[0].low < 0:
        return _NON_NEGATIVE if _is_magnitude(node) else _ANY
    # Adding 0.0 turns -0.0 into 0.0, which has a positive reciprocal.
    corners = [fold_operation(op, corner) + 0.0 for corner in product(*operands)]
    if op is Op.MULTIPLY:
        # An infinite bound is a limit, so its product with 0 is 0.
        corners = [0.0 if math.isnan(corner) else corner for corner in corners]
    low, high = _ANY if any(map(math.isnan, corners)) else (min(corners), max(corners))
    return _Range(max(low, 0.0) if _is_magnitude(node) else low, high)


def _invert_range(divisor: _Range) -> _Range:
    if divisor.low < 0:
        return _ANY
    return _Range(*(1 / bound if bound else math.inf for bound in reversed(divisor)))


def _join_ranges(ranges: Iterable[_Range]) -> _Range:
    lows, highs = zip(*ranges, strict=True)
    return _Range(min(lows), max(highs))

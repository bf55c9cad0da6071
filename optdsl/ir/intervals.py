"""Interval analysis, which proves that run-time indices are integers within bounds."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from optdsl.ir.nodes import Node, collect_ancestors
from optdsl.ir.ops import VIEW_OPS, BindingTime, Op
from optdsl.ir.types import ONE

_MAX_ROUNDS = 8
_MAX_COUNT = 2.0**31
# Far from overflow in float32, so that the sum or product of two such bounds is finite.
_MAX_BOUND = 2.0**60
_COPY_OPS = (*VIEW_OPS, Op.BROADCAST, Op.SLICE, Op.TAKE, Op.SORT)
_RANK_OPS = (Op.ARGSORT, Op.SORT_RANK)
_MONOTONIC_OPS = (
    *(Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.NEGATE, Op.MINIMUM, Op.MAXIMUM),
    *(Op.FLOOR, Op.CEIL, Op.ROUND),
)
"""Their extrema are at the bounds of their operands."""


class Interval(NamedTuple):
    """Inclusive bounds on values that are finite, even if a bound is not."""

    low: float
    high: float
    is_integer: bool

    @property
    def is_bounded(self) -> bool:
        return self.low >= -_MAX_BOUND and self.high <= _MAX_BOUND


class IntervalAnalysis:
    """Bounds the elements of `root` at every step. None stands for any value, including NaN."""

    def __init__(
        self, root: Node, next_values: Mapping[Node, Node], evaluate_node: Callable[[Node], float]
    ) -> None:
        """`next_values` has the value that each state is assigned."""
        self._next_values, self._evaluate_node = next_values, evaluate_node
        self._nodes: dict[Node, None] = {}
        self.static_values: dict[Node, float] = {}
        """The values of the arguments and lengths for which `interval` holds."""
        pending = [root]
        while pending:
            nodes = collect_ancestors(pending, stop=lambda x: x in self._nodes or _is_source(x))
            pending = [next_values[x] for x in nodes if x in next_values and x not in self._nodes]
            self._nodes |= dict.fromkeys(nodes)
        self.interval = self._solve_states().get(root)

    @property
    def cost(self) -> int:
        """A bound on the number of nodes that the analysis has visited."""
        return _MAX_ROUNDS * len(self._nodes)

    def is_valid_index(self, length: Node) -> bool:
        """Return whether `root` is always an index into an axis of this static `length`."""
        if not (self.interval and self.interval.is_integer):
            return False
        low, high, _ = self.interval
        return max(-low, high + 1) <= self._read_static_value(length)

    def _solve_states(self) -> dict[Node, Interval | None]:
        """Widen the states' intervals until a step stays inside them, then narrow them once."""
        initial = {node: _make_point(node.value) for node in self._nodes if node.op is Op.STATE}
        states = initial
        for round_index in range(_MAX_ROUNDS):
            intervals = self._propagate_intervals(states)
            reached = {
                state: _join(start, intervals[self._next_values.get(state, state)])
                for state, start in initial.items()
            }
            joined = {state: _join(states[state], reached[state]) for state in states}
            if joined == states:
                return self._propagate_intervals(reached)
            states = {x: _widen(states[x], joined[x]) for x in states} if round_index else joined
        return {}

    def _propagate_intervals(
        self, states: Mapping[Node, Interval | None]
    ) -> dict[Node, Interval | None]:
        intervals = dict(states)
        for node in self._nodes:
            if not _is_source(node):
                intervals[node] = _compute_interval(node, [intervals[x] for x in node.operands])
            elif node not in states:
                intervals[node] = self._bound_source(node)
        return intervals

    def _bound_source(self, node: Node) -> Interval | None:
        if node.type.is_boolean or node.op is Op.NUMBER:
            return Interval(0, 1, True)
        if node.op is Op.COUNT:
            return Interval(0, _MAX_COUNT, True)
        if node.op in _RANK_OPS and node.axis is not None:
            length = self._read_static_value(Node(Op.LENGTH, extent=node.shape[node.axis]))
            return Interval(0, length - 1, True)
        is_static = node.binding_time <= BindingTime.ATTRIBUTE
        return _make_point(self._read_static_value(node)) if is_static else None

    def _read_static_value(self, node: Node) -> float:
        value = self._evaluate_node(node)
        if node.binding_time > BindingTime.CONSTANT:
            self.static_values[node] = value
        return value


def _is_copy(node: Node) -> bool:
    """Return whether each element is one of the first operand's. A sum converts one to a scalar."""
    return node.op in _COPY_OPS or (node.op is Op.SUM and set(node.operands[0].shape) <= {ONE})


def _is_source(node: Node) -> bool:
    """Return whether the interval of `node` does not derive from those of its operands."""
    is_supported = _is_copy(node) or node.op in (*_MONOTONIC_OPS, Op.SELECT, Op.MODULO)
    return not is_supported or node.type.is_boolean or node.binding_time <= BindingTime.ATTRIBUTE


def _make_point(value: float) -> Interval | None:
    return Interval(value, value, float(value).is_integer()) if abs(value) <= _MAX_BOUND else None


def _join(first: Interval | None, second: Interval | None) -> Interval | None:
    if not (first and second):
        return None
    is_integer = first.is_integer and second.is_integer
    return Interval(min(first.low, second.low), max(first.high, second.high), is_integer)


def _widen(old: Interval | None, new: Interval | None) -> Interval | None:
    if not (old and new):
        return None
    low = -math.inf if new.low < old.low else new.low
    return Interval(low, math.inf if new.high > old.high else new.high, new.is_integer)


def _compute_interval(node: Node, intervals: list[Interval | None]) -> Interval | None:
    if _is_copy(node):
        return intervals[0]
    if node.op is Op.SELECT:
        return _join(*intervals[1:])
    first, last, op = intervals[0], intervals[-1], node.op
    if not (first and last):
        return None
    is_integer = first.is_integer and last.is_integer
    if op is Op.MODULO:
        return Interval(0, last.high - is_integer, is_integer) if last.low > 0 else None
    if not _stays_finite(op, first, last):
        return None
    assert op.info.fold
    if len(intervals) == 1:
        bounds = [op.info.fold(x) for x in first[:2]]
    else:
        bounds = [op.info.fold(x, y) for x in first[:2] for y in last[:2]]
    is_integer = op in (Op.FLOOR, Op.CEIL, Op.ROUND) or (is_integer and op is not Op.DIVIDE)
    return Interval(float(min(bounds)), float(max(bounds)), is_integer)


def _stays_finite(op: Op, first: Interval, last: Interval) -> bool:
    """A state that only accumulates bounded terms saturates long before it could overflow."""
    if op in (Op.ADD, Op.SUBTRACT):
        return first.is_bounded or last.is_bounded
    if op is Op.DIVIDE:
        return last.low >= 1 and last.is_bounded
    return op is not Op.MULTIPLY or (first.is_bounded and last.is_bounded)

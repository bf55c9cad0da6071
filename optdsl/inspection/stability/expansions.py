"""First-order expansions of scalars around a fixed point, with the order of their remainders.

Automatic differentiation cannot tell `m / (sqrt(v) + eps)`, which has a derivative at 0, from
`sign(m)`, which has none. The order of the remainder can: it exceeds 1 only for the first.
Every field is an array over the points of a grid of arguments.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from optdsl.ir.nodes import Node
from optdsl.ir.ops import STEP_FUNCTION_OPS, Op

_RELATIVE_STEP = 1e-6
_LOGICAL_OPS = (Op.AND, Op.OR, Op.NOT, Op.NUMBER)


@dataclass(frozen=True, eq=False)
class Expansion:
    """`value + gradient @ x + O(|x| ** order)`, where `x` is the deviation from the fixed point."""

    value: np.ndarray
    gradient: np.ndarray
    """Has a leading axis for the elements of `x`."""
    order: np.ndarray
    """Infinite if there is no remainder, and 0 at a discontinuity."""
    origin: Node | None = None
    """The operation that causes the remainder of lowest order."""

    @cached_property
    def deviation_order(self) -> np.ndarray:
        """The order of the whole difference from `value`."""
        return np.asarray(np.minimum(np.where(self.gradient.any(0), 1, np.inf), self.order))


type _Remainder = tuple[ArrayLike, Node | None]


def make_constant(value: ArrayLike) -> Expansion:
    return Expansion(np.atleast_1d(np.asarray(value, float)), np.zeros((1, 1)), np.full(1, np.inf))


def make_undefined(origin: Node) -> Expansion:
    return Expansion(np.full(1, np.nan), np.zeros((1, 1)), np.zeros(1), origin)


def apply_op(op: Op, node: Node, *operands: Expansion) -> Expansion:
    """Return the expansion of an elementwise `op`. `node` is the origin of any singularity."""
    if op is Op.SELECT:
        condition, first, second = operands
        return _select_branch(node, condition, first, second)
    if op is Op.ABS:
        return apply_op(Op.MAXIMUM, node, operands[0], apply_op(Op.NEGATE, node, operands[0]))
    if op in (Op.MINIMUM, Op.MAXIMUM):
        comparison = Op.GREATER if op is Op.MINIMUM else Op.LESS
        left, right = operands
        condition = apply_op(comparison, node, left, right)
        # Where the outcome switches, the values differ only by rounding.
        result = _select_branch(node, condition, right, left, is_continuous=True)
        return _replace_undefined(result, right)
    assert op.info.fold
    value = np.asarray(op.info.fold(*(operand.value for operand in operands)), float)
    if all(np.isinf(operand.deviation_order).all() for operand in operands):
        return make_constant(value)
    if op in STEP_FUNCTION_OPS or op in _LOGICAL_OPS:
        return _apply_step_function(op, node, value, operands)
    return _apply_smooth_op(op, node, value, operands)


def _build_expansion(
    value: np.ndarray, gradient: np.ndarray, remainders: Sequence[_Remainder]
) -> Expansion:
    """Of the remainders with the lowest order, the first gives the origin."""
    order = np.min(np.broadcast_arrays(value * 0 + np.inf, *(x for x, _ in remainders))[1:], 0)
    origin = min(remainders, key=lambda remainder: float(np.asarray(remainder[0]).min()))[1]
    return Expansion(value, gradient, np.atleast_1d(order), origin)


def _replace_undefined(result: Expansion, operand: Expansion) -> Expansion:
    """Propagate a NaN `operand`, which every comparison ignores."""
    return _select_branch(None, make_constant(np.isnan(operand.value)), operand, result)


def _select_branch(
    node: Node | None,
    condition: Expansion,
    first: Expansion,
    second: Expansion,
    is_continuous: bool = False,
) -> Expansion:
    is_first, is_switching = condition.value != 0, condition.order == 0
    has_kink = (first.gradient != second.gradient).any(0)
    has_jump = (first.value != second.value) & (not is_continuous)
    switch_order = np.where(has_jump, 0, np.where(has_kink, 1, np.inf))
    return _build_expansion(
        np.where(is_first, first.value, second.value),
        np.where(is_first, first.gradient, second.gradient),
        [
            (np.where(is_first | is_switching, first.order, np.inf), first.origin),
            (np.where(~is_first | is_switching, second.order, np.inf), second.origin),
            (np.where(is_switching, switch_order, np.inf), condition.origin or node),
        ],
    )


def _apply_step_function(
    op: Op, node: Node, value: np.ndarray, operands: Sequence[Expansion]
) -> Expansion:
    """The result is discontinuous if the nearest other values of the operands change it."""
    assert op.info.fold
    neighbors, remainders = [], list[_Remainder]()
    for operand in operands:
        x, is_varying = operand.value, np.isfinite(operand.deviation_order)
        if op in _LOGICAL_OPS:
            neighbors.append([x, np.where(is_varying, 1 - x, x)])
        else:
            ends = (-np.inf, np.inf)
            neighbors.append([np.where(is_varying, np.nextafter(x, end), x) for end in ends])
            has_jump = (operand.order == 0) & ~np.isinf(x)
            remainders.append((np.where(has_jump, 0, np.inf), operand.origin))
    outcomes = [op.info.fold(*values) != value for values in itertools.product(*neighbors)]
    origin = _find_lowest_origin(operands) if op in _LOGICAL_OPS else node
    remainders.append((np.where(np.any(np.broadcast_arrays(*outcomes), 0), 0, np.inf), origin))
    return _build_expansion(value, np.zeros((1, 1)), remainders)


def _apply_smooth_op(
    op: Op, node: Node, value: np.ndarray, operands: Sequence[Expansion]
) -> Expansion:
    first, last = operands[0], operands[-1]
    # A power of 0 has no Taylor series, but it has an order.
    exponent = last.value if op is Op.POWER else 0.5 if op is Op.SQRT else 1
    is_zero_power = (first.value == 0) & (exponent != 1)
    is_singular = ~np.isfinite(value) | (op is Op.ATAN2) & (first.value == 0) & (last.value == 0)
    gradient, remainders = np.zeros((1, 1)), list[_Remainder]()
    for operand, partial in zip(operands, _compute_partials(op, operands), strict=True):
        is_varying = np.isfinite(operand.deviation_order)
        is_linear = is_varying & (partial != 0) & ~is_zero_power
        gradient = gradient + np.where(is_linear & ~is_singular, partial * operand.gradient, 0)
        has_remainder = is_linear | ~np.isfinite(operand.value)
        remainders.append((np.where(has_remainder, operand.order, np.inf), operand.origin))
    power_order = np.where(exponent == 0, np.inf, np.maximum(exponent, 0) * first.deviation_order)
    nonlinear_order = np.where(is_zero_power, power_order, _compute_nonlinear_order(op, operands))
    is_root = np.any(is_zero_power & (nonlinear_order <= 1) & (first.order > 1))
    remainders.append((nonlinear_order, node if is_root else _find_lowest_origin(operands)))
    remainders.append((np.where(is_singular, 0, np.inf), node))
    return _build_expansion(value, gradient, remainders)


def _compute_partials(op: Op, operands: Sequence[Expansion]) -> list[ArrayLike]:
    """Return the derivative for each operand: exact for arithmetic, or else a finite difference."""
    values = [operand.value for operand in operands]
    match op:
        case Op.ADD | Op.BROADCAST:
            return [1] * len(values)
        case Op.SUBTRACT:
            return [1, -1]
        case Op.NEGATE:
            return [-1]
        case Op.MULTIPLY:
            return [values[1], values[0]]
        case Op.DIVIDE:
            return [1 / values[1], -values[0] / values[1] ** 2]
    assert op.info.fold
    partials = list[ArrayLike]()
    for index, x in enumerate(values):
        step = _RELATIVE_STEP * np.where(x == 0, 1, abs(x))
        above, below = (
            op.info.fold(*values[:index], x + offset, *values[index + 1 :])
            for offset in (step, -step)
        )
        partials.append((above - below) / (2 * step))
    return partials


def _compute_nonlinear_order(op: Op, operands: Sequence[Expansion]) -> ArrayLike:
    """Return the order of the second-order terms of a Taylor series."""
    first, last = operands[0].deviation_order, operands[-1].deviation_order
    match op:
        case Op.ADD | Op.SUBTRACT | Op.NEGATE | Op.BROADCAST:
            return np.inf
        case Op.MULTIPLY:
            return np.asarray(first + last)
        case Op.DIVIDE | Op.ATAN2:
            is_odd = op is Op.ATAN2
            own_order = np.where(operands[0].value == 0, 3 * first if is_odd else np.inf, 2 * last)
            return np.asarray(np.minimum(first + last, own_order))
    return 2 * np.minimum(first, last)


def _find_lowest_origin(operands: Sequence[Expansion]) -> Node | None:
    return min(operands, key=lambda operand: float(operand.order.min())).origin

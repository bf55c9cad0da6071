"""Finds the IR nodes at which the NaNs and infinities of an update originate.

The search propagates element masks backwards from the values shown in the trace. It therefore
ignores branches that were not taken, elements that a select discarded, and infinities that `min`
absorbed.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op, OpKind


def find_non_finite_origins(
    program: Program, values: Mapping[Node, Array], visible_values: Iterable[tuple[Node, Array]]
) -> list[tuple[Node, str]]:
    """Return each originating node with "NaN" or "infinity", in program order.

    `visible_values` pairs each node shown in the trace with the mask of its shown elements.
    """
    pending_masks: dict[Node, Array] = {}

    def propagate_mask(node: Node, mask: Array) -> None:
        non_finite = ~np.isfinite(values[node]) & unbroadcast_mask(mask, np.shape(values[node]))
        if non_finite.any():
            pending_masks[node] = non_finite | pending_masks.get(node, False)

    for node, mask in visible_values:
        propagate_mask(node, mask)
    origins = []
    for node in reversed(program.body):
        if (non_finite := pending_masks.pop(node, None)) is None:
            continue
        operands = [values[operand] for operand in node.operands]
        if node.op is Op.SELECT:
            propagate_mask(node.operands[1], non_finite & operands[0])
            propagate_mask(node.operands[2], non_finite & ~operands[0])
            continue
        for operand in node.operands:
            propagate_mask(operand, non_finite if node.is_pointwise else np.True_)
        if kind := _classify_origin(node, values[node], operands, non_finite):
            origins.append((node, kind))
    return origins[::-1]


def unbroadcast_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Reduce `mask` to `shape`: an element is set if it broadcasts to any set element of `mask`."""
    if np.ndim(mask) != len(shape):
        return np.any(mask)
    axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
    reduced = np.any(mask, axes, keepdims=True)
    if any(actual not in (1, length) for actual, length in zip(reduced.shape, shape, strict=True)):
        return np.any(mask)
    return np.broadcast_to(reduced, shape)


def _classify_origin(
    node: Node, value: Array, operands: list[Array], non_finite: Array
) -> str | None:
    """Return "NaN" or "infinity" if the node produces one that its operands do not contain.

    An `inf` that is a literal, an argument or a state's initial value is intentional.
    """
    is_intentional = node.op in (Op.CONSTANT, Op.ARGUMENT) or (
        node.op is Op.STATE and np.isinf(node.value)
    )
    nans = non_finite & np.isnan(value)
    infinities = non_finite & np.isinf(value) & (not is_intentional)
    for operand in operands:
        has_nan, is_non_finite = np.isnan(operand), ~np.isfinite(operand)
        nans = nans & ~(has_nan if node.is_pointwise else has_nan.any())
        infinities = infinities & ~(is_non_finite if node.is_pointwise else is_non_finite.any())
    return "NaN" if nans.any() else "infinity" if infinities.any() else None


def get_origin_priority(node: Node) -> int:
    """Sort key that orders causes before effects across parameters.

    A global reduction comes last because it spreads one parameter's NaN to all parameters.
    """
    return 0 if node.op.kind is OpKind.LEAF else 2 if node.op.kind is OpKind.GLOBAL else 1

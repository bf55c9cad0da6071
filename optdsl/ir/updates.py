"""Builds and analyzes the operations that replace a part of a tensor.

An update chain is a sequence of such operations, each on the result of the one before. The planner
runs the chain of a stored tensor in that tensor's buffer. A select on the whole tensor would end
the chain, so a conditional update selects between the new part and the old one instead.
"""

from dataclasses import replace

from optdsl.ir.nodes import Node
from optdsl.ir.ops import UPDATE_OPS, Op
from optdsl.ir.types import ONE

CHECKED_INDEX = "checked"
"""The label of a `take` or a `put` whose indices come from the rule, and so may be invalid."""


def is_strided_part(node: Node) -> bool:
    """Return whether `node` reads a slice or a single index, and so can be a view."""
    return node.op is Op.SLICE or (node.op is Op.TAKE and set(node.operands[1].shape) == {ONE})


def list_update_chain(value: Node) -> list[Node]:
    """Return the updates that end in `value`, first to last. It is empty for any other node."""
    chain = []
    while value.op in UPDATE_OPS:
        chain.append(value)
        value = value.operands[0]
    return chain[::-1]


def mask_update(update: Node, condition: Node) -> Node:
    """Return `update` as an operation that changes nothing unless the scalar `condition` holds."""
    base, part, *indices = update.operands
    old_part = replace(
        update, op=UPDATE_OPS[update.op], operands=(base, *indices), type=part.type, label=""
    )
    masked_part = Node(Op.SELECT, (condition, part, old_part), part.type, span=update.span)
    return replace(update, operands=(base, masked_part, *indices))


def is_masked_chain(value: Node, base: Node, condition: Node, outcome: bool) -> bool:
    """Return whether `value` updates `base`, and only if `condition` has this `outcome`."""
    if value is base:
        return False
    while value is not base:
        if value.op not in UPDATE_OPS or (condition, outcome) not in _list_masks(value):
            return False
        value = value.operands[0]
    return True


def _list_masks(update: Node) -> list[tuple[Node, bool]]:
    """Return the conditions that `mask_update` has added, each with the outcome that it needs."""
    base, part, *indices = update.operands
    window = (UPDATE_OPS[update.op], (base, *indices), update.axis, update.start, update.stride)
    masks = []
    while part.is_branch:
        condition, part, old = part.operands
        if (old.op, old.operands, old.axis, old.start, old.stride) != window:
            break
        masks.append((condition, True))
        if condition.op is Op.NOT:
            masks.append((condition.operands[0], False))
    return masks

"""Keeps the infinities and NaNs of unselected values out of a program's derivatives.

Automatic differentiation multiplies an unselected value's local derivative by zero, which gives NaN
if that derivative is not finite. So wherever a nonlinear operation's result is not selected, this
pass replaces its operands by a number at which every operation is smooth. Conditions still read the
original values, and the target must stop derivatives at `STEP_FUNCTION_OPS`.
"""

import math
from dataclasses import replace

from optdsl.ir.nodes import (
    Node,
    Output,
    Program,
    collect_ancestors,
    make_axis_reduction,
    make_constant,
    make_elementwise,
    rewrite_program,
)
from optdsl.ir.ops import (
    SAMPLE_OPS,
    STEP_FUNCTION_OPS,
    UPDATE_OPS,
    VIEW_OPS,
    BindingTime,
    Op,
    OpKind,
)
from optdsl.ir.types import ONE, Shape
from optdsl.ir.updates import is_strided_part
from optdsl.passes.common_subexpressions import eliminate_common_subexpressions

_SMOOTH_POINT = 0.5
_LINEAR_OPS = frozenset(
    {
        *(Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.SELECT, Op.BROADCAST, Op.STOCHASTIC_ROUND),
        *(Op.SUM, *VIEW_OPS, *SAMPLE_OPS),
        *(Op.SLICE, Op.TAKE, Op.UPDATE_SLICE, Op.PUT, Op.CONCATENATE, Op.SORT),
    }
)

type Mask = Node | None
"""A boolean that is true wherever a derivative can flow through a node. None means everywhere."""


def mask_derivatives(program: Program) -> Program:
    program = rewrite_program(program, _expose_selection)
    masks = _compute_masks(program)
    masked: dict[Node, Node] = {}
    contributions: dict[Node, Node] = {}
    for node in filter(masks.__contains__, program.body):
        operands = tuple(masked.get(operand, operand) for operand in node.operands)
        if node.op.kind is OpKind.GLOBAL:
            contributions[node] = operands[0]
            continue
        if (mask := masks[node]) and node.op not in _LINEAR_OPS:
            # A matrix product's mask does not align with its operands.
            mask = _reduce_mask(mask, None) if node.op.kind is OpKind.EXTERN else mask
            operands = tuple(_replace_unselected(operand, mask) for operand in operands)
        masked[node] = node if operands == node.operands else replace(node, operands=operands)
    outputs = tuple(Output(out.target, masked.get(out.value, out.value)) for out in program.outputs)
    # A global reduction runs once, on the masked contribution, for both versions of its consumers.
    reductions = [node for node in program.body if node.op.kind is OpKind.GLOBAL]
    roots = [root for node in reductions for root in (contributions[node], node)]
    body = collect_ancestors([*roots, *(output.value for output in outputs)])
    sites = {node.label: contributions[node] for node in reductions}
    rewritten: dict[Node, Node] = {}
    for node in body:
        sources = (sites[node.label],) if node.op.kind is OpKind.GLOBAL else node.operands
        operands = tuple(rewritten[source] for source in sources)
        rewritten[node] = node if operands == node.operands else replace(node, operands=operands)
    outputs = tuple(Output(output.target, rewritten[output.value]) for output in outputs)
    roots = [*map(rewritten.__getitem__, reductions), *(output.value for output in outputs)]
    return eliminate_common_subexpressions(
        replace(program, body=tuple(collect_ancestors(roots)), outputs=outputs)
    )


def _has_derivative(node: Node) -> bool:
    """A scheduled argument may be a traced array."""
    return node.binding_time is BindingTime.DATA or any(
        source.op is Op.SCHEDULED
        for source in collect_ancestors([node], lambda x: x.binding_time < BindingTime.SCHEDULED)
    )


def _expose_selection(node: Node) -> Node:
    """Write `min` and `max` as selects, and give a root the derivative 0 at 0."""
    if not _has_derivative(node):
        return node
    zero = make_constant(0)
    if node.op in (Op.MINIMUM, Op.MAXIMUM):
        left, right = node.operands
        comparison = make_elementwise(Op.LESS if node.op is Op.MINIMUM else Op.GREATER, left, right)
        selects_left = make_elementwise(
            Op.OR, comparison, make_elementwise(Op.NOT_EQUAL, left, left)
        )
        return make_elementwise(Op.SELECT, selects_left, left, right)
    if node.op not in (Op.SQRT, Op.POWER):
        return node
    is_singular = make_elementwise(Op.EQUAL, node.operands[0], zero)
    if node.op is Op.POWER:
        for op, bound in ((Op.GREATER, zero), (Op.LESS, make_constant(1))):
            is_within_bound = make_elementwise(op, node.operands[1], bound)
            is_singular = make_elementwise(Op.AND, is_singular, is_within_bound)
    return make_elementwise(Op.SELECT, is_singular, zero, node)


def _compute_masks(program: Program) -> dict[Node, Mask]:
    """Return the mask of each node that a derivative can reach."""
    indices = {node: index for index, node in enumerate(program.body)}
    masks: dict[Node, Mask] = dict.fromkeys(program.get_roots())
    # The first global reduction that consumes each node. Its mask cannot wait for that result.
    first_consumers: dict[Node, float] = {}
    last_reductions: dict[Node, int] = {}

    def find_last_reduction(mask: Node) -> int:
        for node in collect_ancestors([mask], stop=last_reductions.__contains__):
            if node.op.kind is OpKind.GLOBAL:
                last_reductions[node] = indices[node]
            elif node not in last_reductions:
                last_reductions[node] = max(
                    map(last_reductions.__getitem__, node.operands), default=-1
                )
        return last_reductions[mask]

    for node in filter(masks.__contains__, reversed(program.body)):
        is_global = node.op.kind is OpKind.GLOBAL
        if node.op in STEP_FUNCTION_OPS or node.type.is_boolean:
            del masks[node]
            continue
        consumer = indices[node] if is_global else first_consumers.get(node, math.inf)
        if is_global or ((mask := masks[node]) and find_last_reduction(mask) >= consumer):
            masks[node] = None
        for index, operand in enumerate(node.operands):
            if _has_derivative(operand) and not operand.type.is_boolean:
                mask = _compute_operand_mask(node, index, masks[node])
                masks[operand] = _unite_masks(masks[operand], mask) if operand in masks else mask
                first_consumers[operand] = min(first_consumers.get(operand, math.inf), consumer)
    return masks


def _compute_operand_mask(node: Node, index: int, mask: Mask) -> Mask:
    if node.op is Op.SELECT:
        condition = node.operands[0] if index == 1 else make_elementwise(Op.NOT, node.operands[0])
        mask = make_elementwise(Op.AND, mask, condition) if mask else condition
    if node.op in UPDATE_OPS or is_strided_part(node):
        return _compute_part_mask(node, index, mask)
    is_aligned = node.op.kind is not OpKind.EXTERN
    return mask and _reduce_mask(mask, node.operands[index].type.shape if is_aligned else None)


def _compute_part_mask(node: Node, index: int, mask: Mask) -> Mask:
    """Move the mask of an operation that reads or replaces a part to the operand at `index`."""
    is_update = node.op in UPDATE_OPS
    if index > is_update:
        return None
    indices = node.operands[1 + is_update :]
    flag = make_elementwise(Op.NUMBER, mask) if mask else make_constant(1)
    flags = Node(Op.BROADCAST, (flag,), node.type)
    operands: tuple[Node, ...]
    if is_update and index == 1:
        op, operands = UPDATE_OPS[node.op], (flags,)
    else:
        zeros = Node(Op.BROADCAST, (make_constant(0),), node.operands[is_update].type)
        op = Op.PUT if indices else Op.UPDATE_SLICE
        operands = (flags, zeros) if is_update else (zeros, flags)
    moved = replace(node, op=op, operands=(*operands, *indices), type=node.operands[index].type)
    return make_elementwise(Op.GREATER, moved, make_constant(0))


def _unite_masks(first: Mask, second: Mask) -> Mask:
    return first if first is second else first and second and make_elementwise(Op.OR, first, second)


def _reduce_mask(mask: Node, shape: Shape | None) -> Node:
    """Return whether any element is true, along each axis on which `shape` is broadcast."""
    if not mask.is_tensor:
        return mask
    axes = [
        axis
        for axis, extent in enumerate(mask.shape)
        if extent != ONE and shape and shape[axis] == ONE
    ]
    if shape and not axes:
        return mask
    counts = make_elementwise(Op.NUMBER, mask)
    for axis in axes:
        counts = make_axis_reduction(Op.AMAX, counts, axis)
    return make_elementwise(
        Op.GREATER, counts if shape else Node(Op.AMAX, (counts,)), make_constant(0)
    )


def _replace_unselected(operand: Node, mask: Node) -> Node:
    if operand.op is Op.CONSTANT and math.isfinite(operand.value) and operand.value != 0:
        return operand
    substitute = make_constant(_SMOOTH_POINT)
    if operand.is_tensor and not mask.is_tensor:
        # Both sides of a branch have the result's shape.
        substitute = Node(Op.BROADCAST, (substitute,), operand.type)
    return make_elementwise(Op.SELECT, mask, operand, substitute)

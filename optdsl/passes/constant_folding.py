"""Constant folding, and the identities that hold for every float up to the sign of zero."""

import math
from dataclasses import replace

from optdsl.ir.evaluate import fold_operation
from optdsl.ir.nodes import Node, Program, make_constant, make_elementwise, rewrite_program
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.types import has_full_shape

_RIGHT_IDENTITY = {
    Op.ADD: 0,
    Op.SUBTRACT: 0,
    Op.MULTIPLY: 1,
    Op.DIVIDE: 1,
    Op.AND: 1,
    Op.OR: 0,
    Op.MINIMUM: math.inf,
    Op.MAXIMUM: -math.inf,
}
_COMMUTATIVE_OPS = (Op.ADD, Op.MULTIPLY, Op.AND, Op.OR, Op.MINIMUM, Op.MAXIMUM)


def fold_constants(program: Program) -> Program:
    return rewrite_program(program, _simplify_node)


def _is_constant(node: Node, value: float) -> bool:
    return node.op is Op.CONSTANT and node.value == value


def _simplify_node(node: Node) -> Node:
    if node.op is Op.ATTRIBUTE:
        return make_constant(node.value, node.type.is_boolean)
    if node.op is Op.LENGTH and not node.extent.axes:
        return make_constant(node.extent.factor)
    if node.op.kind is not OpKind.ELEMENTWISE:
        return node
    operands = node.operands
    if not node.is_tensor and all(operand.op is Op.CONSTANT for operand in operands):
        value = fold_operation(node.op, [operand.value for operand in operands])
        return make_constant(value, node.type.is_boolean)
    if node.op in _RIGHT_IDENTITY:
        if _is_constant(operands[1], _RIGHT_IDENTITY[node.op]):
            return operands[0]
        if node.op in _COMMUTATIVE_OPS and _is_constant(operands[0], _RIGHT_IDENTITY[node.op]):
            return operands[1]
    if node.op is Op.NOT and operands[0].op is Op.NOT:
        return operands[0].operands[0]
    return _simplify_branch(node) if node.is_branch else _sink_broadcast(node)


def _simplify_branch(node: Node) -> Node:
    condition, then_value, else_value = node.operands
    if condition.op is Op.CONSTANT:
        return then_value if condition.value else else_value
    if condition.op is Op.NOT:
        # With one condition node for both outcomes, a backend sees that they are exclusive.
        swapped = replace(node, operands=(condition.operands[0], else_value, then_value))
        return _simplify_branch(swapped)
    return then_value if then_value is else_value else node


def _sink_broadcast(node: Node) -> Node:
    """Rewrite `op(broadcast(x))` as `broadcast(op(x))`, which computes fewer elements."""
    if node.op is Op.SELECT or all(operand.op is not Op.BROADCAST for operand in node.operands):
        return node
    operands = [
        operand.operands[0] if operand.op is Op.BROADCAST else operand for operand in node.operands
    ]
    if node.op is Op.BROADCAST:
        return replace(node, operands=tuple(operands))
    result = _simplify_node(make_elementwise(node.op, *operands, span=node.span))
    if has_full_shape(result.type.shape, node.type.shape):
        return result
    return Node(Op.BROADCAST, (result,), node.type, span=node.span)

"""Two rewrites of bias corrections: scalars of the form `1 - a^b`."""

from optdsl.ir.nodes import Node, Program, make_constant, make_elementwise, rewrite_program
from optdsl.ir.ops import BindingTime, Op


def _is_bias_correction(node: Node) -> bool:
    if node.op is not Op.SUBTRACT or node.is_tensor or node.binding_time <= BindingTime.ATTRIBUTE:
        return False
    left, right = node.operands
    return left.op is Op.CONSTANT and left.value == 1 and right.op is Op.POWER


def invert_bias_corrections(program: Program) -> Program:
    """Replace a per-element division by a bias correction with a multiplication by its reciprocal.

    Other divisions are unchanged, because `x / amax(x)` must reach exactly 1 and the reciprocal of
    a tiny divisor overflows. A bias correction is already rounded, and is either 0 or far from 0.
    """
    reciprocals: dict[Node, Node] = {}

    def replace_division(node: Node) -> Node:
        if node.op is not Op.DIVIDE or not node.is_tensor:
            return node
        tensor, divisor = node.operands
        if not _is_bias_correction(divisor):
            return node
        reciprocal = make_elementwise(Op.DIVIDE, make_constant(1), divisor)
        reciprocal = reciprocals.setdefault(divisor, reciprocal)
        return make_elementwise(Op.MULTIPLY, tensor, reciprocal, span=node.span)

    return rewrite_program(program, replace_division)


def avoid_cancellation(program: Program) -> Program:
    """Rewrite `1 - a^b` as `-expm1(b * log(a))`, for targets whose scalars are float32.

    In float32, `1 - 0.99999^1` has only three significant digits. The rewritten form has full
    precision, because the host computes `log(a)` in float64.
    """

    def rewrite_correction(node: Node) -> Node:
        if not _is_bias_correction(node):
            return node
        base, exponent = node.operands[1].operands
        logarithm = make_elementwise(Op.MULTIPLY, exponent, make_elementwise(Op.LOG, base))
        accurate_value = make_elementwise(Op.NEGATE, make_elementwise(Op.EXPM1, logarithm))
        is_base_positive = make_elementwise(Op.GREATER, base, make_constant(0))
        return make_elementwise(Op.SELECT, is_base_positive, accurate_value, node)

    return rewrite_program(program, rewrite_correction)

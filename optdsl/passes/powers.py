"""Replaces small constant powers by multiplications and square roots, far cheaper than `pow`."""

from optdsl.ir.nodes import Node, Program, make_constant, make_elementwise, rewrite_program
from optdsl.ir.ops import Op

# Each multiplication rounds, so longer chains would be less accurate than `pow`.
_MAX_EXPONENT = 8


def expand_powers(program: Program) -> Program:
    return rewrite_program(program, _expand_power)


def _expand_power(node: Node) -> Node:
    if node.op is not Op.POWER or node.operands[1].op is not Op.CONSTANT:
        return node
    base, exponent = node.operands[0], node.operands[1].value
    if abs(exponent) == 0.5:
        return make_elementwise(Op.SQRT if exponent > 0 else Op.RSQRT, base, span=node.span)
    if not exponent.is_integer() or not 1 <= abs(exponent) <= _MAX_EXPONENT:
        return node
    if exponent < 0:
        # Taking the reciprocal first avoids an intermediate overflow when the result is small.
        base = make_elementwise(Op.DIVIDE, make_constant(1), base, span=node.span)
    result = base
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = make_elementwise(Op.MULTIPLY, result, result, span=node.span)
        if bit == "1":
            result = make_elementwise(Op.MULTIPLY, result, base, span=node.span)
    return result

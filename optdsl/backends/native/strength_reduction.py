"""Selects cheaper float32 functions for operands whose range is known."""

from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op

_MAX_SMALL_EXPONENT = 0.75


def find_specialized_template(node: Node) -> str | None:
    """Return a cheaper template for `node`, if its operands allow one.

    The general float32 functions handle every special case, or compute in float64.
    """
    match node.op, node.operands:
        case Op.POWER, [_, Node(op=Op.CONSTANT, value=exponent)] if (
            1e-30 < abs(exponent) <= _MAX_SMALL_EXPONENT
        ):
            return "od_pow_small_exponent({0}, {1})"
    return None

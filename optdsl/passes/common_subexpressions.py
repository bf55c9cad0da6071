"""Common subexpression elimination: merges nodes that compute the same value."""

from collections.abc import Hashable

from optdsl.ir.nodes import Node, Program, rewrite_program


def eliminate_common_subexpressions(program: Program) -> Program:
    canonical_nodes: dict[Hashable, Node] = {}

    def intern_node(node: Node) -> Node:
        # `repr` distinguishes 0.0 from -0.0, and makes one NaN equal to another.
        attributes = (
            repr(node.value),
            node.label,
            node.axis,
            node.start,
            node.stride,
            node.result_index,
            node.extent,
            node.rounding_target,
            node.product_dtype,
            node.coefficients,
        )
        return canonical_nodes.setdefault((node.op, node.operands, node.type, attributes), node)

    return rewrite_program(program, intern_node)

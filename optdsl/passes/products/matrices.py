"""Builds and recognizes the nodes that the passes over matrix products share."""

from collections import Counter
from collections.abc import Callable, Container

from optdsl.ir.nodes import Node, Program, rewrite_program, transpose_shape
from optdsl.ir.ops import Op
from optdsl.ir.types import ONE, Type


def transpose_matrices(node: Node) -> Node:
    if node.op is Op.TRANSPOSE:
        return node.operands[0]
    return Node(Op.TRANSPOSE, (node,), Type(transpose_shape(node.shape)), span=node.span)


def make_identity(matrices: Node) -> Node:
    """Return an identity matrix that broadcasts against the square `matrices`."""
    identity = Node(Op.EYE, (), Type(matrices.shape[-2:]))
    shape = (ONE,) * (len(matrices.shape) - 2) + identity.shape
    return identity if shape == identity.shape else Node(Op.RESHAPE, (identity,), Type(shape))


def is_per_matrix(node: Node) -> bool:
    """Whether `node` has one value for all the elements of a matrix."""
    return all(extent == ONE for extent in node.shape[-2:])


def rewrite_private_nodes(
    program: Program, rewrite_node: Callable[[Node, Container[Node]], Node]
) -> Program:
    """Like `rewrite_program`. The callback also gets the earlier nodes that have only one use."""
    use_counts = Counter(operand for node in program.body for operand in node.operands)
    use_counts.update(output.value for output in program.outputs)
    # The callback receives rewritten nodes, so they are matched to the originals by position.
    originals = iter(program.body)
    private_nodes: set[Node] = set()

    def visit_node(node: Node) -> Node:
        new_node = rewrite_node(node, private_nodes)
        if use_counts[next(originals)] == 1:
            private_nodes.add(new_node)
        return new_node

    return rewrite_program(program, visit_node)

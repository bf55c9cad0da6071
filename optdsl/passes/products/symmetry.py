"""Finds the matrix products whose results are symmetric, of which one triangle is enough.

Polynomials of one symmetric matrix commute, so their products are symmetric too. That covers every
square product of a Newton-Schulz iteration.
"""

from dataclasses import replace

from optdsl.ir.nodes import Node, Program, rewrite_program
from optdsl.ir.ops import PRODUCT_OPS, Op, OpKind
from optdsl.ir.types import ONE
from optdsl.passes.products.matrices import is_per_matrix, transpose_matrices


def use_symmetric_products(program: Program) -> Program:
    return rewrite_program(program, _SymmetryInference().rewrite_node)


class _SymmetryInference:
    def __init__(self) -> None:
        self._variables: dict[Node, frozenset[Node]] = {}
        """For each symmetric node, the matrix of which it is a polynomial, or none for `eye`."""

    def rewrite_node(self, node: Node) -> Node:
        if node.op is Op.TRANSPOSE and node.operands[0] in self._variables:
            return node.operands[0]
        variables = self._infer_variables(node)
        if variables is None:
            return node
        if node.op is Op.MATMUL:
            left, right = node.operands
            # NumPy recognizes a product with a transposed view, for which BLAS has a routine.
            operands = (left, transpose_matrices(left) if left is right else right)
            node = replace(node, op=Op.SYMMETRIC_MATMUL, operands=operands)
        self._variables[node] = variables if len(variables) <= 1 else frozenset([node])
        return node

    def _infer_variables(self, node: Node) -> frozenset[Node] | None:
        """Return None if `node` may be asymmetric, and several nodes if it is no polynomial."""
        if len(node.shape) < 2 or node.shape[-1] != node.shape[-2] or node.shape[-1] == ONE:
            return None
        if node.op is Op.EYE:
            return frozenset()
        if node.op is Op.RESHAPE and self._variables.get(node.operands[0]) == frozenset():
            return frozenset() if node.shape[-2:] == node.operands[0].shape[-2:] else None
        matrices = [operand for operand in node.operands if not is_per_matrix(operand)]
        are_symmetric = all(matrix in self._variables for matrix in matrices)
        variables = frozenset[Node]().union(*(self._variables.get(x, ()) for x in matrices))
        new_variable = frozenset([node, *node.operands])
        if node.op is Op.MATMUL:
            if are_symmetric and len(variables) <= 1:
                return variables
            return new_variable if self._is_congruence(*node.operands) else None
        if node.op.kind is OpKind.ELEMENTWISE and are_symmetric:
            return variables if _is_linear(node, matrices) else new_variable
        return None

    def _is_congruence(self, left: Node, right: Node) -> bool:
        """Whether `left @ right` is `a @ s @ a.T`, with `s` symmetric, diagonal or absent."""
        if _is_transpose_pair(left, right):
            return True
        if left.op in PRODUCT_OPS and left.operands[1] in self._variables:
            return self._is_transpose(left.operands[0], right)
        if right.op in PRODUCT_OPS and right.operands[0] in self._variables:
            return self._is_transpose(left, right.operands[1])
        if left.op is Op.MULTIPLY:
            return any(
                self._is_transpose(matrix, right) and (not row.shape or row.shape[-2] == ONE)
                for matrix, row in (left.operands, left.operands[::-1])
            )
        return False

    def _is_transpose(self, left: Node, right: Node) -> bool:
        return _is_transpose_pair(left, right) or (left is right and left in self._variables)


def _is_transpose_pair(left: Node, right: Node) -> bool:
    return any(
        view.op is Op.TRANSPOSE and view.operands[0] is matrix
        for view, matrix in ((left, right), (right, left))
    )


def _is_linear(node: Node, matrices: list[Node]) -> bool:
    """Whether `node` is a linear combination of `matrices`, which are among its operands."""
    match node.op:
        case Op.ADD | Op.SUBTRACT:
            return len(matrices) == 2
        case Op.MULTIPLY | Op.NEGATE | Op.BROADCAST:
            return len(matrices) == 1
        case Op.DIVIDE:
            return is_per_matrix(node.operands[1])
    return node.is_branch

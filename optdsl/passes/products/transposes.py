"""Sinks transposes until they cancel or reach a matrix product, which absorbs them at no cost.

A kernel reads its operands in memory order, so a transposed operand would have to be copied first.
"""

from collections.abc import Container
from dataclasses import replace

from optdsl.ir.nodes import (
    Node,
    Program,
    collect_ancestors,
    make_elementwise,
    rewrite_program,
)
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.types import ONE, multiply_extents
from optdsl.passes.products.matrices import rewrite_private_nodes, transpose_matrices


def sink_transposes(program: Program) -> Program:
    # After the last operation that could absorb a transpose, sinking it would only split a kernel.
    candidates = set(collect_ancestors(node for node in program.body if not node.is_pointwise))
    # The callback receives rewritten nodes, so they are matched to the originals by position.
    candidate_flags = (node in candidates for node in program.body)
    return rewrite_program(
        program, lambda node: _sink_transpose(node) if next(candidate_flags) else node
    )


def orient_products(program: Program) -> Program:
    """Rewrite `(a @ b).T` as `b.T @ a.T`, whose result is already in a kernel's order."""

    def orient_product(node: Node, private_nodes: Container[Node]) -> Node:
        product = node.operands[0] if node.op is Op.TRANSPOSE else node
        if product is node or product.op is not Op.MATMUL or product not in private_nodes:
            return node
        operands = tuple(map(transpose_matrices, reversed(product.operands)))
        return replace(product, operands=operands, type=node.type)

    return rewrite_private_nodes(program, orient_product)


def _is_changed_by_transpose(node: Node) -> bool:
    """False for a scalar, and for a tensor with one element for each matrix of a batch."""
    return node.op is Op.TRANSPOSE or any(extent != ONE for extent in node.shape[-2:])


def _reduces_transposed_matrices(node: Node) -> bool:
    """Return whether `node` reduces an axis into which both axes of a transpose were merged."""
    (merged,) = node.operands
    if merged.op is not Op.RESHAPE or node.axis != len(merged.shape) - 1:
        return False
    (source,) = merged.operands
    matrix_size = multiply_extents(source.shape[-2:])
    return source.op is Op.TRANSPOSE and merged.shape[-1] == matrix_size


def _sink_transpose(node: Node) -> Node:
    if node.op.kind is OpKind.REDUCTION and _reduces_transposed_matrices(node):
        (merged,) = node.operands
        return replace(node, operands=(replace(merged, operands=merged.operands[0].operands),))
    tensor_ops = {operand.op for operand in node.operands if _is_changed_by_transpose(operand)}
    if node.op is Op.MATMUL or tensor_ops != {Op.TRANSPOSE}:
        return node
    operands = [
        transpose_matrices(operand) if _is_changed_by_transpose(operand) else operand
        for operand in node.operands
    ]
    if node.op is Op.TRANSPOSE:
        return operands[0]
    if node.op.kind is OpKind.REDUCTION and node.axis is None:
        return replace(node, operands=tuple(operands))
    is_elementwise = node.op.kind is OpKind.ELEMENTWISE and node.op is not Op.BROADCAST
    if is_elementwise and not node.type.is_boolean:
        return transpose_matrices(make_elementwise(node.op, *operands, span=node.span))
    return node

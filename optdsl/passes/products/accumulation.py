"""Fuses `a * x + b * (y @ z)` into the product, which saves a pass over its result."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import NamedTuple

from optdsl.ir.nodes import Node, Program, make_constant, make_elementwise
from optdsl.ir.ops import Op
from optdsl.ir.types import ONE, resolve_shape
from optdsl.passes.products.matrices import is_per_matrix, make_identity, rewrite_private_nodes


class _Term(NamedTuple):
    """`sign * scale * matrix`. A `scale` of None is 1."""

    sign: int
    scale: Node | None
    matrix: Node

    def apply_scale(self, matrix: Node) -> Node:
        scaled = make_elementwise(Op.MULTIPLY, self.scale, matrix) if self.scale else matrix
        return scaled if self.sign > 0 else make_elementwise(Op.NEGATE, scaled)

    def get_constant(self) -> float | None:
        scale = self.scale or make_constant(1)
        return self.sign * scale.value if scale.op is Op.CONSTANT else None


def factor_products(program: Program) -> Program:
    """Rewrite `a * x + b * (y @ x)` as `(a * I + b * y) @ x`, if `y` is the smaller operand."""

    def factor_sum(addend: _Term, product: _Term) -> Node | None:
        operands = list(product.matrix.operands)
        if addend.matrix not in operands or product.matrix.shape != addend.matrix.shape:
            return None
        if not _has_equal_precision(addend.matrix, product.matrix):
            return None
        index = 1 - operands.index(addend.matrix)
        factor = operands[index]
        side, other_side = resolve_shape(factor.shape[-2:], program.example_shape)
        lengths = resolve_shape(addend.matrix.shape[-2:], program.example_shape)
        # A kernel computes a pointwise factor anyway. A square is left alone, as it is symmetric.
        is_cheaper = factor.is_pointwise or side < max(lengths)
        if side != other_side or factor is addend.matrix or not is_cheaper or side > min(lengths):
            return None
        diagonal = addend.apply_scale(make_identity(factor))
        operands[index] = make_elementwise(Op.ADD, diagonal, product.apply_scale(factor))
        return replace(product.matrix, operands=tuple(operands))

    return _rewrite_sums(program, factor_sum)


def accumulate_products(program: Program) -> Program:
    """Use `Op.ADD_MATMUL` where `x` is in memory. MLX takes `a` and `b` only as constants."""

    def accumulate_sum(addend: _Term, product: _Term) -> Node | None:
        alpha, beta = product.get_constant(), addend.get_constant()
        storage = addend.matrix.storage or program.compute_dtype
        is_in_memory = not addend.matrix.is_pointwise and storage is program.compute_dtype
        # BLAS does not read an operand whose coefficient is 0, which would hide its NaNs.
        if not (alpha and beta and is_in_memory) or addend.matrix.shape != product.matrix.shape:
            return None
        if product.matrix.product_dtype not in (None, addend.matrix.product_dtype):
            return None
        operands = (*product.matrix.operands, addend.matrix)
        return replace(
            product.matrix, op=Op.ADD_MATMUL, operands=operands, coefficients=(alpha, beta)
        )

    return _rewrite_sums(program, accumulate_sum)


def _has_equal_precision(addend: Node, product: Node) -> bool:
    """Whether `addend` has a product's rounding errors. A parameter must not get them."""
    return addend.op is Op.MATMUL and addend.product_dtype == product.product_dtype


def _rewrite_sums(program: Program, rewrite_sum: Callable[[_Term, _Term], Node | None]) -> Program:
    """Call `rewrite_sum` for each sum that has a product which nothing else uses."""

    def rewrite_node(node: Node, private_nodes: Container[Node]) -> Node:
        if node.op in (Op.ADD, Op.SUBTRACT) and len(node.shape) >= 2 and ONE not in node.shape[-2:]:
            for addend, product in _list_splits(node, private_nodes):
                if (result := rewrite_sum(addend, product)) and result.type == node.type:
                    return result
        return node

    return rewrite_private_nodes(program, rewrite_node)


def _list_splits(node: Node, private_nodes: Container[Node]) -> Iterator[tuple[_Term, _Term]]:
    signs = (1, 1 if node.op is Op.ADD else -1)
    terms = list(map(_split_scale, signs, node.operands))
    for index, product in enumerate(terms):
        is_private = node.operands[index] in private_nodes and product.matrix in private_nodes
        if product.matrix.op is Op.MATMUL and is_private:
            yield terms[1 - index], product


def _split_scale(sign: int, node: Node) -> _Term:
    if node.op is Op.MULTIPLY:
        for scale, matrix in (node.operands, node.operands[::-1]):
            if is_per_matrix(scale):
                return _Term(sign, scale, matrix)
    return _Term(sign, None, node)

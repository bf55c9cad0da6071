"""Computes 16-bit products in the program's dtype, for a target on which that is faster."""

from dataclasses import replace

from optdsl.ir.nodes import Program, rewrite_program


def remove_product_dtypes(program: Program) -> Program:
    return rewrite_program(
        program, lambda node: replace(node, product_dtype=None) if node.product_dtype else node
    )

"""Stores the updated parameter in a separate buffer, so that the input needs no defensive copy."""

from dataclasses import replace

from optdsl.ir.nodes import Node, Output, Program
from optdsl.ir.ops import Op


def store_parameter_out_of_place(program: Program) -> Program:
    def redirect_target(target: Node) -> Node:
        if target.op is not Op.PARAM:
            return target
        return Node(Op.RESULT, type=target.type, storage=target.storage)

    outputs = tuple(
        Output(redirect_target(output.target), output.value) for output in program.outputs
    )
    return replace(program, outputs=outputs)

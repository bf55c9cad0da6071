"""Converts a program that does not depend on its parameter's axes into a program on vectors.

Parameters of every rank then have the same program, and so share kernels and launches.
"""

from dataclasses import replace

from optdsl.ir.nodes import Node, Output, Program, substitute_operands
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.types import ONE, Extent, make_symbolic_shape, multiply_extents

_FLAT_EXTENT = Extent(axes=(0,))


def flatten_program(program: Program) -> Program:
    shape = make_symbolic_shape(program.example_shape)
    size = multiply_extents(shape)
    nodes = [*program.body, *program.state_nodes, *(output.target for output in program.outputs)]
    if any(
        node.op.kind is OpKind.EXTERN
        or node.axis is not None
        or node.type.shape not in (None, shape)
        or (node.extent.axes and node.extent != size)
        for node in nodes
    ):
        return program
    flat_nodes: dict[Node, Node] = {}
    for node in dict.fromkeys(nodes):
        flat_node = substitute_operands(node, flat_nodes)
        if node.is_tensor:
            flat_node = replace(flat_node, type=replace(node.type, shape=(_FLAT_EXTENT,)))
        elif node.op is Op.LENGTH and node.extent == size != ONE:
            flat_node = replace(flat_node, extent=_FLAT_EXTENT)
        flat_nodes[node] = flat_node
    return replace(
        program,
        # Any length except 1, which would be a broadcast axis.
        example_shape=(2,),
        is_flattened=True,
        body=tuple(flat_nodes[node] for node in program.body),
        outputs=tuple(
            Output(flat_nodes[output.target], flat_nodes[output.value])
            for output in program.outputs
        ),
        names={
            flat_nodes[node]: name for node, name in program.names.items() if node in flat_nodes
        },
        state_nodes=tuple(flat_nodes[node] for node in program.state_nodes),
    )

"""Changes the storage of a program's states."""

from collections.abc import Mapping
from dataclasses import replace

from optdsl.ir.nodes import Node, Program, rewrite_program
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.storage_format import Storage, StorageFormat


def set_state_storage(program: Program, storages: Mapping[str, Storage]) -> Program:
    """Return `program` with each state whose label is in `storages` stored that way."""
    new_leaves: Mapping[Node, Node] = {
        leaf: replace(leaf, storage=storages[leaf.label])
        for leaf in program.state_nodes
        if leaf.op is Op.STATE and leaf.label in storages
    }

    def rewrite_node(node: Node) -> Node:
        if node.op.kind is not OpKind.EXTERN:
            return new_leaves.get(node, node)
        # The array library cannot read quantized blocks, so an identity kernel decodes them first.
        operands = [
            Node(Op.BROADCAST, (operand,), operand.type)
            if isinstance(operand.storage, StorageFormat)
            else operand
            for operand in node.operands
        ]
        return replace(node, operands=tuple(operands))

    rewritten = rewrite_program(program, rewrite_node)
    outputs = tuple(
        replace(output, target=new_leaves.get(output.target, output.target))
        for output in rewritten.outputs
    )
    state_nodes = tuple(new_leaves.get(leaf, leaf) for leaf in program.state_nodes)
    return replace(rewritten, outputs=outputs, state_nodes=state_nodes)

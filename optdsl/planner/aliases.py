"""Selects the reshapes that a kernel loads directly from the buffer of the reshaped tensor."""

from collections import defaultdict
from collections.abc import Iterable

from optdsl.ir.nodes import Node, Program, strip_reshapes
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.plan import Buffer, ExternCall, Stage, get_read_buffers, get_written_buffers
from optdsl.ir.storage_format import StorageFormat
from optdsl.ir.types import ONE


def find_aliases(program: Program) -> dict[Node, Node]:
    """Map each such reshape to that tensor.

    A kernel indexes each buffer in one way. So if it might load a tensor both as a row and as a
    column, for example, those reshapes get buffers of their own, which a quantized tensor cannot.
    """
    loaded = {
        operand
        for node in program.body
        if node.op.kind is not OpKind.EXTERN
        for operand in node.operands
        if operand.is_tensor
    }
    loaded.update(output.value for output in program.outputs)
    axis_masks = defaultdict[tuple[Node, int], set[tuple[bool, ...]]](set)
    for node in loaded:
        mask = tuple(extent != ONE for extent in node.shape)
        axis_masks[strip_reshapes(node), len(mask)].add(mask)
    bases = {node: strip_reshapes(node) for node in loaded if node.op is Op.RESHAPE}
    return {
        node: base
        for node, base in bases.items()
        if len(axis_masks[base, len(node.shape)]) == 1 or isinstance(base.storage, StorageFormat)
    }


def remove_unread_reshapes(stages: Iterable[Stage]) -> tuple[Stage, ...]:
    """Remove the calls of reshapes that only kernels load, as aliases."""
    kept: list[Stage] = []
    read_buffers: set[Buffer] = set()
    for stage in reversed(list(stages)):
        is_reshape = isinstance(stage, ExternCall) and stage.node.op is Op.RESHAPE
        if not is_reshape or read_buffers.issuperset(get_written_buffers(stage)):
            kept.append(stage)
            read_buffers.update(get_read_buffers(stage))
    return tuple(reversed(kept))

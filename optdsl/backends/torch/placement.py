"""Chooses which tensors of a program are computed on shards, and which on the whole tensor.

Elementwise operations and reductions run on shards. Any other operation gathers its operands, and
every rank computes the whole result. What is computed between two such operations stays whole, so
an iteration of matrix products needs no collective.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optdsl.backends.torch.sharding import Sharding
from optdsl.ir.labels import is_global_label
from optdsl.ir.nodes import Node, Output, Program
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.types import resolve_shape


class Placement(NamedTuple):
    aligned: Sharding
    """The sharding that follows the parameter's."""
    computed: Sharding
    """`aligned`, or its replicated form if the node is computed or loaded whole."""
    is_whole: bool
    """Whether `computed` is the replicated form."""
    is_needed_whole: bool
    """Whether an operation or a store reads the whole tensor."""
    stored: Sharding
    """For a leaf, the sharding of its array."""


def place_tensors(program: Program, parameter: Sharding) -> Mapping[Node, Placement]:
    """Return the placement of each tensor of `program`, for a parameter with this sharding."""
    nodes = dict.fromkeys([*program.body, *(output.target for output in program.outputs)])
    aligned = {
        node: parameter.align_shape(
            parameter.shape if program.is_flattened else resolve_shape(node.shape, parameter.shape)
        )
        for node in nodes
        if node.is_tensor
    }
    stored = {node: _get_stored_sharding(node, sharding) for node, sharding in aligned.items()}
    whole = {
        node
        for node, sharding in aligned.items()
        if stored[node].axes != sharding.axes or not _can_run_on_shards(node, aligned)
    }
    needed_whole = _propagate_whole_tensors(aligned, program.outputs, whole)
    return {
        node: Placement(
            sharding,
            sharding.replicate() if node in whole else sharding,
            node in whole,
            node in needed_whole,
            stored[node],
        )
        for node, sharding in aligned.items()
    }


def _get_stored_sharding(node: Node, aligned: Sharding) -> Sharding:
    """A global state is whole, because the runtime copies it from one parameter to the others."""
    if not node.storage:
        return aligned
    is_global = node.op is Op.STATE and is_global_label(node.label)
    return (aligned.replicate() if is_global else aligned).apply_storage(node.storage)


def _can_run_on_shards(node: Node, aligned: Mapping[Node, Sharding]) -> bool:
    result, operands = aligned[node], [aligned[x] for x in node.operands if x.is_tensor]
    if node.op is Op.RESHAPE:
        (operand,), end = operands, max(result.axes, default=-1) + 1
        return operand.axes == result.axes and operand.shape[:end] == result.shape[:end]
    if node.is_pointwise:
        return all(operand.axes <= result.axes for operand in operands)
    return node.op.kind is not OpKind.EXTERN


def _propagate_whole_tensors(
    aligned: Mapping[Node, Sharding], outputs: Sequence[Output], whole: set[Node]
) -> set[Node]:
    """Add to `whole` the tensors that are better computed whole, and return those that are read so.

    A tensor that depends only on shards is computed on them, and gathered in their place.
    """
    from_shards: set[Node] = set()
    for node in aligned:
        operands = [x for x in node.operands if x.is_tensor and aligned[x].axes]
        is_derived = bool(operands) and from_shards.issuperset(operands)
        if node not in whole and (node.op.kind is OpKind.LEAF or is_derived):
            from_shards.add(node)
    needed_whole = {output.value for output in outputs if output.target in whole}
    for node in reversed(list(aligned)):
        # A reduction takes its operand in either form, and its result has the same form.
        if node.op.kind is not OpKind.REDUCTION:
            if node in needed_whole and node not in from_shards:
                whole.add(node)
            if node in whole:
                needed_whole.update(node.operands)
    whole.update(
        node
        for node in aligned
        if node.op.kind is OpKind.REDUCTION
        and node.operands[0] in whole
        and node.operands[0] in needed_whole
    )
    return needed_whole

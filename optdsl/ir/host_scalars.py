"""Finds the scalars that the host can compute before an eager step, to skip branches."""

from optdsl.ir.labels import is_global_label
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import BindingTime, Op, OpKind


def find_host_scalars(program: Program) -> set[Node]:
    """Return the nodes that read only arguments, attributes, counters and scalar global states."""
    host_scalars: set[Node] = set()
    for node in program.body:
        is_global_state = node.op is Op.STATE and is_global_label(node.label)
        is_derived = node.op.kind is OpKind.ELEMENTWISE and host_scalars.issuperset(node.operands)
        if node.binding_time <= BindingTime.STEP or (
            not node.is_tensor and (is_global_state or is_derived)
        ):
            host_scalars.add(node)
    return host_scalars

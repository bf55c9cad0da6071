"""Selects the temporaries that are stored in 16 bits, because of the products around them."""

from collections import defaultdict

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import VIEW_OPS, OpKind
from optdsl.ir.types import DType


def select_temporary_dtypes(program: Program) -> dict[Node, DType]:
    """Return the dtype of each tensor that needs less than the program's `compute_dtype`."""
    if not any(node.product_dtype for node in program.body):
        return {}
    readers = defaultdict[Node, list[Node]](list)
    """For each node, the operations other than views that read it or a view of it."""
    for output in program.outputs:
        readers[output.value].append(output.target)
    for node in reversed(program.body):
        for operand in node.operands:
            readers[operand] += readers[node] if node.op in VIEW_OPS else [node]
    dtypes: dict[Node, DType] = {}
    for node in program.body:
        if node.op in VIEW_OPS:
            dtype = dtypes.get(node.operands[0])
        elif node.product_dtype:
            # A kernel converts what it loads, but other operations of the library do not.
            calls = [reader for reader in readers[node] if reader.op.kind is OpKind.EXTERN]
            dtype = node.product_dtype if all(call.product_dtype for call in calls) else None
        else:
            reader_dtypes = {reader.product_dtype for reader in readers[node]}
            dtype = reader_dtypes.pop() if node.is_pointwise and len(reader_dtypes) == 1 else None
        if dtype:
            dtypes[node] = dtype
    return dtypes

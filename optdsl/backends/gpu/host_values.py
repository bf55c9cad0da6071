"""Evaluates nodes with NumPy in float32, as a kernel does."""

from collections.abc import Iterable

import numpy as np

from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op


def evaluate_nodes(nodes: Iterable[Node], values: dict[Node, np.ndarray]) -> None:
    """Add the constants and elementwise `nodes` that `values` lacks. Operands come first."""
    with np.errstate(all="ignore"):
        for node in nodes:
            if node in values:
                value = values[node]
            elif node.op is Op.CONSTANT:
                value = np.asarray(node.value)
            elif node.op is Op.STOCHASTIC_ROUND:
                # Use the mean. The caller tolerates one ulp of `node.rounding_target`.
                value = values[node.operands[0]]
            else:
                assert node.op.info.fold, node
                operands = [
                    values[operand].astype(np.float32, copy=False)
                    if code == "r"
                    else values[operand]
                    for operand, code in zip(node.operands, node.op.operand_types, strict=True)
                ]
                value = node.op.info.fold(*operands)
            dtype = None if node.op is Op.COUNT else bool if node.type.is_boolean else np.float32
            values[node] = np.asarray(value, dtype)

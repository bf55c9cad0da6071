"""Evaluates IR scalars on the host in float64, for folding, static conditions and `require`."""

from collections.abc import Mapping, Sequence

import numpy as np

from optdsl.ir.nodes import Node, collect_ancestors
from optdsl.ir.ops import Op


def fold_operation(op: Op, operands: Sequence[float]) -> float:
    assert op.info.fold is not None, op
    with np.errstate(all="ignore"):
        return float(op.info.fold(*map(np.float64, operands)))


class Evaluator:
    """Computes and caches the values of nodes for given arguments and one parameter shape.

    `arguments` also has the value of each `Op.LAYER` leaf, by its key.
    """

    def __init__(self, arguments: Mapping[str, float], shape: Sequence[int]) -> None:
        self._arguments = arguments
        self._shape = shape
        self._values: dict[Node, float] = {}

    def __call__(self, root: Node) -> float:
        values = self._values
        for node in collect_ancestors([root], stop=values.__contains__):
            if node not in values:
                values[node] = self._compute_node(node)
        return values[root]

    def _compute_node(self, node: Node) -> float:
        match node.op:
            case Op.CONSTANT | Op.ATTRIBUTE:
                return node.value
            case Op.ARGUMENT | Op.SCHEDULED:
                return self._arguments[node.label]
            case Op.LAYER:
                return self._arguments[node.key]
            case Op.LENGTH:
                return node.extent.compute_length(self._shape)
        return fold_operation(node.op, [self._values[operand] for operand in node.operands])

"""Orders the model evaluations of all of a model's programs, and merges those at one point."""

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import MODEL_EVALUATION_OPS, Op, OpKind


@dataclass(frozen=True)
class EvaluationSite:
    """The calls that share one evaluation of the model."""

    labels: frozenset[str]
    reduction_labels: frozenset[str]
    """The global reductions that follow the previous evaluation and precede this one."""
    call: Node
    """The first call, in any program."""
    is_conditional: bool
    """Whether there can be a step in which no parameter reaches it."""


def list_evaluation_sites(programs: Sequence[Program]) -> list[EvaluationSite]:
    """Return the evaluations in an order that is valid for each of `programs`.

    Equal values must be one node, as they are after common subexpression elimination.
    """
    calls: dict[str, dict[int, Node]] = {}
    for index, program in enumerate(programs):
        for node in program.get_leaves(*MODEL_EVALUATION_OPS):
            calls.setdefault(node.label, {})[index] = node
    first_labels: dict[object, str] = {}
    merged_labels = {
        label: first_labels.setdefault(_get_evaluation_key(nodes), label)
        for label, nodes in calls.items()
    }
    sorter = graphlib.TopologicalSorter[str]()
    for program in programs:
        labels = (node.label for node in program.body if node.op.kind is OpKind.GLOBAL)
        ordered_labels = list(dict.fromkeys(merged_labels.get(label, label) for label in labels))
        for label in ordered_labels[:1]:
            sorter.add(label)
        for earlier, later in pairwise(ordered_labels):
            sorter.add(later, earlier)
    sites, reduction_labels = [], set[str]()
    for label in sorter.static_order():
        if label not in calls:
            reduction_labels.add(label)
            continue
        nodes = list(calls[label].values())
        sites.append(
            EvaluationSite(
                frozenset(other for other, first in merged_labels.items() if first == label),
                frozenset(reduction_labels),
                nodes[0],
                is_conditional=all(node.operands[1].op is not Op.CONSTANT for node in nodes),
            )
        )
        reduction_labels.clear()
    return sites


def _get_evaluation_key(nodes: dict[int, Node]) -> object:
    """Return a key that is equal for calls with the same point and condition in every program."""
    return tuple(
        (index, node.op is Op.HESSIAN_PRODUCT, node.operands) for index, node in nodes.items()
    )

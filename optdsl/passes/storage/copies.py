"""Finds the states that need the precision of the weights."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from optdsl.ir.nodes import Node, Program, collect_ancestors
from optdsl.ir.ops import VIEW_OPS, Op
from optdsl.passes.storage.recurrences import build_decay

PART_OPS = (Op.SLICE, Op.TAKE, Op.UPDATE_SLICE, Op.PUT, Op.CONCATENATE)
_NON_SCALING_OPS = (Op.ADD, Op.SUBTRACT, Op.SELECT, Op.BROADCAST, *VIEW_OPS, *PART_OPS)


def find_weight_copies(
    next_values: Mapping[Node, Node], param_values: Collection[Node]
) -> set[Node]:
    """Return `param_values`, and the states that are copies of them, with their next values.

    A copy differs from the weights by small steps, which low precision would round away. A state
    counts as a copy if its initial or next value includes an unscaled value of `param`, or depends
    on `param` and not on the gradient. `param_values` are the values of `param` in the update.
    """
    copies, initial_values = set(param_values), _find_initial_values(next_values)
    while new_copies := [
        state
        for state, value in next_values.items()
        if state not in copies
        and any(_is_parameter_copy(x, copies) for x in (value, *initial_values[state]))
    ]:
        copies.update(new_copies)
        copies.update(next_values[state] for state in new_copies)
    return copies


def find_displacements(
    program: Program,
    next_values: Mapping[Node, Node],
    copies: set[Node],
    param_values: Collection[Node],
) -> set[Node]:
    """Return the states from which the weights are recomputed, which need a copy's precision.

    If the new weights derive from a snapshot, a running sum holds their total displacement, as in
    dual averaging. If they derive from no earlier weights, so does a decaying sum that they read.
    A branch that keeps or restores `param` is not such a derivation.
    """
    new_weights = [output.value for output in program.outputs if output.target.op is Op.PARAM]

    def collect_sources(stop_nodes: Collection[Node]) -> set[Node]:
        sources: set[Node] = set()
        pending = list(new_weights)
        while pending:
            node = pending.pop()
            if node in sources:
                continue
            sources.add(node)
            if node in stop_nodes or not node.is_pointwise:
                continue
            if node.is_branch and node in param_values and not _is_initialization(node):
                sides = [side for side in node.operands[1:] if not _is_stored_copy(side, copies)]
                pending += sides or program.get_leaves(Op.PARAM)
            else:
                pending += node.operands
        return sources

    sums = {state for state, value in next_values.items() if _is_running_sum(state, value)}
    direct_sources = collect_sources(set(next_values.values()) - copies)
    if all(node.op is not Op.PARAM for node in direct_sources):
        return sums | {
            state
            for state, value in next_values.items()
            if not direct_sources.isdisjoint((state, value)) and build_decay(state, value)
        }
    reads_snapshot = any(
        node in copies and node in next_values and _is_stored_copy(next_values[node], copies)
        for node in collect_sources(())
    )
    return sums if reads_snapshot else set()


def _find_initial_values(next_values: Mapping[Node, Node]) -> Mapping[Node, list[Node]]:
    """Return the initial values that the first step computes for each state."""
    initial_values = defaultdict[Node, list[Node]](list)
    for node in collect_ancestors(next_values.values()):
        if node.is_branch and _is_initialization(node):
            initial_values[node.operands[2]].append(node.operands[1])
    return initial_values


def _is_parameter_copy(value: Node, copies: set[Node]) -> bool:
    unscaled_terms = collect_ancestors(
        [value], stop=lambda node: node in copies or node.op not in _NON_SCALING_OPS
    )
    sources = collect_ancestors([value], stop=lambda node: node in copies or not node.is_tensor)
    gradient_ops = (Op.GRAD, Op.INPUT, Op.GRADIENT_AT, Op.HESSIAN_PRODUCT)
    uses_gradient = any(node.op in gradient_ops and node.is_tensor for node in sources)
    return not copies.isdisjoint(unscaled_terms if uses_gradient else sources)


def _is_initialization(branch: Node) -> bool:
    """Return whether `branch` selects a state's initial value, by comparing a counter with 0."""
    condition = branch.operands[0]
    return condition.op is Op.EQUAL and condition.operands[0].op is Op.COUNT


def _is_stored_copy(value: Node, copies: set[Node]) -> bool:
    """Return whether `value` is `param` or a state in `copies`, whichever branches are taken."""
    alternatives = collect_ancestors(
        [value], stop=lambda node: not (node.is_branch and node.is_tensor)
    )
    return all(
        node.is_branch or (node.op in (Op.PARAM, Op.STATE) and node in copies)
        for node in alternatives
        if node.is_tensor
    )


def _is_running_sum(state: Node, next_value: Node) -> bool:
    """Return whether a value is added to `state` unscaled. A branch that keeps it adds nothing."""
    sums = [node for node in _collect_terms([next_value]) if node.op in (Op.ADD, Op.SUBTRACT)]
    return state in _collect_terms(sums)


def _collect_terms(roots: list[Node]) -> list[Node]:
    return collect_ancestors(roots, stop=lambda node: node.op not in _NON_SCALING_OPS)

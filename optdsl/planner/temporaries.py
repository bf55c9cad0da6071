"""Selects the pointwise tensors that are stored in memory instead of being recomputed."""

from itertools import islice

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.types import has_full_shape
from optdsl.planner.phases import PhaseAssignment

# The approximate cost of writing a value and reading it back, in the units of `OpInfo.cost`. It
# also prevents a long chain of reductions from recomputing the entire chain in each phase.
_STORE_COST = 64
# A kernel has code to fetch each tensor that it broadcasts, which `OpInfo.cost` does not count.
# Without a limit, the source for a chain of row and column reductions grows quadratically.
_MAX_RECOMPUTED_BROADCASTS = 8
# Nor does it count memory traffic. Without a limit, a loop with a reduction for each row of a
# history loads all the earlier rows again in each phase.
_MAX_RELOADED_ROWS = 2


def select_temporaries(program: Program, phases: PhaseAssignment) -> dict[Node, int]:
    """Map each tensor to materialize to the phase whose kernel stores it."""
    first_uses, last_uses = _compute_use_ranges(program, phases)
    ready_phases = phases.ready_phases
    materialized: set[Node] = set()
    live_across_phases: set[Node] = set()
    for node in program.body:
        for operand in filter(_is_pointwise_tensor, node.operands):
            if node.op.kind is OpKind.EXTERN:
                materialized.add(operand)
            elif node.is_pointwise and not has_full_shape(operand.shape, node.shape):
                # A broadcast operand is computed once per row, for example, not once per element.
                if not operand.type.is_boolean and operand.op not in (Op.BROADCAST, Op.POSITION):
                    materialized.add(operand)
            elif ready_phases[node] > ready_phases[operand] and not operand.type.is_boolean:
                live_across_phases.add(operand)
    costs: dict[Node, int] = {}
    broadcasts: dict[Node, set[Node]] = {}
    loaded_rows: dict[Node, set[Node]] = {}
    for node in filter(_is_pointwise_tensor, program.body):
        cost = node.op.info.cost + sum(costs.get(operand, 0) for operand in set(node.operands))
        loads = {
            x for x in node.operands if x.is_tensor and not has_full_shape(x.shape, node.shape)
        }
        loads = loads.union(*(broadcasts.get(operand, ()) for operand in node.operands))
        rows = set(filter(_is_indexed_row, node.operands))
        rows = rows.union(*(loaded_rows.get(operand, ()) for operand in node.operands))
        is_expensive = (
            cost > _STORE_COST
            or len(loads) > _MAX_RECOMPUTED_BROADCASTS
            or len(rows) > _MAX_RELOADED_ROWS
        )
        if is_expensive and node in live_across_phases and first_uses[node] < last_uses[node]:
            materialized.add(node)
        if node not in materialized:
            costs[node] = min(cost, 2 * _STORE_COST)
            broadcasts[node] = set(islice(loads, _MAX_RECOMPUTED_BROADCASTS + 1))
            loaded_rows[node] = set(islice(rows, _MAX_RELOADED_ROWS + 1))
    return {node: first_uses[node] for node in program.body if node in materialized}


def _is_indexed_row(node: Node) -> bool:
    """Whether `node` is a subscript with a run-time index, or a reshape of one."""
    return (node.operands[0] if node.op is Op.RESHAPE else node).op is Op.TAKE


def _is_pointwise_tensor(node: Node) -> bool:
    return node.is_tensor and node.is_pointwise


def _compute_use_ranges(
    program: Program, phases: PhaseAssignment
) -> tuple[dict[Node, int], dict[Node, int]]:
    """Return the first and the last phase in which a kernel or an extern call uses each node."""
    first_uses = {output.value: phases.last_phase for output in program.outputs}
    last_uses = dict(first_uses)
    for node in reversed(program.body):
        if _is_pointwise_tensor(node):
            start, end = first_uses[node], last_uses[node]
        else:
            start = end = phases.get_execution_phase(node)
        for operand in node.operands:
            first_uses[operand] = min(first_uses.get(operand, start), start)
            last_uses[operand] = max(last_uses.get(operand, end), end)
    return first_uses, last_uses

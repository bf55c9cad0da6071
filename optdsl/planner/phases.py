"""Assigns each node of a model's programs to the phase that computes it.

A phase runs scalar arithmetic, then kernels, then extern calls. The result of a reduction or an
extern call is available in the next phase. The result of a global reduction is available once
every program has contributed its partial result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from optdsl.ir.nodes import Node, Program, collect_ancestors
from optdsl.ir.ops import UPDATE_OPS, OpKind
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.planner.aliases import find_aliases

# Choosing a kernel for each reduction to join takes time quadratic in the number of reductions.
_MAX_PAIRED_REDUCTIONS = 64

_NEXT_PHASE_KINDS = (OpKind.REDUCTION, OpKind.EXTERN, OpKind.GLOBAL)


@dataclass(frozen=True)
class PhaseAssignment:
    ready_phases: dict[Node, int]
    """For each node, the first phase whose kernels can use it."""
    last_phase: int

    def get_execution_phase(self, node: Node) -> int:
        return self.ready_phases[node] - (node.op.kind in _NEXT_PHASE_KINDS)


def remove_unused_global_reductions(programs: Sequence[Program]) -> list[Program]:
    """Remove each global reduction whose result none of `programs` uses."""
    live_sites: set[str] = set()
    while True:
        bodies = [_collect_live_nodes(program, live_sites) for program in programs]
        sites = {node.label for body in bodies for node in body if node.op.kind is OpKind.GLOBAL}
        if sites == live_sites:
            return [
                eliminate_dead_code(replace(program, body=tuple(body)))
                for program, body in zip(programs, bodies, strict=True)
            ]
        live_sites = sites


def _collect_live_nodes(program: Program, live_sites: set[str]) -> list[Node]:
    roots = [output.value for output in program.outputs]
    roots += [
        node for node in program.body if node.op.kind is OpKind.GLOBAL and node.label in live_sites
    ]
    live = set(collect_ancestors(roots))
    return [node for node in program.body if node in live]


def assign_phases(programs: Sequence[Program]) -> list[PhaseAssignment]:
    """Assign phases such that each global reduction has the same phase in all `programs`."""
    site_phases: dict[str, int] = {}
    while True:
        previous_site_phases = dict(site_phases)
        earliest = [_assign_earliest_phases(program, site_phases, {}) for program in programs]
        if site_phases == previous_site_phases:
            break
    return [
        _assign_earliest_phases(program, site_phases, _compute_delays(program, phases))
        for program, phases in zip(programs, earliest, strict=True)
    ]


def _assign_earliest_phases(
    program: Program, site_phases: dict[str, int], minimum_phases: Mapping[Node, int]
) -> PhaseAssignment:
    """Schedule each node as early as its operands and `minimum_phases` allow.

    Also raises each global reduction's entry in `site_phases` to its ready phase in `program`.
    """
    ready_phases: dict[Node, int] = {}
    stored_bases = {
        node: base for node, base in find_aliases(program).items() if not base.is_pointwise
    }
    last_global_phase = last_read_phase = 0
    for node in program.body:
        kind = node.op.kind
        # An extern call can use the result of an earlier extern call in the same phase.
        operand_phases = [
            ready_phases[operand] - (operand.op.kind is OpKind.EXTERN)
            if kind is OpKind.EXTERN
            else ready_phases[stored_bases.get(operand, operand)]
            for operand in node.operands
        ]
        phase = max([minimum_phases.get(node, 0), *operand_phases])
        if node.op in UPDATE_OPS:
            # It may overwrite its operand, so it waits for the reads that precede it in the source.
            phase = max(phase, last_read_phase)
        if kind is OpKind.GLOBAL:
            # Source order is preserved, so that every backend and rank runs them in the same order.
            phase = max(site_phases.get(node.label, 0), phase + 1, last_global_phase)
            last_global_phase = site_phases[node.label] = phase
        elif kind in (OpKind.REDUCTION, OpKind.EXTERN):
            last_read_phase = max(last_read_phase, phase)
            phase += 1
        ready_phases[node] = phase
    last_phase = max((ready_phases[root] for root in program.get_roots()), default=0)
    return PhaseAssignment(ready_phases, last_phase)


def _compute_delays(program: Program, phases: PhaseAssignment) -> dict[Node, int]:
    """Return a minimum phase for each reduction that has slack.

    The reduction then joins a later kernel that reads its tensors anyway.
    """
    ready_phases = phases.ready_phases
    deadlines = dict.fromkeys(program.body, phases.last_phase)
    for node in reversed(program.body):
        deadline = deadlines[node] if node.is_pointwise else phases.get_execution_phase(node)
        for operand in node.operands:
            deadlines[operand] = min(deadlines[operand], deadline)
    reductions = [node for node in program.body if node.op.kind is OpKind.REDUCTION]
    delayable = [node for node in reductions if deadlines[node] > ready_phases[node]]
    # A delay could move a read of a tensor after an update that overwrites it.
    has_updates = any(node.op in UPDATE_OPS for node in program.body)
    if not delayable or has_updates or len(reductions) > _MAX_PAIRED_REDUCTIONS:
        return {}
    sources = {node: _collect_source_tensors(node) for node in reductions}
    critical = [node for node in reductions if node not in delayable]
    minimum_phases = {}
    for node in delayable:
        candidates = [
            candidate
            for candidate in critical
            if candidate.operands[0].shape == node.operands[0].shape
            and ready_phases[node] <= ready_phases[candidate] <= deadlines[node]
        ]
        if candidates:
            best = min(candidates, key=lambda candidate: len(sources[node] - sources[candidate]))
            minimum_phases[node] = phases.get_execution_phase(best)
    return minimum_phases


def _collect_source_tensors(reduction: Node) -> set[Node]:
    """Return the non-pointwise tensors that a kernel must load to compute `reduction`."""
    nodes = collect_ancestors(
        reduction.operands, stop=lambda node: not (node.is_tensor and node.is_pointwise)
    )
    return {node for node in nodes if node.is_tensor and not node.is_pointwise}

"""Kernel fusion: converts the programs of one model into plans.

Scalars are hoisted out of the kernels. A kernel recomputes its values from the nearest tensors
that are in memory, and a state is stored by the first kernel that computes it anyway.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto

from optdsl.ir.nodes import Node, Output, Program, collect_ancestors
from optdsl.ir.ops import RESULT_COUNT, VIEW_OPS, OpKind
from optdsl.ir.plan import (
    Buffer,
    ExternCall,
    GlobalReduction,
    Kernel,
    Plan,
    Reduction,
    ScalarStage,
    Stage,
    Store,
)
from optdsl.ir.predicates import Predicate, compute_predicates
from optdsl.ir.types import ONE, Shape, divide_extents, get_row_extent
from optdsl.ir.updates import is_strided_part
from optdsl.planner.aliases import find_aliases, remove_unread_reshapes
from optdsl.planner.in_place import (
    find_clobbered_reads,
    find_in_place_outputs,
    postpone_updates,
)
from optdsl.planner.phases import PhaseAssignment, assign_phases, remove_unused_global_reductions
from optdsl.planner.temporaries import select_temporaries
from optdsl.planner.temporary_dtypes import select_temporary_dtypes

# Each reduction has up to 2 KiB of accumulators on a thread's stack, which may be only 512 KiB.
_MAX_KERNEL_REDUCTIONS = 64


class _StorePlacement(IntEnum):
    """Where an output is stored. If that overwrites a live value, the next placement is tried."""

    EARLY = auto()
    """In the first kernel that computes the value, or by updates of parts of the buffer."""
    LAST_PHASE = auto()
    VIA_TEMPORARY = auto()
    """In a temporary, which is copied to the target after all other stages."""


def plan_programs(programs: Sequence[Program]) -> list[Plan]:
    programs = remove_unused_global_reductions(programs)
    return [
        _plan_program(program, phases)
        for program, phases in zip(programs, assign_phases(programs), strict=True)
    ]


def _plan_program(program: Program, phases: PhaseAssignment) -> Plan:
    placements = {
        output: _StorePlacement.EARLY for output in program.outputs if output.target.is_tensor
    }
    copied_parts: set[Node] = set()
    while True:
        builder = _StageBuilder(program, phases, placements, copied_parts)
        stages = postpone_updates(remove_unread_reshapes(builder.build_stages()))
        clobbered_keys, clobbered_parts = find_clobbered_reads(stages)
        if clobbered_parts:
            # Copying a part is cheaper than keeping the whole of its tensor's old value.
            copied_parts |= clobbered_parts
            continue
        invalid_keys = clobbered_keys | _find_unaligned_keys(stages)
        if not invalid_keys:
            return Plan(program, stages, phases.last_phase)
        for output, placement in placements.items():
            if output.target.key in invalid_keys:
                placements[output] = _StorePlacement(placement + 1)


def _find_unaligned_keys(stages: Sequence[Stage]) -> set[str]:
    """Return the quantized leaves whose blocks would span the tiles of a reduction over an axis."""
    return {
        store.buffer.key
        for stage in stages
        if isinstance(stage, Kernel) and not stage.has_aligned_rows
        if any(reduction.buffer for reduction in stage.reductions)
        for store in stage.get_quantized_stores()
    }


class _StageBuilder:
    """Builds the stages of one program for one choice of store placements."""

    def __init__(
        self,
        program: Program,
        phases: PhaseAssignment,
        placements: dict[Output, _StorePlacement],
        copied_parts: set[Node],
    ) -> None:
        self.program, self.phases, self.placements = program, phases, placements
        self.predicates = compute_predicates(program)
        self.buffers = {
            node: Buffer(node.key, node.shape, node.storage)
            for node in program.body
            if node.op.kind is OpKind.LEAF and node.is_tensor and node.storage
        }
        """The tensors that are in memory after the stages built so far."""
        self.aliases = find_aliases(program)
        self.pending_outputs = list(placements)
        early_outputs = [out for out in placements if placements[out] is _StorePlacement.EARLY]
        self.in_place_outputs = find_in_place_outputs(program, early_outputs)
        self.copied_parts = copied_parts
        self.deferred_copies: list[tuple[Output, Buffer]] = []
        self.last_kernel_phases: dict[Shape, int] = {}
        """For each shape, the last phase that needs a kernel for a reduction or a temporary."""
        self.temporary_count = 0
        self.temporary_dtypes = select_temporary_dtypes(program)

    def build_stages(self) -> Iterator[Stage]:
        last_phase = self.phases.last_phase
        phase_nodes: dict[int, list[Node]] = defaultdict(list)
        for node in self.program.body:
            phase_nodes[self.phases.get_execution_phase(node)].append(node)
        temporaries: dict[int, list[Node]] = defaultdict(list)
        for node, phase in select_temporaries(self.program, self.phases).items():
            temporaries[phase].append(node)
        for phase in range(last_phase + 1):
            reductions = _filter_by_kind(phase_nodes[phase], OpKind.REDUCTION)
            values = [*temporaries[phase], *(node.operands[0] for node in reductions)]
            self.last_kernel_phases |= {value.shape: phase for value in values}
        for phase in range(last_phase + 1):
            nodes = phase_nodes[phase]
            if scalars := tuple(node for node in nodes if node.is_pointwise and not node.is_tensor):
                yield ScalarStage(phase, scalars)
            reductions = _filter_by_kind(nodes, OpKind.REDUCTION)
            yield from self._build_kernels(phase, temporaries[phase], reductions)
            yield from self._build_extern_calls(phase, _filter_by_kind(nodes, OpKind.EXTERN))
            if global_reductions := _filter_by_kind(nodes, OpKind.GLOBAL):
                yield GlobalReduction(phase, tuple(global_reductions))
        for output, buffer in self.deferred_copies:
            store = Store(output.value, _make_output_buffer(output))
            yield Kernel(last_phase, buffer.shape, {output.value: buffer}, (store,), ())

    def _allocate_temporary(self, node: Node) -> Buffer:
        self.temporary_count += 1
        key = f"temporary:{self.temporary_count}"
        dtype = self.temporary_dtypes.get(node, self.program.compute_dtype)
        return Buffer(key, node.shape, dtype, is_temporary=True)

    def _get_predicate(self, node: Node, phase: int) -> Predicate:
        """Return the terms of the predicate of `node` whose conditions are known in `phase`."""
        ready_phases = self.phases.ready_phases
        return tuple(term for term in self.predicates[node] if ready_phases[term[0]] <= phase)

    def _collect_kernel_nodes(self, roots: list[Node]) -> list[Node]:
        return collect_ancestors(
            roots, stop=lambda x: not x.is_tensor or bool(self._find_buffer(x))
        )

    def _find_buffer(self, node: Node) -> Buffer | None:
        """Return the buffer from which a kernel can load `node`."""
        return self.buffers.get(self.aliases.get(node, node))

    def _build_kernels(
        self, phase: int, temporaries: list[Node], reductions: list[Node]
    ) -> Iterator[Kernel]:
        outputs = self.pending_outputs if phase == self.phases.last_phase else []
        values = [
            *temporaries,
            *(node.operands[0] for node in reductions),
            *(output.value for output in outputs),
        ]
        shapes = dict.fromkeys(value.shape for value in values)
        # Kernels over smaller shapes run first, because larger ones read their results.
        for shape in sorted(shapes, key=_compute_shape_sort_key):
            shape_reductions = [node for node in reductions if node.operands[0].shape == shape]
            shape_temporaries = [node for node in temporaries if node.shape == shape]
            first_group, *other_groups = _group_reductions(shape_reductions, shape)
            yield self._build_kernel(phase, shape, shape_temporaries, first_group)
            yield from (self._build_kernel(phase, shape, [], group) for group in other_groups)

    def _build_kernel(
        self, phase: int, shape: Shape, temporaries: list[Node], reduction_nodes: list[Node]
    ) -> Kernel:
        roots = temporaries + [node.operands[0] for node in reduction_nodes]
        outputs = self._pop_outputs(phase, shape, self._collect_kernel_nodes(roots))
        nodes = self._collect_kernel_nodes(roots + [output.value for output in outputs])
        loads = {node: buffer for node in nodes if (buffer := self._find_buffer(node))}
        stores = []
        for output in outputs:
            buffer = _make_output_buffer(output)
            if self.placements[output] is _StorePlacement.VIA_TEMPORARY:
                buffer = self._allocate_temporary(output.value)
                self.deferred_copies.append((output, buffer))
            stores.append(Store(output.value, buffer))
            if buffer.dtype is self.program.compute_dtype:
                self.buffers.setdefault(output.value, buffer)
        for node in temporaries:
            if node not in self.buffers:
                owner = self.in_place_outputs.get(node)
                self.buffers[node] = (
                    _make_output_buffer(owner) if owner else self._allocate_temporary(node)
                )
                stores.append(Store(node, self.buffers[node], self._get_predicate(node, phase)))
        reductions = []
        for node in reduction_nodes:
            if node.is_tensor:
                self.buffers[node] = self._allocate_temporary(node)
            predicate = self._get_predicate(node, phase)
            reductions.append(Reduction(node, node.operands[0], self.buffers.get(node), predicate))
        quotients = [divide_extents(get_row_extent(shape), x) for x in self.program.aligned_extents]
        is_aligned = any(quotient and quotient.divisor == 1 for quotient in quotients)
        return Kernel(phase, shape, loads, tuple(stores), tuple(reductions), is_aligned)

    def _pop_outputs(self, phase: int, shape: Shape, kernel_nodes: list[Node]) -> list[Output]:
        """Remove and return the pending outputs that the kernel of `kernel_nodes` should store."""
        computed_nodes = {node for node in kernel_nodes if not self._find_buffer(node)}
        outputs = [output for output in self.pending_outputs if output.value.shape == shape]
        early_outputs = [
            output for output in outputs if self.placements[output] is _StorePlacement.EARLY
        ]
        # If only the next step reads this kernel's reductions, the outputs need no separate kernel.
        can_store_all = early_outputs == outputs and all(
            self.phases.ready_phases[output.value] <= phase for output in outputs
        )
        is_final_kernel = phase == self.phases.last_phase or (
            can_store_all and phase == self.last_kernel_phases[shape]
        )
        if not is_final_kernel:
            outputs = [output for output in early_outputs if output.value in computed_nodes]
        self.pending_outputs = [output for output in self.pending_outputs if output not in outputs]
        return outputs

    def _build_extern_calls(self, phase: int, nodes: list[Node]) -> Iterator[ExternCall]:
        results_by_call: dict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            # The results of one decomposition differ only in `result_index`.
            is_decomposition = node.op in RESULT_COUNT
            results_by_call[(node.op, node.operands) if is_decomposition else node].append(node)
        for results in results_by_call.values():
            loads = {operand: self.buffers[operand] for operand in results[0].operands}
            result_buffers = {node: self._allocate_extern_result(node) for node in results}
            self.buffers |= result_buffers
            predicates = [self._get_predicate(node, phase) for node in results]
            common_terms = tuple(
                term for term in predicates[0] if all(term in other for other in predicates)
            )
            node = results[0]
            is_view = node.op in VIEW_OPS or (
                is_strided_part(node) and node not in self.copied_parts
            )
            yield ExternCall(phase, loads, result_buffers, common_terms, is_view)

    def _allocate_extern_result(self, node: Node) -> Buffer:
        output = self.in_place_outputs.get(node)
        if not output or self.buffers[node.operands[0]].key != output.target.key:
            return self._allocate_temporary(node)
        if node is output.value:
            self.pending_outputs.remove(output)
        return _make_output_buffer(output)


def _filter_by_kind(nodes: list[Node], kind: OpKind) -> list[Node]:
    return [node for node in nodes if node.op.kind is kind]


def _compute_shape_sort_key(shape: Shape) -> tuple[int, int]:
    return sum(extent != ONE for extent in shape), len(shape)


def _make_output_buffer(output: Output) -> Buffer:
    target = output.target
    assert target.storage
    return Buffer(target.key, target.shape, target.storage)


def _group_reductions(reductions: list[Node], shape: Shape) -> list[list[Node]]:
    """Split `reductions` into one group per kernel. There is always at least one group.

    A kernel works on tiles of rows and columns, so it can reduce the last axis and one other axis.
    """
    last_axis = max((axis for axis, extent in enumerate(shape) if extent != ONE), default=None)
    axes = dict.fromkeys(node.axis for node in reductions if node.axis not in (None, last_axis))
    extra_axes = list(axes)[1:]
    groups = [[node for node in reductions if node.axis == axis] for axis in extra_axes]
    groups.insert(0, [node for node in reductions if node.axis not in extra_axes])
    return [
        group[start : start + _MAX_KERNEL_REDUCTIONS]
        for group in groups
        for start in range(0, len(group) or 1, _MAX_KERNEL_REDUCTIONS)
    ]

"""Derives the stages, memory traffic and state size of an update without running it."""

__lazy_modules__ = [
    "optdsl.compiler.substeps.split",
    "optdsl.runtime.closures.release",
    "optdsl.runtime.closures.substeps",
]

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

from optdsl.backends.base import BackendRunner, ParameterGroup
from optdsl.compiler.substeps.split import Substep
from optdsl.ir.ops import UPDATE_OPS, Op
from optdsl.ir.plan import (
    Buffer,
    ExternCall,
    GlobalReduction,
    Kernel,
    Stage,
    get_read_buffers,
    get_written_buffers,
)
from optdsl.ir.types import resolve_shape
from optdsl.runtime.closures.release import count_model_bytes, explain_release
from optdsl.runtime.closures.substeps import list_substeps
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Executable, ExecutionMode
from optdsl.runtime.parameters import ProgramOverride, SpecializedParameter, build_state_requests
from optdsl.runtime.state.layout import PARAMETERS, StateLayout
from optdsl.runtime.state.tree import OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree


@dataclass(frozen=True)
class StageCost:
    phase: int
    work: str
    parameters: int
    backend: str
    launches: int | None
    """None if the array library determines the number of launches."""
    bytes_per_element: float
    """Divided by the element count of the whole model, so that the stages sum to the total."""


@dataclass(frozen=True)
class StateSize:
    name: str
    shape: tuple[int, ...]
    dtype: str
    parameters: int
    bytes: int
    reason: str = ""
    """Under a `state_dtype`, what the rule does with the state that decides its `dtype`."""


@dataclass(frozen=True)
class Explanation:
    """The cost of one update. The field names are the keys of `to_dict`.

    Byte counts come from the plan and assume that every branch is taken. The array backends
    transfer more.
    """

    rule: str
    backend: str
    parameters: int
    elements: int
    stages: tuple[StageCost, ...]
    states: tuple[StateSize, ...]
    gradient_bytes: int = 0
    live_gradient_bytes: int = 0
    """The part of `gradient_bytes` that `minimize` holds at once."""
    release_blocker: str | None = None
    """Why `minimize` holds every gradient, if the rule or an option makes it."""

    @property
    def launches(self) -> int | None:
        return _sum_launches([stage.launches for stage in self.stages])

    @property
    def bytes_per_element(self) -> float:
        return round(sum(stage.bytes_per_element for stage in self.stages), 6)

    @property
    def state_bytes(self) -> int:
        return sum(state.bytes for state in self.states)

    def to_dict(self) -> dict[str, Any]:
        totals = ("launches", "bytes_per_element", "state_bytes")
        return asdict(self) | {name: getattr(self, name) for name in totals}

    def __repr__(self) -> str:
        def format_launches(launches: int | None) -> str:
            return "-" if launches is None else str(launches)

        stages = [
            ("phase", "stage", "backend", "parameters", "launches", "bytes per element"),
            *(
                (
                    str(stage.phase),
                    stage.work,
                    stage.backend,
                    str(stage.parameters),
                    format_launches(stage.launches),
                    f"{stage.bytes_per_element:.2f}",
                )
                for stage in self.stages
            ),
            ("total", "", "", "", format_launches(self.launches), f"{self.bytes_per_element:.2f}"),
        ]
        states = [
            ("state", "shape", "dtype", "parameters", "bytes"),
            *(
                (size.name, str(size.shape), size.dtype, str(size.parameters), f"{size.bytes:,}")
                for size in self.states
            ),
            ("total", "", "", "", f"{self.state_bytes:,}"),
        ]
        parameter_count_text = f"{self.parameters:,} parameter{'s' * (self.parameters != 1)}"
        title = f"{self.rule} on {self.backend}: {parameter_count_text}, {self.elements:,} elements"
        reasons = dict.fromkeys(
            f"{size.name} is {size.dtype}, because it {size.reason}"
            for size in self.states
            if size.reason
        )
        sections = [[title], [*_format_table(stages)], [*_format_table(states)], [*reasons]]
        if self.release_blocker:
            sections.append([f"minimize holds every gradient: {self.release_blocker}"])
        elif self.live_gradient_bytes < self.gradient_bytes:
            held = f"{self.live_gradient_bytes:,} of {self.gradient_bytes:,} bytes"
            sections.append([f"minimize releases gradients, and holds about {held}"])
        return "\n\n".join(filter(None, map("\n".join, sections)))


def _sum_launches(launches: Collection[int | None]) -> int | None:
    return None if None in launches else sum(count or 0 for count in launches)


def _format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Left-align the first three columns (text) and right-align the others (numbers)."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        yield "  ".join(
            cell.ljust(width) if index < 3 else cell.rjust(width)
            for index, (cell, width) in enumerate(cells)
        )


def explain_update(
    engine: Engine, flattened: FlattenedTree, run_state: OptimizerState
) -> Explanation:
    name, options = engine.hyperparameters.name, engine.options
    specialization = engine.specialize_tree(flattened, run_state) if flattened.parameters else None
    if not specialization or not (parameters := specialization.parameters):
        return Explanation(name, options.backend, 0, 0, (), ())
    adapter = flattened.adapter

    def prepare_layout(pack_size: int) -> StateLayout:
        state = OptimizerState(name)
        if not pack_size:
            return StateLayout({PARAMETERS: {parameter.key: {} for parameter in parameters}})
        # Only lazy arrays are packed, so this allocates nothing.
        state.allocate_entries(build_state_requests(parameters), adapter, pack_size)
        return state.layout

    element_count = sum(math.prod(parameter.spec.shape) for parameter in parameters)
    substeps: Sequence[tuple[Substep | None, ProgramOverride | None]] = [(None, None)]
    substeps = (list_substeps(specialization) if engine.evaluates_model else ()) or substeps
    stages: list[StageCost] = []
    for substep, override in substeps:
        mode = ExecutionMode(adapter.get_device(), override=override)
        executable = Executable(parameters, adapter, options, prepare_layout, mode)
        first_phase = stages[-1].phase + 1 if stages else 0
        stages += _list_stage_costs(executable, element_count, first_phase)
        if substep and substep.result_keys:
            work = ", ".join(map(str, substep.result_keys))
            stages.append(StageCost(stages[-1].phase + 1, work, len(parameters), "closure", 0, 0))
    release = explain_release(engine, specialization, count_model_bytes(flattened.model))
    return Explanation(
        name,
        executable.backend.name,
        len(parameters),
        element_count,
        tuple(stages),
        _compute_state_sizes(parameters),
        release.total_bytes,
        release.live_bytes,
        release.blocker,
    )


def _list_stage_costs(
    executable: Executable, element_count: int, first_phase: int
) -> list[StageCost]:
    costs = [
        _compute_stage_cost(executable, index, stage, element_count)
        for index, group in enumerate(executable.groups)
        for stage in group.plan.stages
        if isinstance(stage, Kernel | GlobalReduction)
        or (isinstance(stage, ExternCall) and not stage.is_view)
    ]
    costs.sort(key=lambda cost: cost.phase)
    return [replace(cost, phase=first_phase + cost.phase) for cost in costs]


def _compute_stage_cost(
    executable: Executable,
    index: int,
    stage: Kernel | ExternCall | GlobalReduction,
    element_count: int,
) -> StageCost:
    group = executable.groups[index]
    launches = (
        {executable.backend.name: 0}
        if isinstance(stage, GlobalReduction)
        else cast(BackendRunner, executable.runner).count_launches(index, stage)
    )
    launch_count = _sum_launches(launches.values())
    traffic = _count_stage_bytes(group, stage) / element_count
    return StageCost(
        stage.phase,
        _describe_stage(stage),
        group.row_count,
        " + ".join(launches),
        launch_count,
        traffic,
    )


def _count_stage_bytes(group: ParameterGroup, stage: Stage) -> int:
    return sum(
        count * buffer.dtype.count_bytes(resolve_shape(buffer.shape, view_shape))
        for view_shape, count in Counter(group.get_view_shapes()).items()
        for buffer in _list_transfers(stage)
    )


def _list_transfers(stage: Stage) -> list[Buffer]:
    """Return the buffers that `stage` reads and writes, reduced to the parts that it accesses."""
    reads, writes = get_read_buffers(stage), get_written_buffers(stage)
    if isinstance(stage, ExternCall):
        node = stage.node
        if node.op in UPDATE_OPS and stage.is_in_place:
            return [stage.loads[operand] for operand in (node.operands[1], *node.operands[1:])]
        if node.op in (Op.SLICE, Op.TAKE):
            reads[0] = replace(reads[0], shape=node.shape)
    return [*set(reads), *writes]


def _describe_stage(stage: Kernel | ExternCall | GlobalReduction) -> str:
    if isinstance(stage, Kernel):
        reduction_counts = Counter(str(reduction.node.op) for reduction in stage.reductions)
        stored_names = dict.fromkeys(
            "temporary"
            if store.buffer.is_temporary
            else store.buffer.key.rpartition(":")[2].rpartition("/")[2]
            for store in stage.stores
        )
        operations = [
            f"{op} x{count}" if count > 1 else op for op, count in reduction_counts.items()
        ]
        return "kernel: " + ", ".join(
            operations + [f"store {' '.join(stored_names)}"] * bool(stored_names)
        )
    nodes = stage.results if isinstance(stage, ExternCall) else stage.nodes
    return ", ".join(dict.fromkeys(str(node.op) for node in nodes))


def _compute_state_sizes(parameters: Sequence[SpecializedParameter]) -> tuple[StateSize, ...]:
    sizes: dict[tuple[str, tuple[int, ...], str, str], list[int]] = {}
    for parameter in parameters:
        for spec in parameter.list_state_specs():
            shape, reason = spec.shape or (), parameter.lowered.storage_reasons.get(spec.label, "")
            key = (spec.label, shape, str(spec.dtype), reason)
            sizes.setdefault(key, []).append(spec.dtype.count_bytes(shape))
    return tuple(
        StateSize(label, shape, dtype, len(byte_counts), sum(byte_counts), reason)
        for (label, shape, dtype, reason), byte_counts in sorted(sizes.items())
    )

"""Plans every step of one group's update, for given outcomes of its conditions."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from optdsl.backends.base import ParameterGroup
from optdsl.backends.gpu.batch_planner import BatchPlanner, get_flat_shape
from optdsl.backends.gpu.batching import Batch, Span
from optdsl.backends.gpu.launcher import Launcher
from optdsl.backends.gpu.plan_kernels import PlanKernels
from optdsl.backends.gpu.scalar_kernel import ScalarKernel, ScalarTask, emit_scalar_kernel
from optdsl.backends.gpu.steps import (
    CONSTANTS,
    SHARED,
    ArrayName,
    Launch,
    Release,
    Step,
    View,
    merge_views,
)
from optdsl.backends.python.stages import StageFunction
from optdsl.ir.nodes import Node
from optdsl.ir.plan import ExternCall, Kernel, Plan, Stage
from optdsl.ir.types import DType


class LaunchPlan:
    def __init__(
        self,
        group: ParameterGroup,
        kernels: PlanKernels,
        launcher: Launcher,
        spans: Sequence[Span],
        extern_functions: Mapping[ExternCall, StageFunction],
        outcomes: Mapping[Batch, Mapping[Node, bool]],
        vector_length: int,
    ) -> None:
        self._group, self._kernels, self._vector_length = group, kernels, vector_length
        self._launcher, is_in_place = launcher, kernels.dialect.writes_in_place
        self.phases: list[list[Step]] = [[] for _ in range(group.plan.last_phase + 1)]
        self.step_counts = Counter[Stage]()
        self.results: list[tuple[str, Sequence[int], list[View]]] = []
        """For each new array: its key, the rows that get it, and the parts to concatenate."""
        stages: list[list[Stage]] = [[] for _ in self.phases]
        for stage in group.plan.stages:
            stages[stage.phase].append(stage)
        planners = {}
        # The vectors of scalar state pass from span to span, in the order of a backward pass.
        for span in reversed(spans):
            rows = {row: index for index, row in enumerate(span.rows)}
            for batch in span.batches:
                planners[batch] = BatchPlanner(
                    group,
                    kernels,
                    launcher,
                    batch,
                    outcomes.get(batch, {}),
                    get_scalars_name(span),
                    rows,
                )
            span_planners = [planners[batch] for batch in span.batches]
            for phase in range(len(self.phases)):
                # An eager library runs the steps in order, so a span finishes as early as it can.
                steps = self.phases[_find_barrier(group.plan, phase) if is_in_place else phase]
                if kernel := kernels.scalar_kernels.get(phase):
                    steps.append(self._plan_scalars(kernel, span, span_planners))
                for stage in stages[phase]:
                    planned = list(_plan_stage(stage, span_planners, extern_functions))
                    self.step_counts[stage] += len(planned)
                    steps += planned
        if is_in_place:
            self._plan_releases()
        else:
            self._plan_results(list(planners.values()))

    def list_launches(self) -> list[Launch]:
        return [step for steps in self.phases for step in steps if isinstance(step, Launch)]

    def _plan_scalars(
        self, kernel: ScalarKernel, span: Span, planners: Sequence[BatchPlanner]
    ) -> Launch:
        stage, name = kernel.stage, get_scalars_name(span)
        tasks = {
            row: ScalarTask(index, row, self._group.slots[row], planner.partials[slot])
            for index, planner in enumerate(planners)
            for slot, row in enumerate(planner.rows)
        }
        pools = []
        for reducing_kernel in stage.reducing_kernels:
            # A skipped launch and an unused slot take any float32 array, which is never read.
            names = [planner.partial_pools.get(reducing_kernel, CONSTANTS) for planner in planners]
            pools += names + names[:1] * (kernel.batch_count - len(names))
        tables = [CONSTANTS if table == "constants" else name for table in kernel.tables]
        tables += [
            (key, SHARED) for key in (*kernel.vectors, *(node.key for node in kernel.values))
        ]
        keys = [store.target.key for store in stage.stores]
        table_count = int(bool(stage.columns))
        return Launch(
            kernel,
            emit_scalar_kernel(kernel, self._kernels.dialect),
            len(span.rows),
            pools,
            self._launcher.upload_array(
                kernel.build_layout([tasks[row] for row in span.rows], self._vector_length)
            ),
            tables,
            [name] * table_count + [(key, SHARED) for key in keys],
            [(len(stage.columns) * len(span.rows),)] * table_count
            + [(self._vector_length,)] * len(keys),
            [DType.FLOAT32] * table_count + [kernel.vectors[key] for key in keys],
        )

    def _plan_releases(self) -> None:
        """Drop each temporary after the last step that uses it."""
        used_later: set[ArrayName] = set()
        for steps in reversed(self.phases):
            for index in reversed(range(len(steps))):
                names = {
                    (key, row)
                    for key, row in steps[index].list_array_names()
                    if key in self._kernels.temporary_keys or key.startswith(("new:", "stack:"))
                }
                if unused := names - used_later:
                    steps.insert(index + 1, Release(sorted(unused)))
                used_later |= names

    def _plan_results(self, planners: Sequence[BatchPlanner]) -> None:
        slots_by_row = {row: (p, slot) for p in planners for slot, row in enumerate(p.rows)}
        for target in (output.target for output in self._group.plan.program.outputs):
            if not target.is_tensor:
                continue
            assert target.storage
            key, is_state = target.key, target.key in self._kernels.state_keys
            packs = self._group.packs if is_state else ()
            unpacked_rows = [(row,) for row in sorted(set(slots_by_row).difference(*packs))]
            for rows in (*packs, *unpacked_rows):
                if not any(key in slots_by_row[row][0].stored_keys for row in rows):
                    continue
                views = []
                for planner, slot in map(slots_by_row.__getitem__, rows):
                    shape = planner.get_array_shape(
                        target.shape, target.storage, planner.rows[slot]
                    )
                    if is_state and planner.batch.pack:
                        shape = get_flat_shape(target.storage, math.prod(shape))
                    views.append(planner.get_view(key, slot, shape))
                self.results.append((key, rows, merge_views(views)))


def get_scalars_name(span: Span) -> ArrayName:
    return "scalars", span.rows[0]


def _find_barrier(plan: Plan, phase: int) -> int:
    """Return the first phase from `phase` on that ends in a global reduction, or else the last."""
    return next(filter(plan.get_global_reductions, range(phase, plan.last_phase)), plan.last_phase)


def _plan_stage(
    stage: Stage, planners: Sequence[BatchPlanner], functions: Mapping[ExternCall, StageFunction]
) -> Iterator[Step]:
    for planner in planners:
        if isinstance(stage, Kernel):
            yield from planner.plan_kernel(stage)
        elif isinstance(stage, ExternCall):
            yield from planner.plan_extern_call(stage, functions[stage])

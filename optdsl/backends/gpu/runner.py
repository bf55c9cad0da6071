"""The runner of the `metal` and `cuda` backends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands, ParameterGroup, ProcessGroup
from optdsl.backends.gpu.group_runner import GroupRunner
from optdsl.backends.gpu.launcher import Launcher
from optdsl.backends.gpu.self_check import check_launches
from optdsl.backends.gpu.steps import SHARED, ArrayTable, View
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.plan import Kernel, Stage


@dataclass(frozen=True)
class _GlobalReduction:
    node: Node
    operand_views: list[tuple[int, View]]
    """The index of a group, and the values of one of its spans."""
    order: Array | None
    """Sorts the values by parameter name, so that their sum does not depend on the packs."""


class GpuRunner:
    def __init__(
        self, groups: Sequence[ParameterGroup], launcher: Launcher, checks_kernels: bool
    ) -> None:
        """With `checks_kernels`, raises `UnavailableError` if a kernel disagrees with NumPy."""
        self._launcher = launcher
        self._runners = [GroupRunner(group, launcher, checks_kernels) for group in groups]
        self._min_vector_length = 1 + max(max(group.slots) for group in groups)
        phase_count = 1 + max(group.plan.last_phase for group in groups)
        self._reductions = [self._plan_global_reductions(phase) for phase in range(phase_count)]
        if checks_kernels:
            plans = [runner.get_general_plan(self._min_vector_length) for runner in self._runners]
            check_launches([launch for plan in plans for launch in plan.list_launches()], launcher)

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        pairs = zip(self._runners, arguments, strict=True)
        return [runner.compute_constants(values) for runner, values in pairs]

    def count_launches(self, group_index: int, stage: Stage) -> Mapping[str, int | None]:
        """A phase's scalar launches are counted with the group's next kernel, or else its last."""
        runner = self._runners[group_index]
        count = runner.get_general_plan(self._min_vector_length).step_counts[stage]
        if not isinstance(stage, Kernel):
            return {self._launcher.library: count}
        kernels = runner.group.plan.get_kernels()
        for phase in runner.kernels.scalar_kernels:
            if stage is next((k for k in kernels if k.phase >= phase), kernels[-1]):
                count += len(runner.spans)
        return {self._launcher.dialect.name: count}

    def run_update(self, operands: Operands) -> None:
        phase_iterators = [
            runner.run_phases(operands, index) for index, runner in enumerate(self._runners)
        ]
        for reductions, arrays in zip(self._reductions, zip_longest(*phase_iterators), strict=True):
            self._reduce_globally(reductions, arrays, operands.process_group)

    def _plan_global_reductions(self, phase: int) -> dict[str, _GlobalReduction]:
        sites: dict[str, list[tuple[int, Node]]] = {}
        for index, runner in enumerate(self._runners):
            for node in runner.group.plan.get_global_reductions(phase):
                sites.setdefault(node.label, []).append((index, node))
        reductions = {}
        for site, participants in sites.items():
            operand_views, names = [], []
            for index, node in participants:
                runner = self._runners[index]
                operand_views += [
                    (index, view) for view in runner.list_reduction_operands(node, phase)
                ]
                names += [runner.group.names[r] for span in runner.spans for r in span.rows]
            order = sorted(range(len(names)), key=names.__getitem__)
            is_sorted = names == sorted(names)
            indices = None if is_sorted else self._launcher.upload_array(np.array(order, np.int32))
            reductions[site] = _GlobalReduction(participants[0][1], operand_views, indices)
        return reductions

    def _reduce_globally(
        self,
        reductions: Mapping[str, _GlobalReduction],
        arrays: Sequence[ArrayTable],
        process_group: ProcessGroup | None,
    ) -> None:
        for site in filter(
            reductions.__contains__, process_group.sites if process_group else reductions
        ):
            reduction = reductions[site]
            values = self._launcher.concatenate_arrays(
                [
                    view.get_array(arrays[index], self._launcher)
                    for index, view in reduction.operand_views
                ]
            )
            if reduction.order is not None:
                values = values[reduction.order]
            total = values.sum() if reduction.node.op is Op.GLOBAL_SUM else values.max()
            total = process_group.all_reduce(site, total) if process_group else total
            for index, _ in reduction.operand_views:
                arrays[index][reduction.node.key, SHARED] = total

"""Runs a backend's kernels on one segment of the model at a time, as lazy MLX operations.

A fused launch holds all of its gradients until it runs, so none may span two segments. The
segments read the old counters and scalar states, which a last runner stores for the whole model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import Array, TraceKind
from optdsl.backends.base import Backend, Operands, ParameterGroup, Runner
from optdsl.backends.segments import GroupSubset, split_groups
from optdsl.ir.plan import Plan, SplitPlan


class _Part(NamedTuple):
    runner: Runner
    subsets: Sequence[GroupSubset]


class SegmentedRunner:
    def __init__(
        self,
        backend: Backend,
        groups: Sequence[ParameterGroup],
        plans: Mapping[Plan, SplitPlan],
        segments: Sequence[int],
    ) -> None:
        """`segments` has an index for each leaf of the step."""
        tensor_groups = [replace(group, plan=plans[group.plan].tensor_plan) for group in groups]
        scalar_subsets = [
            GroupSubset(index, (), replace(group, plan=plans[group.plan].scalar_plan, packs=()))
            for index, group in enumerate(groups)
        ]
        # A runner for `mx.compile` only adds nodes to the graph, in an eager step too.
        self._parts = [
            _Part(backend.create_runner([x.group for x in part], "mlx", TraceKind.COMPILE), part)
            for part in (*split_groups(tensor_groups, dict(enumerate(segments))), scalar_subsets)
        ]
        self._register_keys = {key for plan in plans.values() for key in plan.register_keys}
        self._register_dtype = np.dtype(backend.scalar_dtype)
        self._constant_counts: list[int] = []

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        constants = [
            runner.precompute_constants([arguments[subset.group_index] for subset in subsets])
            for runner, subsets in self._parts
        ]
        self._constant_counts = list(map(len, constants))
        return [constant for part in constants for constant in part]

    def run_update(self, operands: Operands) -> None:
        zeros = np.zeros(max(map(len, operands.scalars.values())), self._register_dtype)
        registers = {key: load_adapter("mlx").convert_array(zeros) for key in self._register_keys}
        constants = iter(operands.constants)
        for (runner, subsets), count in zip(self._parts, self._constant_counts, strict=True):
            part = replace(
                operands,
                tensors=[_select_tensors(subset, operands) for subset in subsets],
                scalars=operands.scalars | registers,
                step_inputs=[operands.step_inputs[subset.group_index] for subset in subsets],
                constants=list(islice(constants, count)),
            )
            runner.run_update(part)
            registers = {key: part.scalars[key] for key in registers}
            for subset, tensors in zip(subsets, part.tensors, strict=True):
                for key in subset.group.output_keys:
                    column = operands.tensors[subset.group_index][key]
                    for row, result in zip(subset.rows, tensors[key], strict=True):
                        column[row] = result
        operands.scalars = {key: part.scalars[key] for key in operands.scalars}


def _select_tensors(subset: GroupSubset, operands: Operands) -> dict[str, list[Array]]:
    tensors = operands.tensors[subset.group_index]
    return {key: [column[row] for row in subset.rows] for key, column in tensors.items()}

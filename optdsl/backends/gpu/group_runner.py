"""Runs the launch plan of one group."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands, ParameterGroup
from optdsl.backends.gpu.batching import plan_spans
from optdsl.backends.gpu.host_values import evaluate_nodes
from optdsl.backends.gpu.launch_plan import LaunchPlan, get_scalars_name
from optdsl.backends.gpu.launcher import Launcher
from optdsl.backends.gpu.plan_kernels import get_plan_kernels
from optdsl.backends.gpu.self_check import check_launches
from optdsl.backends.gpu.steps import (
    CONSTANTS,
    SHARED,
    ArrayTable,
    View,
    concatenate_views,
    get_placeholder_name,
)
from optdsl.backends.python.dialects import DIALECTS
from optdsl.backends.python.stages import create_extern_function
from optdsl.diagnostics.errors import UnavailableError, warn_once
from optdsl.ir.evaluate import Evaluator
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.plan import ExternCall, get_read_buffers, get_written_buffers


class GroupRunner:
    def __init__(self, group: ParameterGroup, launcher: Launcher, checks_kernels: bool) -> None:
        self.group, self.kernels = group, get_plan_kernels(group.plan, launcher.dialect)
        self._launcher = launcher
        self.spans = plan_spans(group, self.kernels)
        self._scalar_plan, self._checks_kernels = self.kernels.scalar_plan, checks_kernels
        self._extern_functions = {
            stage: create_extern_function(group.plan.program, stage, DIALECTS[launcher.library])
            for stage in group.plan.stages
            if isinstance(stage, ExternCall)
        }
        scalar_kernels = self.kernels.scalar_kernels.values()
        self._vector_keys = list({key: 0 for kernel in scalar_kernels for key in kernel.vectors})
        storages = {
            buffer.dtype
            for stage in group.plan.get_kernels()
            for buffer in (*get_read_buffers(stage), *get_written_buffers(stage))
        }
        self._placeholders = {
            get_placeholder_name(storage): launcher.create_placeholder(storage.array_dtype)
            for storage in storages
        }
        self._slots = np.array(group.slots)
        self._host_constants: tuple[Array, np.ndarray] = None, np.zeros(0)
        self._get_plan = functools.lru_cache(maxsize=64)(self._create_plan)

    def compute_constants(self, arguments: Mapping[str, float]) -> Array:
        """Return a row for each parameter, computed in float64 and rounded once."""
        columns, keys = self._scalar_plan.constant_columns, self.group.list_static_keys()
        rows = {
            (shape, layer): list(map(Evaluator({**arguments, **dict(layer)}, shape), columns))
            for shape, layer in set(keys)
        }
        with np.errstate(over="ignore"):
            table = np.array([rows[key] or [0.0] for key in keys], np.float32)
        return self._launcher.upload_array(table)

    def get_general_plan(self, vector_length: int) -> LaunchPlan:
        """Return the plan that takes every branch inside its kernels."""
        return self._get_plan(b"", vector_length if self._vector_keys else 0)

    def run_phases(self, operands: Operands, group_index: int) -> Iterator[ArrayTable]:
        """Update the group. Yields after each phase, for the caller's global reductions."""
        tensors, vectors = operands.tensors[group_index], operands.scalars
        launcher = self._launcher
        vector_length = len(vectors[self._vector_keys[0]]) if self._vector_keys else 0
        is_conditional = self._scalar_plan.host_conditions and not operands.is_traced
        outcomes = self._evaluate_conditions(operands, group_index) if is_conditional else b""
        plan = self._get_plan(outcomes, vector_length)
        arrays: ArrayTable = {CONSTANTS: operands.constants[group_index], **self._placeholders}
        for key, column in tensors.items():
            arrays.update({(key, row): array for row, array in enumerate(column)})
        for key, value in operands.step_inputs[group_index].items():
            arrays[key, SHARED] = launcher.convert_scalar(value)
        for steps in plan.phases:
            # Other groups replace the vectors too, and leave this group's entries as they are.
            arrays.update({(key, SHARED): vectors[key] for key in self._vector_keys})
            for step in steps:
                step.execute_step(arrays, launcher)
            vectors.update({key: arrays[key, SHARED] for key in self._vector_keys})
            yield arrays
        for key, rows, views in plan.results:
            result = concatenate_views(views, arrays, launcher)
            column = tensors.get(key) or tensors.setdefault(key, [None] * len(self._slots))
            for row in rows:
                column[row] = result
        if is_conditional:
            # The next step reads the counters, which must not queue behind its backward pass.
            counters = [n.key for n in self._scalar_plan.host_nodes if n.op in (Op.COUNT, Op.STATE)]
            launcher.start_evaluation([vectors[key] for key in counters])

    def list_reduction_operands(self, node: Node, phase: int) -> list[View]:
        """Return each span's operands of a global reduction, in the order of `Span.rows`."""
        column = self._scalar_plan.get_columns(phase).index(node.operands[0])
        return [
            View(get_scalars_name(span), column * len(span.rows), (len(span.rows),))
            for span in self.spans
        ]

    def _evaluate_conditions(self, operands: Operands, group_index: int) -> bytes:
        """Return the outcomes for each condition and parameter, without waiting for this step."""
        scalar_plan, constants = self._scalar_plan, operands.constants[group_index]
        download_array = self._launcher.download_array
        if self._host_constants[0] is not constants:
            self._host_constants = constants, download_array(constants)
        values = dict(zip(scalar_plan.constant_columns, self._host_constants[1].T, strict=False))
        for node in scalar_plan.host_nodes:
            if node.op in (Op.COUNT, Op.STATE):
                values[node] = download_array(operands.scalars[node.key])[self._slots]
            elif node.op is Op.SCHEDULED:
                value = operands.step_inputs[group_index][node.key]
                values[node] = download_array(self._launcher.convert_scalar(value))
        evaluate_nodes(scalar_plan.host_nodes, values)
        shape = self._slots.shape
        return b"".join(
            np.broadcast_to(values[node], shape).tobytes() for node in scalar_plan.host_conditions
        )

    def _create_plan(self, outcome_bytes: bytes, vector_length: int) -> LaunchPlan:
        """A batch skips work only under the conditions on which all of its parameters agree."""
        table = np.frombuffer(outcome_bytes, bool).reshape(-1, len(self._slots))
        outcomes = {
            batch: {
                condition: bool(batch_outcomes[0])
                for condition, batch_outcomes in zip(
                    self._scalar_plan.host_conditions, table[:, batch.rows], strict=False
                )
                if batch_outcomes.all() or not batch_outcomes.any()
            }
            for span in self.spans
            for batch in span.batches
        }
        plan = LaunchPlan(
            self.group,
            self.kernels,
            self._launcher,
            self.spans,
            self._extern_functions,
            outcomes,
            vector_length,
        )
        if self._checks_kernels and outcome_bytes:
            try:
                check_launches(plan.list_launches(), self._launcher)
            except UnavailableError as error:
                # The general plan passed its check when the runner was created.
                warn_once(self.kernels.dialect.name, f"branches skip no work, because {error}")
                return self.get_general_plan(vector_length)
        return plan

"""Runs a plan that has extern calls or large temporaries on a batch of equal-shaped parameters.

A temporary is one array, stacked over the batch, that lives from its first use to its last. NumPy
passes it directly to BLAS and LAPACK. A row or a reshape of a leaf is instead an alias where
possible: an address in each parameter's leaf, without an array.
"""

from __future__ import annotations

__lazy_modules__ = ["optdsl.backends.python.prelude.slices"]

import ctypes
import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from optdsl.backends.native.launch_tables import LaunchTables, get_row_addresses
from optdsl.backends.native.thread_pool import HostCallback, TaskBatch
from optdsl.backends.python.prelude.slices import convert_indices
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.plan import (
    Buffer,
    ExternCall,
    GlobalReduction,
    Kernel,
    Stage,
    get_read_buffers,
    get_written_buffers,
)
from optdsl.ir.predicates import Predicate

if TYPE_CHECKING:
    from optdsl.backends.python.stages import StageFunction

_HEAP_BLOCK_BYTES = 1 << 24


@cache
def _enable_heap_reuse() -> None:
    """Make `malloc` reuse freed temporaries, including the results that NumPy allocates.

    glibc returns free memory to the system once it exceeds twice the largest block freed so far,
    and each new temporary then costs more in page faults than in arithmetic. This block is never
    written, so it takes no physical memory.
    """
    np.empty(_HEAP_BLOCK_BYTES, np.uint8)


def _copy_memory(targets: np.ndarray, sources: np.ndarray, byte_count: int) -> None:
    """Copy between addresses. Building an array for each would take longer than a small copy."""
    for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
        ctypes.memmove(target, source, byte_count)


class BatchRunner:
    """Runs the stages for the parameters at `rows` of `tables`."""

    def __init__(
        self, tables: LaunchTables, rows: slice, functions: Mapping[ExternCall, StageFunction]
    ) -> None:
        _enable_heap_reuse()
        self._tables, self._rows, self._functions = tables, rows, functions
        self._plan = tables.group.plan
        self._temporaries: dict[str, np.ndarray] = {}
        self._shapes = {
            key: tables.get_stacked_shape(buffer, rows)
            for key, buffer in tables.argument_layout.buffers.items()
        }
        self._last_readers = {
            buffer.key: stage
            for stage in self._plan.stages
            for buffer in self._list_dependencies(stage)
        }
        self._kernel_buffer_keys = {
            buffer.key
            for kernel in self._plan.get_kernels()
            for buffer in get_read_buffers(kernel) + get_written_buffers(kernel)
        }
        self._row_accesses = set(filter(self._is_row_access, functions))
        self._alias_stages = set(filter(self._can_alias_leaf, functions))

    def list_work(self, phases: range) -> Iterator[TaskBatch | HostCallback]:
        for phase in phases:
            yield from self._tables.create_scalar_tasks(phase, self._rows)
            for stage in self._plan.stages:
                if stage.phase == phase and not isinstance(stage, GlobalReduction):
                    yield from self._list_stage_work(stage)

    def _list_dependencies(self, stage: Stage) -> list[Buffer]:
        """Return the buffers that must exist while `stage` runs."""
        return get_read_buffers(stage)

    def _list_computation(self, stage: Stage) -> Iterator[TaskBatch | HostCallback]:
        if isinstance(stage, Kernel):
            if outputs := [buffer for buffer in get_written_buffers(stage) if buffer.is_temporary]:
                yield partial(self._allocate_temporaries, outputs)
            yield self._tables.create_kernel_tasks(stage, self._rows)
        elif isinstance(stage, ExternCall):
            yield partial(self._run_extern_call, stage)

    def _list_stage_work(self, stage: Stage) -> Iterator[TaskBatch | HostCallback]:
        yield from self._list_computation(stage)
        dead_keys = {
            buffer.key
            for buffer in self._list_dependencies(stage)
            if buffer.is_temporary and self._last_readers[buffer.key] is stage
        }
        if dead_keys:
            yield partial(self._free_temporaries, dead_keys)

    def _allocate_temporaries(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            stacked = np.empty(self._shapes[buffer.key], self._tables.compute_dtype)
            self._set_temporary(buffer, stacked)

    def _free_temporaries(self, keys: set[str]) -> None:
        for key in keys:
            self._temporaries.pop(key, None)  # An alias has no array.

    def _set_temporary(self, buffer: Buffer, stacked: np.ndarray) -> None:
        if buffer.key in self._kernel_buffer_keys:
            stacked = np.ascontiguousarray(stacked)
            self._tables.bind_buffer(buffer.key, self._rows, stacked)
        self._temporaries[buffer.key] = stacked

    def _is_satisfied(self, predicate: Predicate) -> bool:
        """Whether `predicate` is true for any parameter of the batch."""
        tables, rows = self._tables, self._rows
        satisfied = np.ones(rows.stop - rows.start, bool)
        for condition, outcome in predicate:
            values = (
                condition.value
                if condition.op is Op.CONSTANT
                else tables.get_scalar_column(condition)[rows]
            )
            satisfied &= values == outcome
        return bool(satisfied.any())

    def _run_extern_call(self, stage: ExternCall) -> None:
        results = list(stage.results.values())
        if stage.predicate and not self._is_satisfied(stage.predicate):
            # A kernel may still read the results, into a select that discards them.
            self._allocate_temporaries(results)
            return
        if stage in self._alias_stages:
            self._bind_alias(stage)
            return
        if stage in self._row_accesses:
            self._copy_indexed_rows(stage)
            return
        if stage.is_in_place:
            self._call_for_each_parameter(stage)
            return
        reads_part = stage.accesses_part
        values: tuple[np.ndarray, ...]
        if reads_part and self._reads_leaf(stage):
            # Stacking the leaves would copy all of their elements.
            parts = self._call_for_each_parameter(stage)
            values = (parts[0] if len(parts) == 1 else np.concatenate(parts),)
        else:
            operands = {node: self._stack_operand(buffer) for node, buffer in stage.loads.items()}
            values = self._call_function(stage, operands)
        for buffer, value in zip(results, values, strict=True):
            if reads_part and not stage.is_view and value.base is not None:
                value = value.copy()
            shape = self._shapes[buffer.key]
            stacked = value if value.shape == shape else np.broadcast_to(value, shape)
            self._set_temporary(buffer, stacked)

    def _is_row_access(self, stage: ExternCall) -> bool:
        """Whether `stage` copies one contiguous row of each leaf, as a history's subscript does."""
        node = stage.node
        if not (node.op is Op.TAKE or (node.op is Op.PUT and stage.is_in_place)) or node.axis != 0:
            return False
        buffers = [stage.loads[operand] for operand in node.operands]
        leaf, index = buffers[0], buffers[-1]
        row = buffers[1] if node.op is Op.PUT else stage.results[node]
        return (
            not leaf.is_temporary
            and leaf.shape == node.operands[0].shape
            and leaf.dtype == row.dtype
            and math.prod(self._shapes[index.key][1:]) == 1
            and math.prod(self._shapes[row.key][1:]) == math.prod(self._shapes[leaf.key][2:])
        )

    def _can_alias_leaf(self, stage: ExternCall) -> bool:
        """Whether the result is contiguous in a leaf that is not written until its last read."""
        node = stage.node
        if node.op is not Op.RESHAPE and not (node.op is Op.TAKE and stage in self._row_accesses):
            return False
        leaf, result = stage.loads[node.operands[0]], stage.results[node]
        if leaf.is_temporary or not result.is_temporary or result.key not in self._last_readers:
            return False
        stages = self._plan.stages
        live_stages = stages[stages.index(stage) : stages.index(self._last_readers[result.key]) + 1]
        return (
            leaf.dtype == result.dtype == self._plan.program.compute_dtype
            and leaf.shape == node.operands[0].shape
            and all(self._accepts_alias(other, result) for other in live_stages)
            and all(b.key != leaf.key for other in live_stages for b in get_written_buffers(other))
        )

    def _accepts_alias(self, stage: Stage, buffer: Buffer) -> bool:
        """Whether `stage` needs no array for `buffer`, but at most each parameter's address."""
        if not isinstance(stage, ExternCall) or all(
            load.key != buffer.key for load in stage.loads.values()
        ):
            return True
        return stage in self._row_accesses and self._get_index_buffer(stage).key != buffer.key

    def _bind_alias(self, stage: ExternCall) -> None:
        node = stage.node
        self._get_addresses(stage.results[node])[:] = (
            self._compute_row_addresses(stage)
            if node.op is Op.TAKE
            else self._get_addresses(stage.loads[node.operands[0]])
        )

    @staticmethod
    def _get_index_buffer(stage: ExternCall) -> Buffer:
        return stage.loads[stage.node.operands[-1]]

    def _count_row_bytes(self, leaf: Buffer) -> int:
        return leaf.dtype.count_bytes(self._shapes[leaf.key][2:])

    def _compute_row_addresses(self, stage: ExternCall) -> np.ndarray:
        leaf = stage.loads[stage.node.operands[0]]
        values = self._stack_operand(self._get_index_buffer(stage)).ravel()
        indices = convert_indices(values, self._shapes[leaf.key][1]).astype(np.int64)
        addresses: np.ndarray = self._get_addresses(leaf) + indices * self._count_row_bytes(leaf)
        return addresses

    def _copy_indexed_rows(self, stage: ExternCall) -> None:
        leaf, *parts, _ = (stage.loads[operand] for operand in stage.node.operands)
        addresses, byte_count = self._compute_row_addresses(stage), self._count_row_bytes(leaf)
        if not parts:
            result = stage.results[stage.node]
            self._set_temporary(result, self._gather_stack(result, addresses))
        elif parts[0].key in self._temporaries:
            stacked = np.ascontiguousarray(self._temporaries[parts[0].key])
            _copy_memory(addresses, get_row_addresses(stacked), byte_count)
        else:
            _copy_memory(addresses, self._get_addresses(parts[0]), byte_count)

    def _get_addresses(self, buffer: Buffer) -> np.ndarray:
        return self._tables.get_pointer_column(buffer.key)[self._rows]

    def _gather_stack(self, buffer: Buffer, addresses: np.ndarray) -> np.ndarray:
        """Return a stack with the shape and dtype of `buffer`, copied from `addresses`."""
        stacked = np.empty(self._shapes[buffer.key], buffer.dtype.array_dtype)
        _copy_memory(get_row_addresses(stacked), addresses, stacked[:1].nbytes)
        return stacked

    @staticmethod
    def _reads_leaf(stage: ExternCall) -> bool:
        return not stage.loads[stage.node.operands[0]].is_temporary

    def _call_function(
        self, stage: ExternCall, operands: Mapping[Node, np.ndarray]
    ) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            return self._functions[stage](operands, self._tables.shapes[self._rows.start])

    def _call_for_each_parameter(self, stage: ExternCall) -> list[np.ndarray]:
        columns = map(self._list_views, stage.loads.values())
        return [
            self._call_function(stage, dict(zip(stage.loads, views, strict=True)))[0]
            for views in zip(*columns, strict=True)
        ]

    def _stack_operand(self, buffer: Buffer) -> np.ndarray:
        if buffer.is_temporary:
            return self._temporaries[buffer.key]
        if len(addresses := self._get_addresses(buffer)) > 1:
            return self._gather_stack(buffer, addresses)
        return self._list_views(buffer)[0]

    def _list_views(self, buffer: Buffer) -> list[np.ndarray]:
        """Return each parameter's tensor as a stack of one, without a copy."""
        if buffer.is_temporary:
            return list(self._temporaries[buffer.key][:, None])
        shape, dtype = (1, *self._shapes[buffer.key][1:]), buffer.dtype.array_dtype
        byte_array = ctypes.c_char * buffer.dtype.count_bytes(shape[1:])
        return [
            np.frombuffer(memoryview(byte_array.from_address(address)), dtype).reshape(shape)
            for address in self._get_addresses(buffer).tolist()
        ]

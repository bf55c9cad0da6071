"""Runs a plan on one large stack of matrices, a few matrices at a time.

The temporaries are then as small as for separate parameters, and stay in the cache. This applies to
a program in which no value depends on more than one index of the parameter's first axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from optdsl.backends.native.batches.batch_runner import BatchRunner
from optdsl.backends.native.launch_tables import BATCH_ELEMENTS, LaunchTables
from optdsl.backends.native.thread_pool import HostCallback, TaskBatch
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.storage_format import StorageFormat
from optdsl.ir.types import ONE, resolve_shape


def select_chunk_shape(program: Program, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape of the equal chunks of a parameter, or None if it runs as a whole."""
    if len(shape) < 3 or math.prod(shape) <= BATCH_ELEMENTS:
        return None
    matrix_size = math.prod(shape[1:])
    limit = max(BATCH_ELEMENTS // matrix_size, 1)
    count = max(count for count in range(1, limit + 1) if shape[0] % count == 0)
    chunk_shape = (count, *shape[1:])
    targets = [output.target for output in program.outputs if output.target.is_tensor]
    is_valid = (
        count < shape[0]
        and count * matrix_size >= BATCH_ELEMENTS // 8
        and all(map(_is_stacked, targets))
        and all(map(_is_separable, [*program.body, *targets]))
        and all(
            math.prod(resolve_shape(leaf.shape, chunk_shape)) % leaf.storage.block_size == 0
            for leaf in program.state_nodes
            if isinstance(leaf.storage, StorageFormat)
        )
    )
    return chunk_shape if is_valid else None


def _is_stacked(node: Node) -> bool:
    """Return whether the first axis of `node` is a multiple of the parameter's first axis."""
    return bool(node.shape) and node.shape[0].axes.count(0) == node.shape[0].divisor == 1


def _is_separable(node: Node) -> bool:
    """Return whether a chunk of `node` can be computed from the same chunks of its operands."""
    tensors = [operand for operand in node.operands if operand.is_tensor]
    if sum(extent.axes.count(0) for extent in node.shape) != _is_stacked(node):
        return False
    if not _is_stacked(node):
        return node.op.kind is not OpKind.GLOBAL and not any(map(_is_stacked, tensors))
    if node.op is Op.RESHAPE:
        return _is_stacked(tensors[0])
    if node.op.kind is OpKind.INDEXED and node.op is not Op.STOCHASTIC_ROUND:
        return False
    if node.op.kind is OpKind.EXTERN and (len(node.shape) < 3 or node.axis == 0):
        return False
    return all(x.shape[:1] in ((), (ONE,), node.shape[:1]) for x in tensors)


class StackRunner:
    """Runs the parameter at `row` of `tables`, by pointing other tables at each chunk in turn."""

    def __init__(
        self,
        tables: LaunchTables,
        row: int,
        chunk_shape: tuple[int, ...],
        create_runner: Callable[[LaunchTables, slice], BatchRunner],
    ) -> None:
        self._tables, self._row = tables, row
        self._plan = tables.group.plan
        self._chunk_count = tables.shapes[row][0] // chunk_shape[0]
        self._chunk_size = math.prod(chunk_shape)
        group = replace(tables.group.select_rows([row]), shapes=(chunk_shape,), slots=(0,))
        self._chunk_tables = LaunchTables(group, tables.library)
        self._runner = create_runner(self._chunk_tables, slice(0, 1))
        self._discarded_scalar = np.zeros(1)
        stacked_keys = {
            leaf.key
            for leaf in (*self._plan.program.body, *(x.target for x in self._plan.program.outputs))
            if leaf.op.kind is OpKind.LEAF and _is_stacked(leaf)
        }
        self._chunk_strides = {
            buffer.key: self._chunk_tables.count_bytes(buffer)[0] * (buffer.key in stacked_keys)
            for buffer, _ in tables.list_operands()
        }

    def list_work(self, phases: range) -> Iterator[TaskBatch | HostCallback]:
        """Without a global reduction, all phases can run with the first."""
        if 0 not in phases:
            return
        # The prologue reads the lengths of the whole stack, and the chunks copy its results.
        prologue = self._tables.create_scalar_tasks(0, slice(self._row, self._row + 1))
        yield from prologue
        work = list(self._runner.list_work(range(self._plan.last_phase + 1)))[len(prologue) :]
        for index in range(self._chunk_count):
            yield partial(self._bind_chunk, index)
            yield from work

    def _bind_chunk(self, index: int) -> None:
        tables, chunk_tables, row = self._tables, self._chunk_tables, self._row
        chunk_tables.scalars[0] = tables.scalars[row]
        chunk_tables.set_random_keys([tables.get_random_key(row)])
        chunk_tables.set_rounding_offset(index * self._chunk_size)
        for key, stride in self._chunk_strides.items():
            chunk_tables.get_pointer_column(key)[0] = (
                tables.get_pointer_column(key)[row] + index * stride
            )
        # Every chunk stores the counters and scalar states, and only the last one's are kept.
        for leaf in self._plan.program.state_nodes:
            if not leaf.is_tensor and leaf.storage:
                offset = tables.group.slots[row] * leaf.storage.itemsize
                chunk_tables.get_pointer_column(leaf.key)[0] = (
                    tables.get_pointer_column(leaf.key)[row] + offset
                    if index == self._chunk_count - 1
                    else self._discarded_scalar.ctypes.data
                )

"""Runs a plan on one tall matrix, a few rows at a time. `row_streams.py` decides when it can."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np

from optdsl.backends.native.batches.batch_runner import BatchRunner
from optdsl.backends.native.batches.row_streams import RowStream
from optdsl.backends.native.launch_tables import LaunchTables
from optdsl.backends.native.thread_pool import HostCallback, TaskBatch
from optdsl.ir.plan import Buffer, ExternCall, Kernel, Stage, get_read_buffers, get_written_buffers

if TYPE_CHECKING:
    from optdsl.backends.python.stages import StageFunction

_CHUNK_ELEMENTS = 1 << 20


class StreamingRunner(BatchRunner):
    """The temporaries in `streams` exist only for the current chunk of rows."""

    def __init__(
        self,
        tables: LaunchTables,
        rows: slice,
        functions: Mapping[ExternCall, StageFunction],
        streams: Mapping[Buffer, RowStream],
    ) -> None:
        self._streams = streams
        self._row_count, self._column_count = tables.shapes[rows.start]
        self._factors: dict[Buffer, np.ndarray] = {}
        """The product of the factors of each stream that the current stage reads."""
        self._chunks: dict[Buffer, np.ndarray] = {}
        super().__init__(tables, rows, functions)

    def _list_dependencies(self, stage: Stage) -> list[Buffer]:
        if self._is_deferred(stage):
            return []
        streams = [self._streams[buffer] for buffer in self._list_streamed_inputs(stage)]
        buffers = [buffer for buffer in get_read_buffers(stage) if buffer not in self._streams]
        return buffers + [buffer for stream in streams for buffer in stream.list_dependencies()]

    def _is_deferred(self, stage: Stage) -> bool:
        return any(buffer in self._streams for buffer in get_written_buffers(stage))

    def _list_streamed_inputs(self, stage: Stage) -> list[Buffer]:
        return [b for b in dict.fromkeys(get_read_buffers(stage)) if b in self._streams]

    def _list_computation(self, stage: Stage) -> Iterator[TaskBatch | HostCallback]:
        if self._is_deferred(stage):
            return
        if not (inputs := self._list_streamed_inputs(stage)):
            yield from super()._list_computation(stage)
            return
        sources = list(dict.fromkeys(self._streams[buffer].source for buffer in inputs))
        yield partial(self._start_stage, stage, inputs)
        for chunk in self._split_rows([*sources, *([stage] if isinstance(stage, Kernel) else [])]):
            for source in sources:
                yield partial(self._allocate_chunk, source.stores[0].buffer, chunk)
                yield self._create_chunk_tasks(source, chunk)
            if isinstance(stage, Kernel):
                yield partial(self._bind_inputs, inputs, chunk)
                yield self._create_chunk_tasks(stage, chunk)
            elif isinstance(stage, ExternCall):
                yield partial(self._accumulate_product, stage)
        yield self._chunks.clear

    def _get_tile_period(self, kernel: Kernel) -> tuple[int, int]:
        """Return the smallest number of rows that consists of whole tiles, and its tile count."""
        layout = self._tables.argument_layout.kernels[kernel]
        if layout.tiling.row_axis is None:
            element_count = math.lcm(layout.tile_columns, self._column_count)
            return element_count // self._column_count, element_count // layout.tile_columns
        grid = layout.create_grid((self._row_count, self._column_count))
        return grid.tile_rows, grid.tile_counts[-1]

    def _split_rows(self, kernels: list[Kernel]) -> list[range]:
        period = math.lcm(*(self._get_tile_period(kernel)[0] for kernel in kernels))
        length = period * max(_CHUNK_ELEMENTS // (period * self._column_count), 1)
        rows = range(self._row_count)
        return [rows[start : start + length] for start in rows[::length]]

    def _create_chunk_tasks(self, kernel: Kernel, chunk: range) -> TaskBatch:
        period, tile_count = self._get_tile_period(kernel)
        tiles = slice(chunk.start // period * tile_count, -(-chunk.stop // period) * tile_count)
        tasks = self._tables.create_kernel_tasks(kernel, self._rows).tasks[tiles].copy()
        return TaskBatch(tasks, len(chunk) * self._column_count)

    def _start_stage(self, stage: Stage, inputs: list[Buffer]) -> None:
        self._factors = {}
        for buffer in inputs:
            factors = [
                self._stack_operand(factor).mT if is_transposed else self._stack_operand(factor)
                for factor, is_transposed in self._streams[buffer].factors
            ]
            if factors:
                with np.errstate(all="ignore"):
                    self._factors[buffer] = reduce(np.matmul, factors)
        for buffer in filter(lambda buffer: buffer.is_temporary, get_written_buffers(stage)):
            zeros = np.zeros(self._shapes[buffer.key], self._tables.compute_dtype)
            self._set_temporary(buffer, zeros)

    def _allocate_chunk(self, buffer: Buffer, chunk: range) -> None:
        shape = (1, len(chunk), self._column_count)
        self._bind_chunk(buffer, np.empty(shape, self._tables.compute_dtype), chunk)

    def _bind_chunk(self, buffer: Buffer, array: np.ndarray, chunk: range) -> None:
        """A kernel indexes from row 0, so it gets the address that this row would have."""
        self._chunks[buffer] = array
        address = array.ctypes.data - chunk.start * self._column_count * array.itemsize
        self._tables.get_pointer_column(buffer.key)[self._rows] = address

    def _compute_chunk(self, buffer: Buffer) -> np.ndarray:
        rows = self._chunks[self._streams[buffer].source.stores[0].buffer]
        with np.errstate(all="ignore"):
            return rows @ self._factors[buffer] if buffer in self._factors else rows

    def _bind_inputs(self, inputs: list[Buffer], chunk: range) -> None:
        for buffer in inputs:
            self._bind_chunk(buffer, self._compute_chunk(buffer), chunk)

    def _accumulate_product(self, call: ExternCall) -> None:
        if not self._is_satisfied(call.predicate):
            return
        left, right = (call.loads[operand] for operand in call.node.operands)
        left_stream, right_stream = self._streams[left], self._streams[right]
        rows = self._compute_chunk(right)
        is_gram = left_stream == RowStream(right_stream.source, right_stream.factors, True)
        columns = (rows if is_gram else self._compute_chunk(left)).mT
        with np.errstate(all="ignore"):
            self._stack_operand(call.results[call.node])[...] += columns @ rows

"""The tables that the C functions of a parameter group read, and the tasks that call them."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property

import numpy as np

from optdsl.backends.base import ParameterGroup
from optdsl.backends.native.argument_layout import format_partial_key, get_argument_layout
from optdsl.backends.native.thread_pool import TaskBatch, get_function_address
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.plan import Buffer, ExternCall, Kernel, get_read_buffers, get_written_buffers
from optdsl.ir.types import resolve_shape

# Matrices of equal shape are multiplied together while their temporaries roughly fit the cache.
BATCH_ELEMENTS = 1 << 19
# The arrays of this many elements stay in a shared cache between one phase and the next.
_CHUNK_ELEMENTS = 1 << 20


class OperandUse(IntEnum):
    """How a step uses an array. The values are those of prelude/operands.h."""

    READ = 0
    UPDATED = 1
    OUTPUT = 2
    """Written, but not read."""
    CHECKED = 3
    """Not accessed, but it must keep its shape and dtype."""
    SCALARS = 4
    """Copied into the table of a group's arguments."""


class LaunchTables:
    """`arguments` is shared by the group. Every other table has a row for each parameter."""

    def __init__(self, group: ParameterGroup, library: ctypes.CDLL) -> None:
        self.group, self.library = group, library
        self.argument_layout = layout = get_argument_layout(group.plan)
        self.shapes = group.get_view_shapes()
        self.compute_dtype = np.dtype(group.plan.program.compute_dtype)
        row_count = group.row_count
        layout_rows = {shape: layout.compute_layout_row(shape) for shape in set(self.shapes)}
        self._layouts = np.array([layout_rows[shape] for shape in self.shapes], np.int64)
        for column, node in enumerate(layout.length_nodes):
            if node.op is Op.LAYER:
                self._layouts[:, column] = [values[node.key] for values in group.layer_values]
        self._pointers = np.zeros((row_count, len(layout.pointer_indices)), np.int64)
        self.scalars = np.zeros((row_count, len(layout.scalar_indices)))
        self.arguments = np.zeros(len(layout.argument_nodes))
        # Each row is a C struct `Parameter`.
        self._parameters = np.empty((row_count, 7), np.int64)
        for column, table in enumerate((self._pointers, self._layouts, self.scalars)):
            self._parameters[:, column] = get_row_addresses(table)
        self._parameters[:, 3] = self.arguments.ctypes.data
        self._parameters[:, 4] = group.slots
        self.set_random_keys(group.random_keys)
        self._partials = [self._allocate_partials(rows) for rows in self.split_batches()]

    def set_random_keys(self, keys: Sequence[tuple[int, int]]) -> None:
        self._parameters[:, 5:] = keys

    def get_random_key(self, row: int) -> tuple[int, int]:
        return int(self._parameters[row, 5]), int(self._parameters[row, 6])

    def set_rounding_offset(self, offset: int) -> None:
        """Round element `i` with the random bits of element `offset + i`."""
        if self.argument_layout.rounds_stochastically:
            self._layouts[:, len(self.argument_layout.length_nodes)] = offset

    def split_batches(self) -> Iterator[slice]:
        """Yield ranges of parameters that have the same shape."""
        shapes, start = self.shapes, 0
        sizes = {shape: self._count_largest_operand(shape) for shape in set(shapes)}
        for end in range(1, len(shapes) + 1):
            is_full = (end + 1 - start) * sizes[shapes[start]] > BATCH_ELEMENTS
            if is_full or end == len(shapes) or shapes[end] != shapes[start]:
                yield slice(start, end)
                start = end

    def _count_largest_operand(self, shape: tuple[int, ...]) -> int:
        """A batch copies its operands into stacks, and a history is larger than the parameter."""
        shapes = (resolve_shape(buffer.shape, shape) for buffer in self._whole_operands)
        return max(map(math.prod, (shape, *shapes)))

    @cached_property
    def _whole_operands(self) -> set[Buffer]:
        """The leaves that some stage reads as a whole, and not only a part of."""
        stages = self.group.plan.stages
        return {
            buffer
            for stage in stages
            if not (isinstance(stage, ExternCall) and stage.accesses_part)
            for buffer in get_read_buffers(stage)
            if not buffer.is_temporary
        }

    def split_chunks(self) -> Iterator[slice]:
        """Yield ranges of parameters that run all their phases before the next range starts."""
        start = element_count = 0
        for end, shape in enumerate(self.shapes):
            if end > start and element_count + math.prod(shape) > _CHUNK_ELEMENTS:
                yield slice(start, end)
                start, element_count = end, 0
            element_count += math.prod(shape)
        yield slice(start, len(self.shapes))

    def get_stacked_shape(self, buffer: Buffer, rows: slice) -> tuple[int, ...]:
        """Return the shape of `buffer`, stacked over a batch."""
        return (rows.stop - rows.start, *resolve_shape(buffer.shape, self.shapes[rows.start]))

    def get_pointer_column(self, key: str) -> np.ndarray:
        """Return a writable view of each parameter's address of one buffer."""
        return self._pointers[:, self.argument_layout.pointer_indices[key]]

    def get_scalar_column(self, node: Node) -> np.ndarray:
        """Return a writable view of each parameter's value of one scalar."""
        return self.scalars[:, self.argument_layout.scalar_indices[node]]

    def list_operands(self) -> Iterator[tuple[Buffer, OperandUse]]:
        """Yield each buffer that is not a temporary, with how the plan uses it."""
        stages = self.group.plan.stages
        written_keys = {buffer.key for stage in stages for buffer in get_written_buffers(stage)}
        for key, buffer in self.argument_layout.buffers.items():
            if key.partition(":")[0] == str(Op.RESULT):
                yield buffer, OperandUse.OUTPUT
            elif not buffer.is_temporary:
                yield buffer, OperandUse.UPDATED if key in written_keys else OperandUse.READ

    def count_bytes(self, buffer: Buffer) -> list[int]:
        """Return the size of `buffer` for each parameter."""
        sizes = {
            shape: buffer.dtype.count_bytes(resolve_shape(buffer.shape, shape))
            for shape in set(self.shapes)
        }
        return [sizes[shape] for shape in self.shapes]

    def bind_buffer(self, key: str, rows: slice, stacked: np.ndarray) -> np.ndarray:
        """Point a batch's buffer at the rows of `stacked`, which the caller must keep alive."""
        self.get_pointer_column(key)[rows] = get_row_addresses(stacked)
        return stacked

    def create_scalar_tasks(self, phase: int, rows: slice) -> list[TaskBatch]:
        """Return one batch with a task for each parameter, or none if the phase has no scalars."""
        function_name = f"compute_scalars{phase}"
        if not hasattr(self.library, function_name):
            return []
        parameters = get_row_addresses(self._parameters)[rows]
        reduced_count = sum(
            self._count_elements(kernel, rows)
            for kernel in self.argument_layout.kernels
            if kernel.phase == phase - 1 and kernel.reductions
        )
        tasks = self._create_task_table(function_name, parameters, np.zeros_like(parameters))
        return [TaskBatch(tasks, reduced_count // 16)]

    def create_kernel_tasks(self, kernel: Kernel, rows: slice) -> TaskBatch:
        """Return a batch with a task for each tile of each parameter."""
        kernel_layout, shapes = self.argument_layout.kernels[kernel], self.shapes[rows]
        tile_counts = {shape: kernel_layout.create_grid(shape).tile_count for shape in set(shapes)}
        counts = np.array([tile_counts[shape] for shape in shapes])
        parameters = np.repeat(get_row_addresses(self._parameters)[rows], counts)
        tile_indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        tasks = self._create_task_table(kernel_layout.function_name, parameters, tile_indices)
        return TaskBatch(tasks, self._count_elements(kernel, rows))

    def _count_elements(self, kernel: Kernel, rows: slice) -> int:
        return sum(math.prod(resolve_shape(kernel.shape, shape)) for shape in self.shapes[rows])

    def _create_task_table(
        self, function_name: str, parameters: np.ndarray, tile_indices: np.ndarray
    ) -> np.ndarray:
        address = get_function_address(getattr(self.library, function_name))
        return np.stack([np.full_like(parameters, address), parameters, tile_indices], axis=1)

    def _allocate_partials(self, rows: slice) -> list[np.ndarray]:
        arrays = []
        for kernel, kernel_layout in self.argument_layout.kernels.items():
            for index, reduction in enumerate(kernel.reductions):
                grid = kernel_layout.create_grid(self.shapes[rows.start])
                shape = grid.get_partials_shape(kernel_layout.tiling.get_reduced_axis(reduction))
                stacked = np.zeros((rows.stop - rows.start, *shape), self.compute_dtype)
                key = format_partial_key(kernel_layout, index)
                arrays.append(self.bind_buffer(key, rows, stacked))
        return arrays


def get_row_addresses(table: np.ndarray) -> np.ndarray:
    return np.asarray(table.ctypes.data + table.strides[0] * np.arange(len(table)), np.int64)

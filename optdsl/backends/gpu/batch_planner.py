"""Plans the launches and extern calls of one batch, and tracks the array that holds each tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from optdsl.backends.base import ParameterGroup
from optdsl.backends.gpu.batching import Batch
from optdsl.backends.gpu.dialects import GpuDialect
from optdsl.backends.gpu.launcher import Launcher
from optdsl.backends.gpu.plan_kernels import PARTIALS_KEY, PlanKernels, get_finishing_kernel
from optdsl.backends.gpu.scalar_kernel import PartialResults
from optdsl.backends.gpu.steps import (
    CONSTANTS,
    ArrayName,
    Concatenation,
    ExternCallStep,
    Launch,
    Scatter,
    Step,
    View,
    get_placeholder_name,
    merge_views,
)
from optdsl.backends.gpu.tile_emitter import emit_tile_kernel
from optdsl.backends.gpu.tile_kernel import TileKernel, TileLayout, TileTask
from optdsl.backends.python.stages import StageFunction
from optdsl.ir.nodes import Node
from optdsl.ir.plan import Buffer, ExternCall, Kernel, Reduction
from optdsl.ir.predicates import is_satisfiable
from optdsl.ir.storage_format import Storage
from optdsl.ir.types import Shape, resolve_shape

# MLX lets cuBLAS choose kernels that assume an aligned matrix, without checking its address.
_MATRIX_ALIGNMENT = 16


class BatchPlanner:
    def __init__(
        self,
        group: ParameterGroup,
        kernels: PlanKernels,
        launcher: Launcher,
        batch: Batch,
        outcomes: Mapping[Node, bool],
        scalars_name: ArrayName,
        scalars_rows: Mapping[int, int],
    ) -> None:
        self.group, self.kernels, self.batch, self.outcomes = group, kernels, batch, outcomes
        self.launcher, self.scalars_name, self.scalars_rows = launcher, scalars_name, scalars_rows
        self.program, self.rows = group.plan.program, batch.rows
        self.lengths = [self.program.get_view_shape(group.shapes[row]) for row in self.rows]
        self.slots_by_shape: dict[tuple[int, ...], list[int]] = {}
        for slot, lengths in enumerate(self.lengths):
            self.slots_by_shape.setdefault(lengths, []).append(slot)
        self.pools: dict[str, tuple[ArrayName, Sequence[int]]] = {}
        """The array and the offsets of each tensor that does not have an array for each slot."""
        self.stacked_keys: set[str] = set()
        """The results of extern calls, which have an array for each shape."""
        self.stored_keys: set[str] = set()
        self.partial_pools: dict[Kernel, ArrayName] = {}
        self.partials: list[dict[Node, PartialResults]] = [{} for _ in self.rows]
        for leaf in self.program.state_nodes if batch.pack else ():
            if leaf.is_tensor and leaf.storage:
                shapes = [self.get_array_shape(leaf.shape, leaf.storage, r) for r in batch.pack]
                starts = accumulate(map(math.prod, shapes), initial=0)
                offsets = dict(zip(batch.pack, starts, strict=False))
                self.pools[leaf.key] = (leaf.key, batch.pack[0]), [offsets[r] for r in self.rows]

    def get_array_shape(self, shape: Shape, storage: Storage, row: int) -> tuple[int, ...]:
        """Return the shape of the array that holds one parameter's tensor outside a pool."""
        parameter_shape = self.group.shapes[row]
        return storage.get_array_shape(
            parameter_shape if self.program.is_flattened else resolve_shape(shape, parameter_shape)
        )

    def get_view(self, key: str, slot: int, shape: tuple[int, ...]) -> View:
        if key not in self.pools:
            return View((key, self.rows[slot]), 0, shape)
        name, offsets = self.pools[key]
        return View(name, offsets[slot], shape)

    def plan_kernel(self, stage: Kernel) -> Iterator[Step]:
        kernels = self.kernels
        slot_count = kernels.packed_slots if self.batch.pack else kernels.unpacked_slots
        if kernels.dialect.writes_in_place and self.group.row_count <= GpuDialect.unpacked_slots:
            # A small model would spend most of its host time on unused slots.
            slot_count = min(slot_count, GpuDialect.unpacked_slots)
        pooled_keys = self.pools.keys() | kernels.temporary_keys
        kernel = kernels.get_tile_kernel(stage, self.outcomes, pooled_keys, slot_count)
        if not kernel.stage.roots:
            return
        inputs = []
        for buffer in kernel.operands:
            if buffer.key in self.stacked_keys and buffer.key not in self.pools:
                yield from self._pool_stacks(buffer)
            if buffer.key in self.pools:
                inputs.append(self.pools[buffer.key][0])
            else:
                inputs += [(buffer.key, row) for row in self.rows]
                inputs += [get_placeholder_name(buffer.dtype)] * (slot_count - len(self.rows))
        tasks = [self._create_task(kernel, slot) for slot in range(len(self.rows))]
        layout = kernel.build_layout(tasks, len(self.scalars_rows))
        buffers = [s.buffer for s in kernel.stage.stores if s.buffer not in kernel.in_place_stores]
        shapes = [
            self._get_pool_shape(buffer, pool.size)
            for buffer, pool in zip(buffers, layout.outputs, strict=False)
        ]
        buffers += [reduction.buffer for reduction in kernel.axis_reductions if reduction.buffer]
        names = [(f"new:{buffer.key}", self.rows[0]) for buffer in buffers]
        for buffer, name, pool in zip(buffers, names, layout.outputs, strict=False):
            self.pools[buffer.key] = name, pool.offsets
            self.stored_keys.add(buffer.key)
        if kernel.scalar_reductions:
            names.append(self._record_partials(stage, kernel, layout))
        yield self._create_launch(kernel, layout, inputs, names, shapes)
        for reduction in kernel.axis_reductions:
            yield from self._finish_reduction(kernel, reduction, tasks, layout)

    def _create_task(self, kernel: TileKernel, slot: int) -> TileTask:
        row, lengths = self.rows[slot], self.lengths[slot]
        return TileTask(
            kernel.tiling.merge_lengths(lengths),
            {buffer.key: self.pools[buffer.key][1][slot] for buffer in kernel.pooled_loads},
            constants_row=row,
            scalars_row=self.scalars_rows[row],
            random_key=self.group.random_keys[row],
            shape_index=self.slots_by_shape[lengths][0],
        )

    def _get_pool_shape(self, buffer: Buffer, size: int) -> tuple[int, ...]:
        is_packed = self.batch.pack and buffer.key in self.kernels.state_keys
        if len(self.rows) == 1 and not is_packed and not buffer.is_temporary:
            return self.get_array_shape(buffer.shape, buffer.dtype, self.rows[0])
        return get_flat_shape(buffer.dtype, size)

    def _record_partials(self, stage: Kernel, kernel: TileKernel, layout: TileLayout) -> ArrayName:
        self.partial_pools[stage] = f"partials:{len(self.partial_pools)}", self.rows[0]
        for slot, (grid, start) in enumerate(
            zip(layout.grids, layout.pools[-1].offsets, strict=True)
        ):
            for index, reduction in enumerate(kernel.scalar_reductions):
                offset = start + index * grid.tile_count
                self.partials[slot][reduction.node] = PartialResults(offset, grid.tile_count)
        return self.partial_pools[stage]

    def _create_launch(
        self,
        kernel: TileKernel,
        layout: TileLayout,
        inputs: Sequence[ArrayName],
        outputs: Sequence[ArrayName],
        shapes: Sequence[tuple[int, ...]] = (),
    ) -> Launch:
        """`shapes` applies to the first outputs. The remaining outputs are one-dimensional."""
        return Launch(
            kernel,
            emit_tile_kernel(kernel, self.kernels.dialect),
            layout.warp_count,
            inputs,
            self.launcher.upload_array(layout.table),
            [CONSTANTS if table == "constants" else self.scalars_name for table in kernel.tables],
            outputs,
            [*shapes, *((pool.size,) for pool in layout.outputs[len(shapes) :])],
            [pool.dtype for pool in layout.outputs],
        )

    def _finish_reduction(
        self, kernel: TileKernel, reduction: Reduction, tasks: list[TileTask], layout: TileLayout
    ) -> Iterator[Launch]:
        """Reduce the partial results along their tiles, until one value per result remains."""
        assert reduction.buffer
        key, axis = reduction.buffer.key, kernel.tiling.get_reduced_axis(reduction)
        finishing_kernel = get_finishing_kernel(kernel, reduction, self.kernels.dialect)
        shapes = [grid.get_partials_shape(axis) for grid in layout.grids]
        while any(tile_count > 1 for _, tile_count, _ in shapes):
            name, offsets = self.pools[key]
            rank = finishing_kernel.tiling.rank
            layout = finishing_kernel.build_layout(
                [
                    replace(task, lengths=shape[:rank], input_offsets={PARTIALS_KEY: offset})
                    for task, shape, offset in zip(tasks, shapes, offsets, strict=True)
                ]
            )
            yield self._create_launch(finishing_kernel, layout, [name], [name])
            self.pools[key] = name, layout.pools[0].offsets
            shapes = [grid.get_partials_shape(1) for grid in layout.grids]

    def plan_extern_call(self, stage: ExternCall, function: StageFunction) -> Iterator[Step]:
        if not is_satisfiable(self.outcomes, stage.predicate):
            return
        results = list(stage.results.values())
        # The arrays under a leaf's key may also hold the tensors of other batches.
        prefix = "stack:" * stage.is_in_place
        for lengths, slots in self.slots_by_shape.items():
            yield ExternCallStep(
                function,
                lengths,
                {node: self._list_stack_parts(b, slots) for node, b in stage.loads.items()},
                [(prefix + buffer.key, self.rows[slots[0]]) for buffer in results],
                [(len(slots), *resolve_shape(buffer.shape, lengths)) for buffer in results],
                results[0].dtype.array_dtype,
            )
        if stage.is_in_place and self.kernels.dialect.writes_in_place:
            for slots in self.slots_by_shape.values():
                targets = [(results[0].key, self.rows[slot]) for slot in slots]
                yield Scatter((prefix + results[0].key, targets[0][1]), targets)
        elif stage.is_in_place:
            self.stored_keys.add(results[0].key)
            yield from self._pool_stacks(results[0], prefix)
        else:
            self.stacked_keys.update(buffer.key for buffer in results)

    def _list_stack_parts(self, buffer: Buffer, slots: list[int]) -> list[View]:
        if buffer.key in self.stacked_keys:
            return [View((buffer.key, self.rows[slots[0]]))]
        shape = (1, *resolve_shape(buffer.shape, self.lengths[slots[0]]))
        parts = merge_views([self.get_view(buffer.key, slot, shape) for slot in slots])
        if len(parts) == 1 and parts[0].offset * buffer.dtype.itemsize % _MATRIX_ALIGNMENT:
            # A concatenation, even with an empty array, copies into a new allocation.
            parts.append(View(parts[0].name, 0, (0, *shape[1:])))
        return parts

    def _pool_stacks(self, buffer: Buffer, prefix: str = "") -> Iterator[Step]:
        parts, offsets, end = [], [0] * len(self.rows), 0
        for lengths, slots in self.slots_by_shape.items():
            size = math.prod(resolve_shape(buffer.shape, lengths))
            stack_name = (prefix + buffer.key, self.rows[slots[0]])
            parts.append(View(stack_name, 0, (len(slots) * size,)))
            for slot in slots:
                offsets[slot], end = end, end + size
        name = (f"new:{buffer.key}", self.rows[0])
        self.pools[buffer.key] = name, offsets
        yield Concatenation(parts, name)


def get_flat_shape(storage: Storage, size: int) -> tuple[int, ...]:
    """Return the shape of a pool or a pack's array with `size` array elements."""
    _, *block = storage.get_array_shape((1,))
    return (size // math.prod(block), *block)

"""The buffers and the layout table of a kernel over tensor elements.

One launch covers up to `slot_count` parameters, and each warp processes one tile of one of them. An
input is either an array for each slot, or one pool that holds all their tensors at offsets. Every
output is a pool, because the host time of an MLX operation grows with the square of its outputs. A
kernel that writes in place stores parameters and states in its inputs instead.
Sizes and offsets are in the layout table, so the source is the same for every model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optdsl.backends.c_family.tiling import TileGrid, Tiling
from optdsl.backends.gpu.dialects import WARP_SIZE
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.plan import Buffer, Kernel, Reduction
from optdsl.ir.types import DType

VECTOR_SIZE = 4
"""The number of consecutive elements that a thread loads at once."""
WARP_ELEMENTS = VECTOR_SIZE * WARP_SIZE
ROW_HEADER = (
    *("first_tile", "constants_row", "scalars_row", "scalars_stride", "rng_key0", "rng_key1"),
    *("lane_shift", "column_span", "padding"),
)
"""The first fields of a slot's layout table row. Its pool offsets and its `TileGrid` follow."""

# The alignment of an allocation, which cuBLAS and cuDNN may assume of a parameter.
_PARAMETER_ALIGNMENT = 256
# Roughly the concurrent warp count of a large GPU. More tiles would only add partial results.
_MAX_REDUCTION_TILES = 8192
_LARGE_TENSOR_ELEMENTS = 1 << 18
# The number of vectors per thread in a kernel without reductions.
_MAP_ITERATIONS = 4


@dataclass(frozen=True)
class TileTask:
    """One parameter's part of a launch."""

    lengths: tuple[int, ...]
    """The lengths of the kernel's merged axes."""
    input_offsets: Mapping[str, int]
    """For the key of each pooled input, the index of the parameter's first array element."""
    constants_row: int = 0
    scalars_row: int = 0
    random_key: tuple[int, int] = (0, 0)
    shape_index: int = 0
    """Temporaries are pooled in this order, so that those of equal shape form a stack."""


class Pool(NamedTuple):
    """An output array of a launch."""

    size: int
    dtype: DType
    offsets: list[int]
    is_in_place: bool = False
    """There is no array, because each slot's values overwrite one of the inputs."""


@dataclass(frozen=True)
class TileLayout:
    table: np.ndarray
    grids: list[TileGrid]
    pools: list[Pool]
    """One for each store and each reduction over an axis, then one for all other reductions.

    In the last, a slot has the partial results of each of `scalar_reductions` in turn.
    """

    @property
    def outputs(self) -> list[Pool]:
        """The pools that a launch allocates."""
        return [pool for pool in self.pools if not pool.is_in_place]

    @property
    def warp_count(self) -> int:
        return sum(grid.tile_count for grid in self.grids)


@dataclass(frozen=True, eq=False)
class TileKernel:
    program: Program
    stage: Kernel
    slot_count: int
    pooled_keys: frozenset[str]
    """The inputs that are pools."""
    writes_in_place: bool = False
    constant_columns: Sequence[Node] = field(default=())
    scalar_columns: Sequence[Node] = field(default=())

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(self.stage)

    @cached_property
    def loads(self) -> list[Buffer]:
        return list(dict.fromkeys(self.stage.loads.values()))

    @cached_property
    def in_place_stores(self) -> list[Buffer]:
        buffers = (store.buffer for store in self.stage.stores)
        return [buffer for buffer in buffers if self.writes_in_place and not buffer.is_temporary]

    @cached_property
    def operands(self) -> list[Buffer]:
        """The tensor inputs: the loads, then the tensors that are overwritten without a load."""
        loaded_keys = {buffer.key for buffer in self.loads}
        return self.loads + [b for b in self.in_place_stores if b.key not in loaded_keys]

    @cached_property
    def pooled_loads(self) -> list[Buffer]:
        return [buffer for buffer in self.loads if buffer.key in self.pooled_keys]

    @cached_property
    def axis_reductions(self) -> list[Reduction]:
        return [reduction for reduction in self.stage.reductions if reduction.buffer]

    @cached_property
    def scalar_reductions(self) -> list[Reduction]:
        return [reduction for reduction in self.stage.reductions if not reduction.buffer]

    @cached_property
    def tables(self) -> list[str]:
        """The inputs that follow the tensors and the layout table."""
        is_constant = {
            node.binding_time <= BindingTime.ATTRIBUTE
            for node in self.stage.collect_scalar_inputs()
        }
        return ["constants"] * (True in is_constant) + ["scalars"] * (False in is_constant)

    @cached_property
    def parameter_store(self) -> Buffer | None:
        """The output that the caller receives. Its tensors are aligned in their pool."""
        keys = () if self.writes_in_place else (str(Op.PARAM), str(Op.RESULT))
        return next((s.buffer for s in self.stage.stores if s.buffer.key in keys), None)

    @property
    def output_count(self) -> int:
        return len(self.stage.stores) + len(self.axis_reductions) + bool(self.scalar_reductions)

    @property
    def offset_count(self) -> int:
        return len(self.pooled_loads) + self.output_count

    def count_slots(self, max_buffers: int) -> int:
        """Return the number of parameters whose buffers fit in one launch, at most `slot_count`."""
        available = max_buffers - 1 - len(self.tables) - self.offset_count
        available += len(self.in_place_stores)
        if per_slot := len(self.operands) - len(self.pooled_loads):
            return min(available // per_slot, self.slot_count)
        return self.slot_count if available >= 0 else 0

    def build_layout(self, tasks: Sequence[TileTask], scalars_stride: int = 0) -> TileLayout:
        """Return the table and the outputs of a launch. `scalars_stride` separates columns."""
        geometries = [self._choose_geometry(task.lengths) for task in tasks]
        grids = [grid for grid, _, _ in geometries]
        paddings = [self._count_padding(task.lengths) for task in tasks[:-1]] + [0]
        pools = self._allocate_pools(tasks, grids, paddings)
        ends = np.cumsum([grid.tile_count for grid in grids]).tolist()
        table = ends + ends[-1:] * (self.slot_count - len(tasks))
        for slot, (task, (grid, lane_shift, span)) in enumerate(
            zip(tasks, geometries, strict=True)
        ):
            table += [
                ends[slot] - grid.tile_count,
                task.constants_row,
                task.scalars_row,
                scalars_stride,
            ]
            table += [*task.random_key, lane_shift, span, paddings[slot]]
            table += [task.input_offsets[buffer.key] for buffer in self.pooled_loads]
            table += [*(pool.offsets[slot] for pool in pools), *grid.get_layout()]
        return TileLayout(np.array(table, np.uint32), grids, pools)

    def _choose_geometry(self, lengths: tuple[int, ...]) -> tuple[TileGrid, int, int]:
        """Return the tile grid, the log2 of the lane count per row, and a tile's column count.

        They depend on the tensor's shape alone, which fixes the order of every sum.
        """
        size, has_reductions = math.prod(lengths), bool(self.stage.reductions)
        lane_shift = (WARP_SIZE - 1).bit_length()
        if self.tiling.row_axis is None:
            iterations = _MAP_ITERATIONS
            if has_reductions:
                iterations = max(8, -(-size // (WARP_ELEMENTS * _MAX_REDUCTION_TILES)))
            span = iterations * WARP_ELEMENTS
            return self.tiling.create_merged_grid(lengths, 1, span), lane_shift, span
        # Short rows share a warp.
        lane_shift = min(((lengths[-1] - 1) // VECTOR_SIZE).bit_length(), lane_shift)
        iterations = (
            _MAP_ITERATIONS if not has_reductions else 16 if size < _LARGE_TENSOR_ELEMENTS else 64
        )
        rows = iterations * (WARP_SIZE >> lane_shift)
        return (
            self.tiling.create_merged_grid(lengths, rows, WARP_ELEMENTS),
            lane_shift,
            WARP_ELEMENTS,
        )

    def _count_padding(self, lengths: tuple[int, ...]) -> int:
        if self.parameter_store is None:
            return 0
        return -math.prod(lengths) % (_PARAMETER_ALIGNMENT // self.parameter_store.dtype.itemsize)

    def _allocate_pools(
        self, tasks: Sequence[TileTask], grids: Sequence[TileGrid], paddings: Sequence[int]
    ) -> list[Pool]:
        slots = range(len(tasks))
        by_shape = sorted(slots, key=lambda slot: tasks[slot].shape_index)
        pools = []
        for buffer in (store.buffer for store in self.stage.stores):
            if buffer in self.in_place_stores:
                pools.append(Pool(0, buffer.dtype.array_dtype, [0] * len(tasks), True))
                continue
            sizes = [math.prod(buffer.dtype.get_array_shape(task.lengths)) for task in tasks]
            if buffer is self.parameter_store:
                sizes = [size + padding for size, padding in zip(sizes, paddings, strict=True)]
            order = by_shape if buffer.is_temporary else slots
            pools.append(_allocate_pool(sizes, order, buffer.dtype.array_dtype))
        for axis in map(self.tiling.get_reduced_axis, self.axis_reductions):
            sizes = [math.prod(grid.get_partials_shape(axis)) for grid in grids]
            pools.append(_allocate_pool(sizes, by_shape, DType.FLOAT32))
        if self.scalar_reductions:
            sizes = [grid.tile_count * len(self.scalar_reductions) for grid in grids]
            pools.append(_allocate_pool(sizes, slots, DType.FLOAT32))
        return pools


def _allocate_pool(sizes: Sequence[int], order: Sequence[int], dtype: DType) -> Pool:
    offsets, end = [0] * len(sizes), 0
    for slot in order:
        offsets[slot], end = end, end + sizes[slot]
    return Pool(end, dtype, offsets)

"""Divides the elements of a kernel into tiles.

Adjacent axes that every tensor of the kernel treats alike are merged. A tile is a range of rows and
columns, with one index along every other axis. Its size depends only on the shape, never on the
machine, so the order of every sum is fixed.

A quantized block is encoded as a whole. If the blocks that a kernel stores may span rows, its
tiling is linear: a tile is a range of elements in memory order, which it treats as one row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from optdsl.ir.nodes import Node
from optdsl.ir.ops import OpKind
from optdsl.ir.plan import Kernel, Reduction
from optdsl.ir.types import ONE, Extent, Shape, multiply_extents

type AxisMask = tuple[bool, ...]
"""For each merged axis, whether a tensor has it. The tensor is broadcast along the others."""


@dataclass(frozen=True)
class TileGrid:
    """The tiling of one concrete shape. `lengths` and `tile_counts` are per merged axis."""

    lengths: tuple[int, ...]
    tile_counts: tuple[int, ...]
    tile_rows: int

    @property
    def tile_count(self) -> int:
        return math.prod(self.tile_counts)

    def get_layout(self) -> list[int]:
        """Return the integers that the generated kernel reads as `layout`."""
        return [self.tile_rows, *self.lengths, *self.tile_counts]

    def get_partials_shape(self, axis: int | None) -> tuple[int, int, int]:
        """Return the shape of the partial results of a reduction over `axis`, or over all axes.

        Reducing the middle axis of that shape gives the final result.
        """
        if axis is None:
            return 1, self.tile_count, 1
        outer, inner = math.prod(self.lengths[:axis]), math.prod(self.lengths[axis + 1 :])
        return outer, self.tile_counts[axis], inner


class Tiling:
    """The merged axes of a kernel, independent of their lengths."""

    def __init__(self, kernel: Kernel) -> None:
        shapes = [node.shape for node in kernel.loads]
        shapes += [node.shape for node in kernel.collect_body() if node.op.kind is OpKind.INDEXED]
        shapes += [reduction.node.shape for reduction in kernel.reductions if reduction.buffer]
        axes = [axis for axis, extent in enumerate(kernel.shape) if extent != ONE]
        groups = groupby(axes, key=lambda axis: [_has_axis(shape, axis) for shape in shapes])
        self._axis_groups = [list(group) for _, group in groups] or [[]]
        self.extents: list[Extent] = [
            multiply_extents(kernel.shape[axis] for axis in group) for group in self._axis_groups
        ]
        self.rank = len(self._axis_groups)
        self.layout_length = 1 + 2 * self.rank
        """The length of `TileGrid.get_layout`."""
        self.column_axis = self.rank - 1
        reduced_axes = set(map(self.get_reduced_axis, kernel.reductions)) - {None, self.column_axis}
        needs_blocks = bool(kernel.get_quantized_stores()) and not kernel.has_aligned_rows
        self.is_linear = self.rank == 1 or needs_blocks
        self.row_axis = None if self.is_linear else next(iter(reduced_axes), self.rank - 2)
        """None if the tiling is linear."""
        self.is_block_aligned = self.is_linear or kernel.has_aligned_rows
        """Whether each row of a tile starts a quantized block of a tensor that has all axes."""

    def is_contiguous(self, mask: AxisMask) -> bool:
        """Return whether consecutive columns are consecutive elements of a tensor with `mask`."""
        return all(mask) if self.is_linear else mask[-1]

    def get_axis_mask(self, node: Node) -> AxisMask:
        return tuple(not group or _has_axis(node.shape, group[0]) for group in self._axis_groups)

    def get_reduced_axis(self, reduction: Reduction) -> int | None:
        """Return the merged axis that `reduction` reduces, or None if it reduces all of them."""
        axis = reduction.node.axis
        return None if axis is None else self._axis_groups.index([axis])

    def create_grid(
        self, parameter_shape: Sequence[int], tile_rows: int, tile_columns: int
    ) -> TileGrid:
        return self.create_merged_grid(self.merge_lengths(parameter_shape), tile_rows, tile_columns)

    def merge_lengths(self, parameter_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the lengths of the merged axes for a parameter of this shape."""
        return tuple(extent.compute_length(parameter_shape) for extent in self.extents)

    def create_merged_grid(
        self, lengths: tuple[int, ...], tile_rows: int, tile_columns: int
    ) -> TileGrid:
        if self.is_linear:
            tile_count = -(-math.prod(lengths) // tile_columns)
            return TileGrid(lengths, (1,) * self.column_axis + (tile_count,), tile_rows)
        tile_lengths = {self.row_axis: tile_rows, self.column_axis: tile_columns}
        tile_counts = tuple(
            -(-length // tile_lengths.get(axis, 1)) for axis, length in enumerate(lengths)
        )
        return TileGrid(lengths, tile_counts, tile_rows)


def _has_axis(shape: Shape, axis: int) -> bool:
    return bool(shape) and shape[axis] != ONE

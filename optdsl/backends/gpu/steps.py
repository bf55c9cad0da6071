"""The operations of a launch plan. Each reads and adds entries of a dict of named arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optdsl.arrays.protocol import Array
from optdsl.backends.gpu.dialects import KernelSource
from optdsl.backends.gpu.launcher import Launcher
from optdsl.backends.gpu.scalar_kernel import ScalarKernel
from optdsl.backends.gpu.tile_kernel import TileKernel
from optdsl.backends.python.stages import StageFunction
from optdsl.ir.nodes import Node
from optdsl.ir.ops import LAPACK_OPS
from optdsl.ir.storage_format import Storage
from optdsl.ir.types import DType

type ArrayName = tuple[str, int]
"""A key, and the first row of the parameters that the array belongs to, or `SHARED`."""
type ArrayTable = dict[ArrayName, Array]

SHARED = -1
CONSTANTS: ArrayName = ("constants", SHARED)


def get_placeholder_name(storage: Storage) -> ArrayName:
    """Return the name of the array that fills a kernel's unused slots, and is never read.

    Repeating a real input would make MLX copy it for each slot if it is not contiguous.
    """
    return f"placeholder:{storage.array_dtype}", SHARED


class View(NamedTuple):
    """A tensor inside a named array."""

    name: ArrayName
    offset: int = 0
    shape: tuple[int, ...] | None = None
    """None selects the whole array."""

    def get_array(self, arrays: ArrayTable, launcher: Launcher) -> Array:
        array = arrays[self.name]
        if self.shape is None or self.shape == array.shape:
            return array
        return launcher.view_range(array, self.offset, self.shape)


@dataclass(frozen=True)
class Launch:
    kernel: TileKernel | ScalarKernel
    source: KernelSource
    warp_count: int
    tensors: Sequence[ArrayName]
    """The inputs before the layout table."""
    layout: Array
    tables: Sequence[ArrayName]
    outputs: Sequence[ArrayName]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[DType]

    def list_array_names(self) -> list[ArrayName]:
        return [*self.tensors, *self.outputs]

    def execute_step(self, arrays: ArrayTable, launcher: Launcher) -> None:
        get_input = arrays.__getitem__
        inputs = [*map(get_input, self.tensors), self.layout, *map(get_input, self.tables)]
        results = launcher.launch_kernel(
            self.source, self.warp_count, inputs, self.shapes, self.dtypes
        )
        arrays.update(zip(self.outputs, results, strict=True))


@dataclass(frozen=True)
class ExternCallStep:
    """One array operation on the stacked tensors of parameters with the same `lengths`."""

    function: StageFunction
    lengths: tuple[int, ...]
    operands: dict[Node, list[View]]
    """The parts of each stack, along its first axis."""
    outputs: Sequence[ArrayName]
    shapes: Sequence[tuple[int, ...]]
    dtype: DType

    def list_array_names(self) -> list[ArrayName]:
        return [*(view.name for views in self.operands.values() for view in views), *self.outputs]

    def execute_step(self, arrays: ArrayTable, launcher: Launcher) -> None:
        operands = {
            node: concatenate_views(views, arrays, launcher)
            for node, views in self.operands.items()
        }
        results = self.function(operands, self.lengths)
        is_decomposition = self.function.function.exports[0].op in LAPACK_OPS
        converted = launcher.convert_results(results, self.shapes, self.dtype, is_decomposition)
        arrays.update(zip(self.outputs, converted, strict=True))


@dataclass(frozen=True)
class Concatenation:
    parts: Sequence[View]
    output: ArrayName

    def list_array_names(self) -> list[ArrayName]:
        return [*(view.name for view in self.parts), self.output]

    def execute_step(self, arrays: ArrayTable, launcher: Launcher) -> None:
        arrays[self.output] = concatenate_views(self.parts, arrays, launcher)


@dataclass(frozen=True)
class Scatter:
    """Overwrites each of `targets` with its entry of a stack."""

    stack: ArrayName
    targets: Sequence[ArrayName]

    def list_array_names(self) -> list[ArrayName]:
        return [self.stack]

    def execute_step(self, arrays: ArrayTable, launcher: Launcher) -> None:
        for name, entry in zip(self.targets, arrays[self.stack], strict=True):
            arrays[name][...] = entry.reshape(arrays[name].shape)


@dataclass(frozen=True)
class Release:
    """Drops temporaries after their last use, so that an eager library reuses their memory."""

    names: Sequence[ArrayName]

    def list_array_names(self) -> list[ArrayName]:
        return []

    def execute_step(self, arrays: ArrayTable, launcher: Launcher) -> None:
        for name in self.names:
            del arrays[name]


type Step = Launch | ExternCallStep | Concatenation | Scatter | Release


def concatenate_views(views: Sequence[View], arrays: ArrayTable, launcher: Launcher) -> Array:
    parts = [view.get_array(arrays, launcher) for view in views]
    return parts[0] if len(parts) == 1 else launcher.concatenate_arrays(parts)


def merge_views(views: Sequence[View]) -> list[View]:
    """Return views with the same concatenation, of which no two are adjacent in one array."""
    merged = list(views[:1])
    for view in views[1:]:
        name, offset, shape = merged[-1]
        assert shape and view.shape
        if view.name == name and view.offset == offset + math.prod(shape):
            merged[-1] = View(name, offset, (shape[0] + view.shape[0], *shape[1:]))
        else:
            merged.append(view)
    return merged

"""Describes which part of a tensor this rank holds, and converts between DTensors and shards."""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from optdsl.arrays.protocol import Array, is_dtensor
from optdsl.diagnostics.errors import Error
from optdsl.ir.storage_format import Storage, StorageFormat


class Split(NamedTuple):
    """The division of one axis among the ranks of one mesh dimension, as by `torch.chunk`."""

    mesh_dimension: int
    axis: int
    length: int
    """The length of the axis after the earlier splits."""
    rank_count: int
    rank: int

    @property
    def chunk_length(self) -> int:
        return -(-self.length // self.rank_count)

    @property
    def start(self) -> int:
        return min(self.rank * self.chunk_length, self.length)

    @property
    def local_length(self) -> int:
        return min(self.chunk_length, self.length - self.start)

    def select_chunk(self, tensor: Array) -> Array:
        return tensor.narrow(self.axis, self.start, self.local_length)


@dataclass(frozen=True)
class Sharding:
    """The global shape of a tensor, and its placements. A plain tensor has no mesh."""

    shape: tuple[int, ...]
    mesh: Any = None
    placements: tuple[Any, ...] = ()

    @functools.cached_property
    def splits(self) -> tuple[Split, ...]:
        """The splits in the order in which they apply. One over a single rank is omitted."""
        shards = [(index, x) for index, x in enumerate(self.placements) if not x.is_replicate()]
        # FSDP marks its placement as strided if it divides a shard of tensor parallelism.
        shards.sort(key=lambda shard: hasattr(shard[1], "split_factor"))
        lengths, shard_counts, splits = list(self.shape), [1] * len(self.shape), []
        for dimension, placement in shards:
            axis = placement.dim
            if getattr(placement, "split_factor", shard_counts[axis]) != shard_counts[axis]:
                raise Error(
                    f"a DTensor of shape {self.shape} has the placements {self.placements};"
                    " expected each rank to hold consecutive indices of each axis"
                )
            rank_count, rank = self.mesh.size(dimension), self.mesh.get_local_rank(dimension)
            split = Split(dimension, axis, lengths[axis], rank_count, rank)
            lengths[axis], shard_counts[axis] = split.local_length, shard_counts[axis] * rank_count
            splits.append(split)
        return tuple(split for split in splits if split.rank_count > 1)

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        return frozenset(split.axis for split in self.splits)

    @property
    def shard_count(self) -> int:
        return math.prod(split.rank_count for split in self.splits)

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        lengths = dict(enumerate(self.shape)) | {x.axis: x.local_length for x in self.splits}
        return tuple(lengths.values())

    def align_shape(self, shape: tuple[int, ...]) -> Sharding:
        """Return the sharding that divides `shape` on the axes whose lengths equal this one's."""
        equal_axes = [
            axis for axis, x in enumerate(shape[: len(self.shape)]) if x == self.shape[axis]
        ]
        return self._keep_axes(shape, equal_axes)

    def replicate(self) -> Sharding:
        return self._keep_axes(self.shape, [])

    def apply_storage(self, storage: Storage) -> Sharding:
        """Return the sharding of the array that stores this tensor.

        Quantized blocks are sharded only if every rank holds the same whole number of them.
        """
        if not isinstance(storage, StorageFormat):
            return self
        is_aligned = (
            self.axes <= {0}
            and math.prod(self.shape[:1]) % self.shard_count == 0
            and math.prod(self.shape) % (self.shard_count * storage.block_size) == 0
        )
        return self._keep_axes(storage.get_array_shape(self.shape), [0] * is_aligned)

    def select_shard(self, whole: Array) -> Array:
        """Return a view of this rank's part of the tensor."""
        return functools.reduce(lambda part, split: split.select_chunk(part), self.splits, whole)

    def make_indices(self, device: torch.device) -> Array:
        """Return the row-major index in the whole tensor of each element of the shard."""
        indices = torch.zeros((), dtype=torch.int32, device=device)
        for axis, length in enumerate(self.local_shape):
            start = sum(split.start for split in self.splits if split.axis == axis)
            axis_indices = torch.arange(start, start + length, dtype=torch.int32, device=device)
            indices = indices[..., None] * self.shape[axis] + axis_indices
        return indices

    def matches_tensor(self, tensor: Array) -> bool:
        if not is_dtensor(tensor):
            return self.mesh is None
        return bool(tensor.placements == self.placements and tensor.device_mesh == self.mesh)

    def unwrap_tensor(self, tensor: Array) -> Array:
        """Return this rank's part of a tensor. A DTensor with other placements is communicated."""
        if not is_dtensor(tensor):
            return self.select_shard(tensor)
        if self.matches_tensor(tensor):
            if (shard := tensor.to_local()).shape != self.local_shape:
                raise Error(
                    f"a DTensor of shape {self.shape} has a shard of shape {tuple(shard.shape)};"
                    f" expected {self.local_shape} for the placements {self.placements}"
                )
            return shard
        if tensor.device_mesh == self.mesh:
            return tensor.redistribute(placements=self.placements).to_local()
        return self.select_shard(tensor.full_tensor())

    def wrap_shard(self, shard: Array) -> Array:
        """Return the DTensor that shares the memory of a contiguous `shard`, if there is a mesh."""
        if self.mesh is None:
            return shard
        strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return _get_dtensor_module().DTensor.from_local(
            shard, self.mesh, self.placements, shape=torch.Size(self.shape), stride=strides
        )

    def _keep_axes(self, shape: tuple[int, ...], axes: list[int]) -> Sharding:
        placements = tuple(
            x if getattr(x, "dim", None) in axes else _get_dtensor_module().Replicate()
            for x in self.placements
        )
        return Sharding(shape, self.mesh, placements)


def get_sharding(tensor: Array) -> Sharding:
    """Return the sharding of `tensor`. A pending reduction counts as completed."""
    shape = tuple(tensor.shape)
    if not is_dtensor(tensor):
        return Sharding(shape)
    return Sharding(shape, tensor.device_mesh, tensor.placements).align_shape(shape)


def _get_dtensor_module() -> Any:
    """Only a program with DTensors needs this module, and has imported it."""
    return sys.modules["torch.distributed.tensor"]

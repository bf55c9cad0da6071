"""The `torch` backend's runner.

Counters and scalar states stay on the host, where NumPy runs the prologue in float64. So the device
needs no float64, and a branch on the step is skipped without waiting for the device.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands, ParameterGroup
from optdsl.backends.python.numpy_runner import NumpyRunner
from optdsl.backends.torch.collectives import Task, run_tasks, stack_scalars
from optdsl.backends.torch.operations import compile_update
from optdsl.backends.torch.sharding import Sharding, get_sharding
from optdsl.backends.torch.update import ParameterUpdate
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op

MAX_BATCH_SIZE = 2**26
"""The number of elements, on one rank, of the parameters that share a collective."""


class TorchRunner(NumpyRunner):
    name = "torch"

    def __init__(self, groups: Sequence[ParameterGroup]) -> None:
        super().__init__(groups)
        self._updates = list(map(compile_update, self._modules))
        self._random_keys = [
            [torch.from_numpy(key.view(np.int32)) for key in keys] for keys in self._random_keys
        ]

    def run_update(self, operands: Operands) -> None:
        vectors = {key: vector.cpu().numpy() for key, vector in operands.scalars.items()}
        operands.scalars = dict(vectors)
        # Unlike `torch.autocast`, the guard covers all devices.
        with np.errstate(all="ignore"), torch.no_grad(), torch._C._DisableAutocast():
            scalar_columns = self.run_prologues(operands)
            batches = _make_batches(self._create_tasks(operands, scalar_columns))
            rows = iter(run_tasks(batches, self._sites))
            results = [[next(rows) for _ in group.names] for group in self._groups]
            self._read_scalar_outputs(results, scalar_columns)
            self.store_results(operands, [list(map(tuple, rows)) for rows in results])
        operands.scalars = {
            key: torch.as_tensor(x, device="cpu") for key, x in operands.scalars.items()
        }

    def _get_host_scalars(
        self, scalar_columns: list[list[Sequence[Array]]], group_index: int, row: int
    ) -> dict[Node, Any]:
        nodes = (node for node in self._modules[group_index].update.inputs if not node.is_tensor)
        return {node: x[row] for node, x in zip(nodes, scalar_columns[group_index], strict=True)}

    def _create_tasks(
        self, operands: Operands, scalar_columns: list[list[Sequence[Array]]]
    ) -> Iterator[tuple[Task[list[Array]], int]]:
        """Yield each parameter's update, and the number of elements that it holds on this rank."""
        shared_scalars: dict[Any, Any] = {}
        for index, (group, compiled) in enumerate(zip(self._groups, self._updates, strict=True)):
            for row, shape in enumerate(group.shapes):
                arrays = {key: column[row] for key, column in operands.tensors[index].items()}
                sharding, device = _locate_parameter(arrays, shape)
                update = ParameterUpdate(
                    compiled,
                    sharding,
                    device,
                    arrays,
                    self._get_host_scalars(scalar_columns, index, row),
                    self._random_keys[index][row],
                    shared_scalars,
                )
                placements = compiled.get_placements(sharding).values()
                is_gathered = sharding.mesh is None or any(x.is_whole for x in placements)
                shard_count = 1 if is_gathered else sharding.shard_count
                yield update.run_operations(), math.prod(shape) // shard_count

    def _read_scalar_outputs(
        self, results: list[list[list[Array]]], scalar_columns: list[list[Sequence[Array]]]
    ) -> None:
        """Replace the device's scalars in `results` by the values to store, with one transfer."""
        entries = [
            (group_index, row, column, output.target)
            for group_index, module in enumerate(self._modules)
            for column, output in enumerate(module.update.outputs)
            if not output.target.is_tensor
            for row in range(len(results[group_index]))
        ]
        scalars = [results[group_index][row][column] for group_index, row, column, _ in entries]
        values = stack_scalars(scalars).tolist() if scalars else []
        for (group_index, row, column, target), value in zip(entries, values, strict=True):
            if target.op is Op.COUNT:
                value += self._get_host_scalars(scalar_columns, group_index, row)[target]
            assert target.storage
            results[group_index][row][column] = np.array(value).astype(target.storage.array_dtype)


def _locate_parameter(
    arrays: Mapping[str, Array], shape: tuple[int, ...]
) -> tuple[Sharding, torch.device]:
    """Return the parameter's sharding and device. A program may have no leaf `param`."""
    candidates = [arrays[key] for key in (str(Op.PARAM), str(Op.GRAD)) if key in arrays]
    for array in [*candidates, *arrays.values()]:
        if array.shape == shape:
            return get_sharding(array), array.device
    return Sharding(shape), next((x.device for x in arrays.values()), torch.device("cpu"))


def _make_batches[T](sized_tasks: Iterator[tuple[T, int]]) -> list[list[T]]:
    batches: list[list[T]] = [[]]
    batch_size = 0
    for task, size in sized_tasks:
        if batch_size + size > MAX_BATCH_SIZE:
            batches.append([])
            batch_size = 0
        batches[-1].append(task)
        batch_size += size
    return batches

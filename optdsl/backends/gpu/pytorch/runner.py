"""The `cuda` backend's runner for PyTorch's tensors, which it updates in place."""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optdsl.arrays.protocol import Array, is_dtensor
from optdsl.arrays.torch_adapter import move_tensor
from optdsl.backends.base import OperandPath, Operands, ParameterGroup, RecordedStep, RecordedTrees
from optdsl.backends.gpu.pytorch import launcher as torch_launcher
from optdsl.backends.gpu.runner import GpuRunner
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.ops import Op
from optdsl.ir.plan import ExternCall, Stage

_GET_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


class TorchCudaRunner:
    """Moves new states to the parameters' device, and copies what the kernels cannot address."""

    def __init__(self, groups: Sequence[ParameterGroup], checks_kernels: bool) -> None:
        self._groups, self._device = groups, torch_launcher.get_current_device()
        self._get_runner = functools.cache(
            lambda device: GpuRunner(groups, torch_launcher.get_launcher(device), checks_kernels)
        )
        self._runner = self._get_runner(self._device)
        self._has_extern_calls = any(
            isinstance(stage, ExternCall) for group in groups for stage in group.plan.stages
        )

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        return self._runner.precompute_constants(arguments)

    def count_launches(self, group_index: int, stage: Stage) -> Mapping[str, int | None]:
        return self._runner.count_launches(group_index, stage)

    def run_update(self, operands: Operands) -> None:
        device = self._locate_parameters(operands.tensors[0])
        staged = replace(
            operands,
            tensors=[
                {key: _stage_tensors(rows, device) for key, rows in tensors.items()}
                for tensors in operands.tensors
            ],
            scalars={key: _stage_tensors([x], device)[0] for key, x in operands.scalars.items()},
            constants=[table.to(device) for table in operands.constants],
        )
        self._run_kernels(staged, device)
        groups = zip(self._groups, operands.tensors, staged.tensors, strict=True)
        for group, tensors, results in groups:
            for key in group.output_keys:
                if key in group.written_state_labels:
                    tensors[key] = results[key]
                elif results[key] is not tensors[key]:
                    for target, result in zip(tensors[key], results[key], strict=True):
                        target.detach().copy_(result)
        operands.scalars = staged.scalars

    def record_step(self, recorded: RecordedTrees) -> RecordedStep:
        if any(group.write_only_nodes for group in self._groups):
            raise UnavailableError("the fast path serves only updates in place")
        run_kernels = functools.partial(self._run_kernels, device=self._device)
        return _RecordedCudaStep(recorded, self._device, run_kernels)

    def _run_kernels(self, operands: Operands, device: torch.device) -> None:
        run_update = self._get_runner(device).run_update
        if not self._has_extern_calls:
            return run_update(operands)
        with torch.no_grad(), device, torch.autocast(device.type, enabled=False):
            return run_update(operands)

    def _locate_parameters(self, tensors: Mapping[str, list[Tensor]]) -> torch.device:
        """The model may have moved to another GPU since the runner was created."""
        for key in filter(tensors.__contains__, map(str, (Op.PARAM, Op.GRAD, Op.RESULT))):
            tensor = tensors[key][0]
            if is_dtensor(tensor) or tensor.device.type != self._device.type:
                kind = "a DTensor" if is_dtensor(tensor) else f"on `{tensor.device}`"
                raise UnavailableError(
                    f"the `cuda` backend needs plain CUDA tensors, but a parameter is {kind};"
                    ' use backend="auto" or "torch"'
                )
            return tensor.device
        return self._device


def _is_addressable(tensors: Sequence[Tensor], device: torch.device) -> bool:
    """Return whether all of `tensors` are plain, contiguous and on `device`."""
    return (
        _PLAIN_TYPES.issuperset(map(type, tensors))
        and set(map(Tensor.get_device, tensors)) == {-1 if device.index is None else device.index}
        and all(map(Tensor.is_contiguous, tensors))
    )


def _stage_tensors(tensors: list[Array], device: torch.device) -> list[Tensor]:
    """Return `tensors` itself if the kernels can address them."""
    if _is_addressable(tensors, device):
        return tensors
    whole_tensors = (x.full_tensor() if is_dtensor(x) else x for x in tensors)
    return [move_tensor(x.detach(), device).contiguous() for x in whole_tensors]


class _Column:
    """The tensors at some paths that differ in one key, such as one state of each parameter."""

    def __init__(self, paths: Sequence[OperandPath], trees: Sequence[Any], is_state: bool) -> None:
        levels = list(zip(*paths, strict=False))
        depth = next((i for i, keys in enumerate(levels) if len(set(keys)) > 1), len(levels) - 1)
        self._prefix, self._keys, self._suffix = (
            paths[0][:depth],
            levels[depth],
            paths[0][depth + 1 :],
        )
        if list(paths) != [(*self._prefix, key, *self._suffix) for key in self._keys]:
            raise UnavailableError("the fast path serves only flat trees")
        tensors = self._gather_tensors(trees)
        self._signatures = list(map(_GET_SHAPE_AND_DTYPE, tensors))
        self._is_state = is_state
        self._checked_states: list[weakref.ref[Tensor]] = []
        """Weak references, so that offloading or resetting a state frees its memory."""
        self._checked_addresses: list[int] = []

    def _gather_tensors(self, trees: Sequence[Any]) -> list[Any]:
        values = map(
            functools.reduce(operator.getitem, self._prefix, trees).__getitem__, self._keys
        )
        for key in self._suffix:
            values = map(operator.itemgetter(key), values)
        return list(values)

    def find_tensors(self, trees: Sequence[Any], device: torch.device) -> list[Tensor]:
        """Raises `LookupError` unless the kernels can run on the tensors as recorded."""
        tensors = self._gather_tensors(trees)
        if (
            self._checked_states
            and all(map(operator.is_, tensors, map(operator.call, self._checked_states)))
            and list(map(Tensor.data_ptr, tensors)) == self._checked_addresses
        ):
            return tensors
        signatures = map(_GET_SHAPE_AND_DTYPE, tensors)
        if not _is_addressable(tensors, device) or list(signatures) != self._signatures:
            raise LookupError
        if self._is_state:
            self._checked_states = list(map(weakref.ref, tensors))
            self._checked_addresses = list(map(Tensor.data_ptr, tensors))
        return tensors


class _RecordedCudaStep:
    is_atomic = False

    def __init__(
        self, recorded: RecordedTrees, device: torch.device, run_kernels: Callable[[Operands], None]
    ) -> None:
        trees, self._device, self._run_kernels = recorded.trees, device, run_kernels
        self._columns = [
            {
                key: _Column(paths, trees, key.startswith(f"{Op.STATE}:"))
                for key, paths in group.items()
                if key != str(Op.RESULT)
            }
            for group in recorded.tensors
        ]
        self._vector_paths = recorded.scalars
        operand_paths = {path for group in recorded.tensors for x in group.values() for path in x}
        if not operand_paths.issuperset(recorded.checked_paths) or not all(
            type(trees[index]) is dict for index in recorded.complete_trees
        ):
            raise UnavailableError("the fast path serves only flat trees of operands")
        self._absent_keys = {
            index: [key for key in trees[index] if (index, key) not in operand_paths]
            for index in recorded.complete_trees
        }
        self._lengths = {index: len(trees[index]) for index in recorded.complete_trees}
        self._vectors = {
            key: _Column([path], trees, False) for key, path in recorded.scalars.items()
        }
        if not self.find_arrays(list(trees), lambda arrays: None):
            raise UnavailableError("the kernels need a copy of a tensor")

    def find_arrays(self, trees: list[Any], evaluate: Callable[[list[Array]], None]) -> list[Array]:
        """Return the trees, their tensors by group and their vectors, as one opaque list."""
        device = self._device
        with suppress(LookupError, TypeError, AttributeError, RuntimeError):
            for index, keys in self._absent_keys.items():
                tree = trees[index]
                if len(tree) != self._lengths[index] or any(tree[key] is not None for key in keys):
                    return []
            tensors = [
                {key: column.find_tensors(trees, device) for key, column in columns.items()}
                for columns in self._columns
            ]
            vectors = {key: x.find_tensors(trees, device)[0] for key, x in self._vectors.items()}
            return [trees, tensors, vectors]
        return []

    def try_run_step(
        self,
        arrays: list[Array],
        constants: Sequence[Array],
        step_inputs: Sequence[Mapping[str, Any]],
        commit: Callable[[], object],
    ) -> bool:
        trees, tensors, vectors = arrays
        self._run_kernels(
            Operands(tensors, vectors, list(map(dict, step_inputs)), constants, False)
        )
        for key, (*parent_path, label) in self._vector_paths.items():
            functools.reduce(operator.getitem, parent_path, trees)[label] = vectors[key]
        commit()
        return True

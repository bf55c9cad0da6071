"""Evaluates one parameter's update with PyTorch, and writes the results in place."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from optdsl.arrays.protocol import Array
from optdsl.arrays.torch_adapter import move_tensor
from optdsl.backends.torch.collectives import Contribution, GatherRequest, Task, gather_shards
from optdsl.backends.torch.operations import CompiledUpdate, Operation, call_codec
from optdsl.backends.torch.sharding import Sharding
from optdsl.ir.nodes import Node, Output
from optdsl.ir.ops import REDUCTION_COMBINERS, RESULT_COUNT, VIEW_OPS, Op, OpKind
from optdsl.ir.predicates import is_satisfiable
from optdsl.ir.storage_format import StorageFormat

_ALIASING_OPS = (*VIEW_OPS, Op.SLICE, Op.BROADCAST)
_REDUCERS: Mapping[Op, Any] = {Op.SUM: torch.sum, Op.AMAX: torch.amax, Op.AMIN: torch.amin}


class ParameterUpdate:
    """One step of one parameter. A host scalar is a Python number; other values are tensors."""

    def __init__(
        self,
        compiled: CompiledUpdate,
        sharding: Sharding,
        device: torch.device,
        arrays: Mapping[str, Array],
        host_scalars: Mapping[Node, Any],
        random_key: Array,
        shared_scalars: dict[Any, Any],
    ) -> None:
        """`arrays` has the tensors by leaf key. All parameters of a step use `shared_scalars`."""
        self._compiled, self._device, self._arrays = compiled, device, arrays
        self._random_key, self._shared_scalars = random_key, shared_scalars
        self._placements = compiled.get_placements(sharding)
        self._dtype = getattr(torch, compiled.module.program.compute_dtype)
        self._numbers = {**compiled.constants, **host_scalars}
        self._outcomes = {node: x for node, x in host_scalars.items() if node.type.is_boolean}
        self._shards: dict[Node, Array] = {}
        """The device's scalars, and the tensors in their aligned sharding."""
        self._whole_tensors: dict[Node, Array] = {}
        self._factors: dict[tuple[Op, tuple[Node, ...]], Any] = {}

    def run_operations(self) -> Task[list[Array]]:
        """Return the array that holds each tensor output, and the value of each scalar one."""
        shards, numbers = self._shards, self._numbers
        for operation in self._compiled.operations:
            node, function, is_elementwise, operands, predicate, dead_nodes = operation
            if predicate and not is_satisfiable(self._outcomes, predicate):
                pass
            elif function and is_elementwise and not self._placements[node].is_whole:
                # Most nodes take this path, which creates no generator for an operand in memory.
                arguments = []
                for operand, is_number in operands:
                    value = (numbers if is_number else shards).get(operand)
                    if value is None:
                        value = yield from self._read_value(operand, is_whole=False)
                    arguments.append(value)
                shards[node] = function((), None, None, *arguments)
                del arguments, value
            else:
                yield from self._run_operation(operation)
            for dead_node in dead_nodes:
                shards.pop(dead_node, None)
                self._whole_tensors.pop(dead_node, None)
        # Every value is computed before the first write, because a value may be a view of a target.
        outputs, values = self._compiled.module.update.outputs, []
        for output in outputs:
            values.append((yield from self._compute_stored_value(output)))
        results = list(map(self._store_value, outputs, values))
        for tensors in (self._shards, self._whole_tensors, self._factors):
            tensors.clear()
        return results

    def _run_operation(self, operation: Operation) -> Task[None]:
        node, function = operation.node, operation.function
        is_whole = node.is_tensor and self._placements[node].is_whole
        if function is None:
            value = yield from self._reduce_globally(node)
        elif (selected := self._select_branch(node)) is not node:
            value = yield from self._read_value(selected, is_whole)
        elif node.op.kind is OpKind.REDUCTION:
            value = yield from self._reduce_tensor(operation)
        else:
            operands = []
            for operand, is_number in operation.operands:
                if is_number:
                    operands.append(self._numbers[operand])
                else:
                    operands.append((yield from self._read_value(operand, is_whole)))
            value = self._call_function(node, function, operands)
        self._keep_value(node, value)
        if node in self._compiled.host_conditions:
            self._outcomes[node] = bool(value)

    def _select_branch(self, node: Node) -> Node:
        """Return the side that `node` takes if the host knows it, and otherwise `node`."""
        if node.is_branch and (outcome := self._outcomes.get(node.operands[0])) is not None:
            return node.operands[1 if outcome else 2]
        return node

    def _call_function(self, node: Node, function: Any, operands: list[Array]) -> Array:
        if not node.is_tensor:
            # The results of a global reduction are equal for many parameters. Storing `operands`
            # keeps their ids from being reused.
            key = (function, *(id(x) if torch.is_tensor(x) else repr(x) for x in operands))
            if key not in self._shared_scalars:
                self._shared_scalars[key] = function((), None, None, *operands), operands
            return self._shared_scalars[key][0]
        if (call := (node.op, node.operands)) not in self._factors:
            sharding, kind = self._placements[node].computed, node.op.kind
            indices = sharding.make_indices(self._device) if kind is OpKind.INDEXED else None
            with self._device if kind is OpKind.EXTERN else nullcontext():
                value = function(sharding.local_shape, indices, self._random_key, *operands)
            if node.op not in RESULT_COUNT:
                return value
            self._factors = {call: value}
        return self._factors[call][node.result_index]

    def _reduce_tensor(self, operation: Operation) -> Task[Array]:
        node, function = operation.node, operation.function
        assert function
        (operand,) = node.operands
        placement = self._placements[operand]
        is_whole = placement.is_whole and placement.is_needed_whole
        tensor = yield from self._read_value(operand, is_whole)
        sharding = placement.computed if is_whole else placement.aligned
        if not tensor.numel():
            shape = [
                1 if node.axis in (None, x) else length for x, length in enumerate(tensor.shape)
            ]
            tensor = tensor.new_full(shape, REDUCTION_COMBINERS[node.op][1])
        value = function((), None, None, tensor)
        for split in (split for split in sharding.splits if node.axis in (None, split.axis)):
            parts = yield GatherRequest(sharding.mesh.get_group(split.mesh_dimension), value)
            value = _REDUCERS[node.op](parts, 0)
        # A parameter's axis of length 1 may be sharded too.
        for split in self._placements[node].computed.splits if node.is_tensor else ():
            value = split.select_chunk(value) if split.axis == node.axis else value
        return value

    def _reduce_globally(self, node: Node) -> Task[Array]:
        scalar = yield from self._read_value(node.operands[0], is_whole=False)
        # All parameters wait here, so each drops the float32 copies of its stored tensors.
        for leaf in self._compiled.module.update.inputs:
            self._shards.pop(leaf, None)
        total = yield Contribution(node.label, scalar)
        return total.to(self._device, self._dtype)

    def _read_value(self, node: Node, is_whole: bool) -> Task[Array]:
        """Return a scalar on the device, or a tensor, either whole or as its aligned shard."""
        if (number := self._numbers.get(node)) is not None:
            return self._convert_number(number, node.type.is_boolean)
        if node not in self._shards and node not in self._whole_tensors:
            self._keep_value(node, self._load_leaf(node))
        if not node.is_tensor or (not is_whole and node in self._shards):
            return self._shards[node]
        sharding = self._placements[node].aligned
        if node not in self._whole_tensors:
            self._whole_tensors[node] = yield from gather_shards(self._shards[node], sharding)
        whole = self._whole_tensors[node]
        return whole if is_whole else sharding.select_shard(whole)

    def _convert_number(self, number: Any, is_boolean: bool) -> Array:
        dtype = torch.bool if is_boolean else self._dtype
        if (key := (repr(number), dtype, self._device)) not in self._shared_scalars:
            # PyTorch rejects a number that overflows the dtype.
            rounded = float(np.float32(number)) if dtype is torch.float32 else number
            self._shared_scalars[key] = torch.full((), rounded, dtype=dtype, device=self._device)
        return self._shared_scalars[key]

    def _keep_value(self, node: Node, value: Array) -> None:
        placement = self._placements.get(node)
        if not placement or not placement.is_whole or not placement.aligned.splits:
            self._shards[node] = value
        elif placement.is_needed_whole:
            self._whole_tensors[node] = value
        else:
            self._shards[node] = placement.aligned.select_shard(value).clone()

    def _load_leaf(self, leaf: Node) -> Array:
        placement = self._placements[leaf]
        array = move_tensor(placement.stored.unwrap_tensor(self._arrays[leaf.key]), self._device)
        if isinstance(leaf.storage, StorageFormat):
            array = call_codec(leaf.storage.decoder, array, placement.computed.local_shape)
        return array if array.dtype is self._dtype else array.to(self._dtype)

    def _compute_stored_value(self, output: Output) -> Task[Array]:
        """Return the value in the form that its target stores, or None if it has not changed."""
        target, node = output.target, output.value
        if not target.is_tensor:
            return (yield from self._read_value(node, is_whole=False))
        source = node
        while (selected := self._select_branch(source)) is not source:
            source = selected
        if source is target:
            return None
        value = yield from self._read_value(node, self._placements[target].is_whole)
        if isinstance(target.storage, StorageFormat):
            return call_codec(target.storage.encoder, value)
        may_alias = source.op.kind is OpKind.LEAF or source.op in _ALIASING_OPS
        return value.clone() if may_alias else value

    def _store_value(self, output: Output, value: Array) -> Array:
        """Write a tensor output in place if possible, and return its array."""
        target = output.target
        if not target.is_tensor:
            return value
        assert target.storage
        array, sharding = self._arrays[target.key], self._placements[target].stored
        if target.op is Op.PARAM or self._is_writable(array, sharding):
            if value is not None:
                sharding.unwrap_tensor(array).copy_(value)
            return array
        dtype = getattr(torch, target.storage.array_dtype)
        shard = torch.empty(sharding.local_shape, dtype=dtype, device=self._device)
        if value is None:
            value = move_tensor(sharding.unwrap_tensor(array), self._device)
        return sharding.wrap_shard(shard.copy_(value))

    def _is_writable(self, array: Array, sharding: Sharding) -> bool:
        """A new state is a broadcast value, and a loaded one may be whole or on another device."""
        is_local = sharding.matches_tensor(array) and array.device == self._device
        return is_local and 0 not in array.stride()

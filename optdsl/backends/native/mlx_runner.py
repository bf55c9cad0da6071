"""The `native` backend's runner for MLX arrays, which runs the kernels as an MLX primitive."""

import copy
import ctypes
import math
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from optdsl.arrays.protocol import Array, TraceKind
from optdsl.backends.base import Operands, ParameterGroup, RecordedStep, RecordedTrees
from optdsl.backends.native.argument_layout import get_argument_layout
from optdsl.backends.native.buffer_resolver import create_resolver_state
from optdsl.backends.native.fast_path.tree_guard import ArrayInspector, TreeGuard
from optdsl.backends.native.launch_tables import OperandUse, get_row_addresses
from optdsl.backends.native.mlx_binding import MlxBinding, select_operands
from optdsl.backends.native.primitive import EvaluationMode, create_handles, load_primitive
from optdsl.backends.native.step import build_libraries
from optdsl.backends.segments import assign_segments, split_groups
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.ops import Op
from optdsl.ir.plan import Stage, order_global_reductions

# Copying this many bytes is faster than preparing their donation.
_MAX_COPIED_BYTES = 1 << 18
# The references to an unshared array: its tree, and the lists `arrays`, `inputs` and `results`.
_UNSHARED_REFERENCE_COUNT = 4


class NativeMlxRunner:
    def __init__(self, groups: Sequence[ParameterGroup], trace: TraceKind) -> None:
        load_primitive()
        build_libraries(groups)
        self._layouts = [get_argument_layout(group.plan) for group in groups]
        self._groups = groups
        self._is_traced = trace is not TraceKind.EAGER
        # A global reduction needs every gradient at once. An eager step already has them all.
        is_split = self._is_traced and not order_global_reductions(group.plan for group in groups)
        sizes = {
            index: math.prod(shape)
            for group in groups
            for index, shape in zip(group.indices, group.shapes, strict=True)
        }
        packs = [[group.indices[row] for row in pack] for group in groups for pack in group.packs]
        segments = assign_segments(sizes, packs) if is_split else dict.fromkeys(sizes, 0)
        offsets = [0, *accumulate(len(layout.argument_nodes) for layout in self._layouts)]
        self._bindings = [
            MlxBinding(subsets, offsets) for subsets in reversed(split_groups(groups, segments))
        ]

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        """Return the bits of all float64 arguments, because MLX cannot save a float64 array."""
        pairs = zip(self._layouts, arguments, strict=True)
        values = [
            value for layout, group_values in pairs for value in layout.list_arguments(group_values)
        ]
        return [mx.array(np.array(values or [0], np.float64).view(np.uint32))]

    def count_launches(self, group_index: int, stage: Stage) -> Mapping[str, int | None]:
        return self._bindings[0].step.count_launches(group_index, stage)

    def set_random_keys(self, keys: Sequence[Sequence[tuple[int, int]]]) -> None:
        assert not self._is_traced, "a compiled graph would see the new keys"
        self._bindings[0].step.set_random_keys(keys)

    def run_update(self, operands: Operands) -> None:
        """Each node passes the vectors to the next, so MLX runs them in backward-pass order."""
        for tensors, group in zip(operands.tensors, self._groups, strict=True):
            tensors.update({node.key: [None] * group.row_count for node in group.write_only_nodes})
        for binding in self._bindings:
            inputs = select_operands(binding.inputs, operands.tensors, operands.scalars)
            inputs += binding.list_scalars(operands.constants, operands.step_inputs)
            program = binding.get_program(inputs, operands.process_group)
            results = create_handles(len(binding.outputs))
            if self._is_traced:
                program.compute_outputs(inputs, results, EvaluationMode.LAZY)
            else:
                # Gradients that are still being computed hold the parameters.
                mx.eval(inputs)
                if operands.is_donated and binding.output_bytes > _MAX_COPIED_BYTES:
                    # The caller may still hold the old objects, whose values must not change.
                    for index, input_index in enumerate(binding.updated_indices):
                        inputs[input_index] = results[index] = copy.copy(inputs[input_index])
                    operands.evaluate_results = partial(_donate_inputs, binding, inputs, results)
                else:
                    program.compute_outputs(inputs, results, EvaluationMode.COPYING)
            _store_results(binding, results, operands)

    def record_step(self, recorded: RecordedTrees) -> RecordedStep:
        if self._is_traced:
            raise UnavailableError("a traced step has no fast path, because MLX replays its graph")
        return _RecordedMlxStep(self._bindings[0], recorded)


def _donate_inputs(
    binding: MlxBinding, inputs: list[mx.array], results: list[mx.array], operands: Operands
) -> bool:
    """Overwrite the inputs, which are already in the trees, unless a thread has read one."""
    program = binding.get_program(inputs)
    if not _has_other_threads():
        return program.compute_outputs(inputs, results, EvaluationMode.DONATING)
    _store_results(binding, [None] * len(results), operands)
    # A parameter's fourth reference is the caller's list of parameters. This gives a state one too.
    states = [
        x for x, out in zip(results, binding.outputs, strict=True) if out.key != str(Op.PARAM)
    ]
    if not binding.step.calls_python and program.compute_outputs(
        inputs, results, EvaluationMode.DONATING, _UNSHARED_REFERENCE_COUNT
    ):
        return True
    del states
    program.compute_outputs(inputs, results := create_handles(len(results)), EvaluationMode.COPYING)
    _store_results(binding, results, operands)
    return False


def _has_other_threads() -> bool:
    return threading.active_count() > 1


def _store_results(binding: MlxBinding, results: Sequence[Array], operands: Operands) -> None:
    for operand, result in zip(binding.outputs, results, strict=True):
        if operand.group_index is None:
            operands.scalars[operand.key] = result
            continue
        column = operands.tensors[operand.group_index][operand.key]
        for row in operand.rows:
            column[row] = result


class _RecordedMlxStep:
    """Assigns each result to the Python object of its input, unless that object is shared."""

    def __init__(self, binding: MlxBinding, recorded: RecordedTrees) -> None:
        self._binding, self.is_atomic = binding, not binding.step.calls_python
        inputs, outputs = (
            select_operands(operands, recorded.tensors, recorded.scalars)
            for operands in (binding.inputs, binding.outputs)
        )
        uses = {
            path: operand.use
            for path, operand in zip(
                inputs + outputs, binding.inputs + binding.outputs, strict=True
            )
        }
        # A `BufferRequest` for each use. The primitive finds the addresses itself.
        self._requests = np.array([(0, use, 0, 0) for use in OperandUse], np.int64)
        request_addresses = get_row_addresses(self._requests).tolist()
        self._resolver_state = create_resolver_state()
        guard = TreeGuard(
            binding.step.runtime,
            ctypes.addressof(self._resolver_state),
            ArrayInspector(load_primitive(), "od_inspect_mlx", mx.array),
            recorded,
            {path: request_addresses[use] for path, use in uses.items()},
            {path for path, use in uses.items() if use is OperandUse.UPDATED},
        )
        self.find_arrays = guard.find_arrays
        indices = {path: index for index, path in enumerate(guard.operand_paths)}
        self._select_inputs, self._select_outputs = (
            _create_selector([indices[path] for path in paths]) for paths in (inputs, outputs)
        )

    def try_run_step(
        self,
        arrays: list[Array],
        constants: Sequence[Array],
        step_inputs: Sequence[Mapping[str, Any]],
        commit: Callable[[], object],
    ) -> bool:
        binding = self._binding
        if not self.is_atomic and _has_other_threads():
            return False
        inputs = [*self._select_inputs(arrays), *binding.list_scalars(constants, step_inputs)]
        program, results = binding.get_program(inputs), [*self._select_outputs(arrays)]
        return program.compute_outputs(
            inputs, results, EvaluationMode.DONATING, _UNSHARED_REFERENCE_COUNT, commit
        )


def _create_selector(indices: list[int]) -> Callable[[list[Array]], Sequence[Array]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda arrays: [arrays[index] for index in indices]

"""Divides an optimizer's state among the ranks of an `mx.distributed` group.

A rank owns whole tensors, so reductions over one tensor and linear algebra need no communication.
Only global reductions and the updated parameters are sent. `Engine` validates a step and runs this
rank's part of it; `Sharding` keeps the ranks consistent.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import safetensors.numpy

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, ArrayAdapter, TraceKind
from optdsl.backends.registry import load_shape_pinner
from optdsl.compiler import STATUS_LABEL
from optdsl.diagnostics.errors import Error
from optdsl.ir.types import DType
from optdsl.runtime.compile_capture import CompileCapture
from optdsl.runtime.distributed.assignment import (
    RankAssignment,
    assign_ranks,
    check_assignments_match,
)
from optdsl.runtime.distributed.collectives import Communicator
from optdsl.runtime.distributed.consensus import Consensus
from optdsl.runtime.distributed.global_values import add_initial_values
from optdsl.runtime.distributed.partition import Partition, list_counter_labels
from optdsl.runtime.distributed.trace_order import TRACE_ORDER
from optdsl.runtime.executable import Donation, ExecutionMode
from optdsl.runtime.parameters import SpecializedParameter, collect_state_specs
from optdsl.runtime.schedules import get_step_count
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.specialization import Specialization
from optdsl.runtime.state import checkpoint
from optdsl.runtime.state.replicas import GLOBALS, read_global_values, write_global_values
from optdsl.runtime.state.tree import (
    SHARD_MARKER,
    STEP_COUNTERS,
    OptimizerState,
    convert_state_tree,
    unescape_name,
)
from optdsl.runtime.step_errors import MessagePart, NonFiniteError, StepFailure, report_failures
from optdsl.trees.flattened_tree import FlattenedTree

_SAFETENSORS_DTYPES = {
    "F64": DType.FLOAT64,
    "F32": DType.FLOAT32,
    "BF16": DType.BFLOAT16,
    "I32": DType.INT32,
    "U8": DType.UINT8,
}


class Sharding:
    def __init__(self, group: Any) -> None:
        self._communicator = Communicator(group)
        self.assignments: dict[str, RankAssignment] = {}
        """By parameter key. They depend on the order in which parameters have joined."""
        self._partitions = weakref.WeakKeyDictionary[Specialization, dict[object, Partition]]()
        self._loaded_keys: set[str] = set()
        """Loaded parameters without a gradient so far. All ranks keep them until assigned."""
        self._consensus = Consensus(self._communicator)
        # After a trace has raised, its arrays can outlive it in the previous optimizer's state.
        TRACE_ORDER.clear_steps()

    def report_errors(self) -> AbstractContextManager[None]:
        return self._consensus.report_errors()

    def run_empty_step(self, state: OptimizerState | None) -> None:
        """Check that no other rank has gradients either."""
        adapter = state.adapter if state else None
        steps = [state.tree["step"]] if state and adapter else []
        self._communicator.begin_step(steps if adapter and adapter.is_compile_trace(steps) else [])
        self._consensus.compare_empty_steps()
        if state and self._communicator.is_traced:
            self._finish_traced_step([], [], state, load_adapter("mlx").get_trace_kind())

    def is_true_on_any_rank(self, flag: bool) -> bool:
        return bool(self._communicator.all_reduce_max([flag], is_lazy=False)[0])

    def list_assigned_keys(self, state: OptimizerState) -> Collection[str]:
        return self.assignments.keys() if SHARD_MARKER in state.tree else ()

    def allocate_shard(
        self,
        parameters: Sequence[SpecializedParameter],
        state: OptimizerState,
        adapter: ArrayAdapter,
        allocate_entries: Callable[[Sequence[SpecializedParameter]], None],
    ) -> None:
        """Assign `parameters` to ranks, drop the other ranks' states and allocate this rank's."""
        assign_ranks(self.assignments, parameters, self._communicator.size)
        rank, assignments = self._communicator.rank, self.assignments
        local_parameters = [p for p in parameters if assignments[p.key].rank == rank]
        state.check_specs(collect_state_specs(parameters))
        assigned_keys = state.layout.locations.keys() & assignments.keys()
        remote_keys = {key for key in assigned_keys if assignments[key].rank != rank}
        if SHARD_MARKER not in state.tree:
            self._loaded_keys = state.layout.locations.keys() - assignments.keys()
        elif foreign_keys := remote_keys - self._loaded_keys:
            raise Error(
                f"this shard of a state has `{unescape_name(min(foreign_keys))}`, which this"
                " optimizer assigns to another rank; a shard belongs to the optimizer and the rank"
                " that created it"
            )
        # A state that was loaded whole still has the counters of every rank.
        counters = {
            label: adapter.convert_array(
                get_step_count(state, label) if state.tree else np.array(0, np.int32)
            )
            for label in list_counter_labels(parameters)
            if label not in state.tree.get(STEP_COUNTERS, {})
        }
        global_values = read_global_values(state.tree, state.adapter or adapter)
        state.remove_parameters(remote_keys, collect_state_specs(local_parameters))
        allocate_entries(local_parameters)
        marker = np.zeros((0, rank, self._communicator.size), np.float32)
        state.tree.setdefault(SHARD_MARKER, adapter.convert_array(marker))
        if counters:
            counters = state.tree.get(STEP_COUNTERS, {}) | counters
            state.replace_tree({**state.tree, STEP_COUNTERS: counters})
        global_values = add_initial_values(global_values, parameters, adapter)
        if global_values.keys() != state.tree.get(GLOBALS, {}).keys():
            state.replace_tree({**state.tree, GLOBALS: global_values})
            write_global_values(state.tree, global_values, adapter)

    def get_partition(
        self,
        specialization: Specialization,
        flattened: FlattenedTree,
        state: OptimizerState,
        mode: ExecutionMode,
        hyperparameters: Hyperparameters,
        options: Options,
        capture: CompileCapture | None,
        allocate_state: Callable[[], None],
    ) -> Partition:
        """Return the step's partition, after checking that every rank makes the same step.

        `capture` is None unless a compiled step captures `state`.
        """
        adapter, is_evaluation = flattened.adapter, mode.is_evaluation
        is_traced = mode.trace_kind is not TraceKind.EAGER
        arrays = [flattened.gradients, flattened.parameters, state.tree]
        if is_traced and not adapter.is_compile_trace(arrays):
            raise Error("a sharded update has no derivative: each rank computes only a part of it")

        def verify_partition(partition: Partition) -> Partition:
            inputs = [*flattened.gradients, state.tree["step"]] if is_traced else []
            self._communicator.begin_step(inputs)
            self._consensus.compare_steps(partition, state, hyperparameters, options, capture)
            return partition

        partitions = self._partitions.setdefault(specialization, {})
        if state.is_newly_loaded and not is_evaluation:
            partitions.clear()
        key = (is_evaluation, mode.override)
        if key in partitions and SHARD_MARKER in state.tree and state.adapter is adapter:
            return verify_partition(partitions[key])
        assignments = dict(self.assignments)
        try:
            with state.roll_back_on_error():
                allocate_state()
                parameters = specialization.list_active_parameters(is_evaluation)
                ranks = {p.key: self.assignments[p.key].rank for p in parameters}
                partition = Partition(
                    self._communicator, specialization.specs, parameters, ranks, mode
                )
                partitions[key] = verify_partition(partition)
                return partition
        except Error:
            # Ranks that kept assignments of different parameters could never match again.
            self.assignments = assignments
            self._partitions.clear()
            raise

    def run_step(
        self,
        partition: Partition,
        flattened: FlattenedTree,
        state: OptimizerState,
        mode: ExecutionMode,
        donation: Donation,
        has_lazy_scalars: bool,
        run_shard: Callable[[FlattenedTree, Partition], list[StepFailure]],
    ) -> None:
        """Call `run_shard` with this rank's leaves, then gather every rank's results."""
        communicator, is_traced = self._communicator, self._communicator.is_traced
        local_indices = partition.indices_by_rank[communicator.rank]
        shard = flattened.select_leaves(local_indices)
        shard.gradients = list(map(communicator.order_after_collectives, shard.gradients))
        partition.begin_step(has_lazy_scalars)
        failures = self._run_shard(partition, shard, run_shard)
        if (status := partition.totals.get(STATUS_LABEL)) is not None:
            # A rank that owns no parameter has no check of its own.
            message = (
                "the update was skipped, because another rank would store a NaN or an infinity,"
                " or has an invalid index"
            )
            failures.append(StepFailure(status > 0, [MessagePart([message])], NonFiniteError))
        if failures and not is_traced:
            report_failures(failures, state, flattened.adapter, mode.trace_kind)
        if labels := partition.counter_labels:
            counts = [get_step_count(state, label) for label in labels]
            maxima = communicator.all_reduce_max(counts, is_traced)
            for index, label in enumerate(labels):
                state.tree[STEP_COUNTERS][label] = flattened.adapter.convert_array(
                    maxima[index, ...]
                )
        partition.global_values.share_values(state)
        results = dict(zip(local_indices, shard.parameters, strict=True))
        if partition.has_results:
            self._gather_parameters(partition, flattened, results, donation)
        if is_traced:
            self._finish_traced_step(flattened.parameters, failures, state, mode.trace_kind)

    def gather_state(self, shard: Mapping[str, Array], adapter: ArrayAdapter) -> dict[str, Array]:
        """Return the whole flat state on every rank, given this rank's."""
        self._communicator.check_ranks_match("gather", "saving the state")
        check_assignments_match(self.assignments, self._communicator)
        message = safetensors.numpy.save(
            {name: np.asarray(NUMPY.convert_array(x), order="C") for name, x in shard.items()}
        )
        shards = list(map(_deserialize_arrays, self._communicator.all_gather_bytes(message)))
        return convert_state_tree(checkpoint.merge_shards(shards), adapter)

    def _run_shard(
        self,
        partition: Partition,
        shard: FlattenedTree,
        run_shard: Callable[[FlattenedTree, Partition], list[StepFailure]],
    ) -> list[StepFailure]:
        """Take part in all of the update's collectives, even if its runner raises."""
        communicator, failures = self._communicator, []
        try:
            if shard.parameters:
                failures = run_shard(shard, partition)
            else:
                partition.confirm_step(None)
        except Exception:
            if partition.is_confirmed and not communicator.is_traced:
                partition.join_remaining_reductions()
                communicator.check_ranks_match(None, "the update")
            raise
        partition.join_remaining_reductions()
        if not communicator.is_traced:
            communicator.check_ranks_match("a completed update", "the update")
        return failures

    def _finish_traced_step(
        self,
        results: list[Array],
        local_failures: Sequence[StepFailure],
        state: OptimizerState,
        trace_kind: TraceKind,
    ) -> None:
        """Make the evaluation of `results` or of `step` raise one error, the most specific one."""
        communicator, mlx = self._communicator, load_adapter("mlx")
        header_failure, *later_failures = communicator.failures
        failures, has_failed = [header_failure], header_failure.has_failed
        for failure in (*local_failures, *later_failures):
            failures.append(failure._replace(has_failed=failure.has_failed & ~has_failed))
            has_failed = has_failed | failure.has_failed
        # An error ends the evaluation, so it must follow the collectives that other ranks wait in.
        state.tree["step"] = communicator.order_after_collectives(state.tree["step"])
        report_failures(failures, state, mlx, trace_kind)
        step, version = state.tree["step"], state.tree["format"]
        results[:] = [mlx.module.depends(array, step) for array in results]
        if trace_kind is TraceKind.SHAPELESS and (pin_shapes := load_shape_pinner()):
            pin_shapes(
                communicator.traced_inputs,
                [
                    *results,
                    step,
                    *state.tree.get(STEP_COUNTERS, {}).values(),
                    *state.tree.get(GLOBALS, {}).values(),
                ],
            )
        # No step replaces `format`. It is traced unless the state is new or is not captured.
        for traced_array in [version] if mlx.is_compile_trace([version]) else results[:1]:
            TRACE_ORDER.record_step(step, traced_array)

    def _gather_parameters(
        self,
        partition: Partition,
        flattened: FlattenedTree,
        local_results: Mapping[int, Array],
        donation: Donation,
    ) -> None:
        mlx, adapter, parameters = load_adapter("mlx"), flattened.adapter, flattened.parameters
        results = [mlx.convert_array(local_results.get(i, x)) for i, x in enumerate(parameters)]
        self._communicator.all_gather_parameters(results, partition.indices_by_rank)
        for index in (index for indices in partition.indices_by_rank for index in indices):
            if adapter.is_mutable and donation.parameters:
                np.copyto(parameters[index], mlx.view_as_numpy(results[index]))
            elif self._communicator.is_traced:
                parameters[index] = mlx.module.where(
                    self._communicator.has_failed, parameters[index], results[index]
                )
            else:
                parameters[index] = adapter.convert_array(results[index])
        if not adapter.is_traced([results]):
            # A lazy collective could interleave with another one that the ranks start later.
            adapter.evaluate_arrays(results)


def _deserialize_arrays(message: bytes) -> dict[str, np.ndarray]:
    """`safetensors.numpy.load` does not support bfloat16."""
    arrays = {}
    for name, tensor in safetensors.deserialize(message):  # type: ignore[no-untyped-call]
        dtype = NUMPY.get_dtype(_SAFETENSORS_DTYPES[tensor["dtype"]])
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return arrays

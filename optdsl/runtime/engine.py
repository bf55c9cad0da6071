"""Validates a step, finds or compiles its executable, and runs it.

Optimizers, transforms, initializers and `Parameters` all call `Engine.run_step`. They differ in the
state that they pass and in the arrays that they donate.
"""

from __future__ import annotations

__lazy_modules__ = ["optdsl.runtime.facts.migrations", "optdsl.runtime.facts.siblings"]

import operator
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, ArrayAdapter, TraceKind
from optdsl.backends.base import Backend, ProcessGroup
from optdsl.backends.registry import list_candidates
from optdsl.diagnostics.errors import Error
from optdsl.ir.ops import MODEL_EVALUATION_OPS, SAMPLE_OPS
from optdsl.ir.types import DType
from optdsl.runtime.executable import Donation, Executable, ExecutionMode, get_pack_size
from optdsl.runtime.facts.migrations import migrate_state
from optdsl.runtime.facts.siblings import list_sibling_arrays
from optdsl.runtime.interrupts import SignalDeferral
from optdsl.runtime.parameters import (
    ProgramOverride,
    SpecializedParameter,
    build_state_requests,
)
from optdsl.runtime.progress import announce_slow_compilation
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.specialization import Specialization
from optdsl.runtime.specializer import Specializer
from optdsl.runtime.state import checkpoint
from optdsl.runtime.state.layout import StateLayout
from optdsl.runtime.state.tree import OptimizerState, StateMismatchError
from optdsl.runtime.step_errors import StepFailure, attach_failures, report_failures
from optdsl.runtime.validation import (
    ModelParameters,
    check_dense,
    check_distinct_addresses,
    check_globs,
    check_writable,
)
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import flatten_tree


class Engine(Specializer):
    """Holds a rule's compiled code. The caller passes the state to each step."""

    def __init__(self, hyperparameters: Hyperparameters, options: Options) -> None:
        super().__init__(hyperparameters, options)
        self._has_seed_option = options.seed is not None
        self.signals = SignalDeferral()
        self.lock = threading.RLock()
        """Held during each step, and by anything else that reads or replaces the state."""
        self.is_in_closure = False
        self.last_specialization: Specialization | None = None
        self.last_executable: Executable | None = None
        self.model: ModelParameters | None = None
        """The parameters of the first step's model, including those without gradients."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.hyperparameters, self.options)

    def run_step(
        self,
        flattened: FlattenedTree,
        state: OptimizerState | None,
        inputs: Mapping[str, Any],
        donation: Donation,
        is_evaluation: bool = False,
        override: ProgramOverride | None = None,
        segments: tuple[int, ...] = (),
    ) -> bool:
        """Replace `flattened.parameters` by the results. Returns whether they are being traced.

        `state` is None for an initializer, which has none.
        """
        with self.lock, self.report_errors():
            if not flattened.parameters:
                if self.sharding:
                    self.sharding.run_empty_step(state)
                return False
            specialization = self.specialize_tree(flattened, state, inputs)
            self.validate_step(specialization, flattened, state, donation, is_evaluation)
            if self.evaluates_model and not is_evaluation:
                self._reject_model_evaluations(specialization)
            return self.run_programs(
                specialization,
                flattened,
                state,
                inputs,
                donation,
                is_evaluation,
                override,
                segments,
            )

    def run_programs(
        self,
        specialization: Specialization,
        flattened: FlattenedTree,
        state: OptimizerState | None,
        inputs: Mapping[str, Any],
        donation: Donation,
        is_evaluation: bool,
        override: ProgramOverride | None,
        segments: tuple[int, ...] = (),
    ) -> bool:
        """Run a step that has passed `validate_step`, or one of its substeps."""
        adapter = flattened.adapter
        # `is_traced` starts evaluating its arguments, so a donated state passes only `step`.
        state_arrays = state and (state.tree.get("step") if donation.state else state.tree)
        registers = override and override.registers and override.registers.list_arrays()
        operands = [flattened.gradients, flattened.parameters, inputs, state_arrays, registers]
        operands += self.hyperparameters.traced_arrays
        if self.resolver.reads_siblings:
            siblings = list_sibling_arrays(specialization.parameters, flattened.model)
            operands.append([array for _, _, array in siblings])
        if segments and not adapter.get_trace_kind().is_compile:
            # The backward pass stays lazy. Under `nn.checkpoint`, the parameters are part of it.
            operands = [state and state.tree]
        is_traced = adapter.is_traced(operands)
        mode = ExecutionMode(
            adapter.locate_arrays(flattened.parameters),
            adapter.get_trace_kind() if is_traced else TraceKind.EAGER,
            is_evaluation,
            is_out_of_place=not (donation.parameters or is_traced),
            override=override,
            segments=segments,
        )
        if self.sharding and state:

            def run_shard(shard: FlattenedTree, process_group: ProcessGroup) -> list[StepFailure]:
                return self._execute_step(
                    self.specialize_tree(shard, state, inputs, specialization.has_step_checks),
                    mode._replace(process_group=process_group),
                    shard,
                    state,
                    inputs,
                    donation,
                )

            partition = self.sharding.get_partition(
                specialization,
                flattened,
                state,
                mode,
                self.hyperparameters,
                self.options,
                self.capture if donation.state else None,
                partial(self.allocate_state, specialization.parameters, state, adapter),
            )
            has_lazy_scalars = self._get_default_backend(adapter).scalar_dtype is DType.FLOAT32
            self.sharding.run_step(
                partition, flattened, state, mode, donation, has_lazy_scalars, run_shard
            )
        elif failures := self._execute_step(
            specialization, mode, flattened, state, inputs, donation
        ):
            assert state
            report_failures(failures, state, adapter, mode.trace_kind)
            index, results = specialization.parameters[0].index, flattened.parameters
            results[index] = attach_failures(results[index], state, adapter, mode.trace_kind)
        if state and specialization.parameters and mode.stores_update:
            state.is_newly_loaded = False
            if state.provisional_keys:
                state.provisional_keys -= {p.key for p in specialization.parameters}
        return is_traced

    def report_errors(self) -> AbstractContextManager[None]:
        """Return a context that tells the other ranks, if there are any, of an error in a step."""
        return self.sharding.report_errors() if self.sharding else nullcontext()

    def allocate_state(
        self,
        parameters: Sequence[SpecializedParameter],
        state: OptimizerState,
        adapter: ArrayAdapter,
        pack_size: int | None = None,
        segments: Sequence[int] = (),
    ) -> None:
        """Give `state` the entries that `parameters` need, as arrays of `adapter`.

        The default `pack_size` is that of the backend which an eager step would try first.
        """
        if pack_size is None:
            pack_size = get_pack_size(self._get_default_backend(adapter), adapter)

        def allocate_entries(owned: Sequence[SpecializedParameter]) -> None:
            state.allocate_entries(build_state_requests(owned, segments), adapter, pack_size)

        def allocate_model() -> None:
            if self.sharding:
                self.sharding.allocate_shard(parameters, state, adapter, allocate_entries)
            else:
                allocate_entries(parameters)

        def replace_layout() -> None:
            self.signals.defer_handlers()
            with self.resolver.record_facts(state, parameters, adapter):
                try:
                    allocate_model()
                except StateMismatchError:
                    with state.roll_back_on_error():
                        migrate_state(state, parameters)
                        allocate_model()

        with self.lock:
            self.signals.run_atomically(replace_layout)

    def flatten_state(self, state: OptimizerState) -> dict[str, Array]:
        """Return the whole state under flat names. With sharding, every rank must call this."""
        flat = checkpoint.flatten_state(state)
        return self.sharding.gather_state(flat, state.adapter or NUMPY) if self.sharding else flat

    def _get_default_backend(self, adapter: ArrayAdapter) -> Backend:
        choice, device = self.options.backend, adapter.get_device()
        return list_candidates(choice, adapter.name, device, TraceKind.EAGER)[0]

    def _reject_model_evaluations(self, specialization: Specialization) -> None:
        for op in MODEL_EVALUATION_OPS:
            if any(parameter.uses_op(op) for parameter in specialization.distinct_parameters):
                raise Error(
                    f"`{self.hyperparameters.name}` evaluates the model with `{op}`, but only an"
                    " optimizer takes a closure; call it from one"
                )

    def validate_step(
        self,
        specialization: Specialization,
        flattened: FlattenedTree,
        state: OptimizerState | None,
        donation: Donation,
        is_evaluation: bool,
    ) -> None:
        if self.model is None:
            model = self.resolver.get_model(flattened)
            self.model = check_globs(model, self.hyperparameters, self.options, state)
        if state and state.is_newly_loaded and not is_evaluation:
            keys = (parameter.key for parameter in specialization.parameters)
            state.check_names(keys, flatten_tree(flattened.model)[0].names)
        arrays = flattened.parameters
        if flattened.adapter.name == "torch":
            check_dense(flattened)
            if donation.parameters and not _are_identical(arrays, specialization.writable_arrays):
                if (device := flattened.adapter.locate_arrays(arrays)) == "cuda":
                    check_distinct_addresses(flattened.spec.names, arrays)
                elif device == "cpu":
                    views = list(map(flattened.adapter.view_as_numpy, arrays))
                    check_writable(flattened.spec.names, views)
                specialization.writable_arrays = list(arrays)
        elif donation.parameters and flattened.adapter is NUMPY:
            is_checked = _are_identical(arrays, specialization.writable_arrays)
            if not is_checked or not all(array.flags.writeable for array in arrays):
                check_writable(flattened.spec.names, arrays)
                specialization.writable_arrays = list(arrays)

    def _execute_step(
        self,
        specialization: Specialization,
        mode: ExecutionMode,
        flattened: FlattenedTree,
        state: OptimizerState | None,
        inputs: Mapping[str, Any],
        donation: Donation,
    ) -> list[StepFailure]:
        """Return the conditions under which the step is skipped, for the caller to report."""
        adapter, step_state = flattened.adapter, state or OptimizerState("")
        if not specialization.parameters:
            self.allocate_state((), step_state, adapter, 0)
            self.last_specialization = None
            return []
        executable = specialization.executables.get(mode)
        if executable and state and not (state.tree and executable.state_version is state.version):
            executable = None
        # Only a step that lays out the state changes it before all of its checks have passed.
        with nullcontext() if executable else step_state.roll_back_on_error():
            if not executable:
                with adapter.use_device_of(flattened.parameters[0]):
                    executable = self._prepare_executable(specialization, mode, state, adapter)
            get_constants = partial(executable.get_constants, self.hyperparameters)
            if executable.is_traced and donation.state:
                get_constants = partial(
                    self.capture.capture_constants, executable, self.hyperparameters, step_state
                )
            targets = (
                list(flattened.parameters) if donation.parameters and adapter.is_mutable else []
            )
            failures = executable.run_step(
                flattened,
                step_state,
                inputs,
                self.hyperparameters,
                get_constants,
                donation,
                self.signals.defer_handlers,
            )
        self.last_specialization, self.last_executable = specialization, executable
        if targets and not _are_identical(targets, flattened.parameters):
            # The backend has allocated its results, but the caller expects an update in place.
            for target, result in zip(targets, flattened.parameters, strict=True):
                adapter.write_array(target, result)
            flattened.parameters[:] = targets
        if executable.is_traced and executable.step_inputs.checks_read_arguments and failures:
            self.capture.record_inlined_values()
        return failures

    def _prepare_executable(
        self,
        specialization: Specialization,
        mode: ExecutionMode,
        state: OptimizerState | None,
        adapter: ArrayAdapter,
    ) -> Executable:
        """Allocate the state, and return an executable for its layout."""

        def prepare_layout(pack_size: int) -> StateLayout:
            if state is None:
                return StateLayout({})
            self.allocate_state(specialization.parameters, state, adapter, pack_size, mode.segments)
            return state.layout

        executable = specialization.executables.get(mode)
        if executable:
            layout = prepare_layout(get_pack_size(executable.backend, adapter))
        if not executable or layout.locations != executable.state_locations:
            parameters = specialization.list_active_parameters(mode.is_evaluation)
            options = self.options
            if not (self._has_seed_option or any(p.uses_op(*SAMPLE_OPS) for p in parameters)):
                # Data-parallel replicas draw different seeds, but must round alike.
                options = replace(options, seed=None)
            with announce_slow_compilation(self.hyperparameters.name):
                executable = Executable(parameters, adapter, options, prepare_layout, mode)
        executable.state_version = state and state.version
        specialization.executables[mode] = executable
        return executable


def _are_identical(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))

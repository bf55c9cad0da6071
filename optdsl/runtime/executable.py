"""A rule compiled for one set of parameters and one backend.

Everything that does not change between steps is computed in the constructor. A step only gathers
the arrays, calls the backend's runner and stores the results.
"""

__lazy_modules__ = ["optdsl.backends.segmented_runner", "optdsl.compiler.release"]

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import Array, ArrayAdapter, Device, TraceKind
from optdsl.backends.base import Backend, Operands, ProcessGroup, Runner
from optdsl.backends.registry import list_candidates, load_shape_pinner
from optdsl.backends.segmented_runner import SegmentedRunner
from optdsl.compiler import STATUS_LABEL, STEP_ENABLED, CheckedRule
from optdsl.compiler.release import split_plans
from optdsl.diagnostics.errors import UnavailableError, warn_once
from optdsl.ir.nodes import STEP_LABEL
from optdsl.ir.ops import Op
from optdsl.ir.types import DType
from optdsl.runtime.model_wide.global_states import locate_source_replicas
from optdsl.runtime.parameters import ProgramOverride, SpecializedParameter, build_groups
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.layout import StateLayout, unpack_temporarily
from optdsl.runtime.state.registers import is_register_key
from optdsl.runtime.state.replicas import write_global_values
from optdsl.runtime.state.tree import SCALARS, OptimizerState
from optdsl.runtime.step_errors import FiniteCheck, StepFailure
from optdsl.runtime.step_inputs import StepInputs
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import flatten_tree

PARAM, GRAD, RESULT = str(Op.PARAM), str(Op.GRAD), str(Op.RESULT)
_STATUS_KEY = f"{Op.STATE}:{STATUS_LABEL}"


@dataclass(frozen=True)
class Donation:
    """Which of its arrays the caller allows a step to overwrite."""

    parameters: bool = False
    state: bool = False


class ExecutionMode(NamedTuple):
    """What selects an `Executable`, besides the parameters."""

    device: Device
    trace_kind: TraceKind = TraceKind.EAGER
    is_evaluation: bool = False
    """The step runs the rule's `evaluate` statement instead of its update."""
    is_out_of_place: bool = False
    """The old parameters are kept, so a backend that writes in place needs separate outputs."""
    process_group: ProcessGroup | None = None
    override: ProgramOverride | None = None
    segments: tuple[int, ...] = ()
    """With gradient release, the segment of each leaf. An eager step then stays lazy."""

    @property
    def stores_update(self) -> bool:
        return self.override.is_final if self.override else not self.is_evaluation


class Executable:
    def __init__(
        self,
        parameters: Sequence[SpecializedParameter],
        adapter: ArrayAdapter,
        options: Options,
        prepare_layout: Callable[[int], StateLayout],
        mode: ExecutionMode,
    ) -> None:
        """Compile for the first backend that is available.

        `prepare_layout` takes a backend's pack size, allocates the state and returns its layout.
        """
        self.parameters, self.adapter, self.mode = parameters, adapter, mode
        self.is_traced = mode.trace_kind is not TraceKind.EAGER
        has_schedules = any(parameter.lowered.step_counters for parameter in parameters)
        self._checks_schedules = self.is_traced and has_schedules and not mode.is_evaluation
        """The step tests its schedules' values in the graph, and stores nothing if one fails."""
        is_sharded_trace = self.is_traced and mode.process_group and not mode.is_evaluation
        self._is_skippable = bool(self._checks_schedules or is_sharded_trace)
        *preferred_backends, last_backend = _list_backends(options.backend, adapter, mode)
        for backend in preferred_backends:
            try:
                self._compile_for_backend(backend, options, prepare_layout)
                break
            except UnavailableError as error:
                warn_once(
                    backend.name, f"updates run on the slower array backends, because {error}"
                )
        else:
            self._compile_for_backend(last_backend, options, prepare_layout)
        self.step_inputs = StepInputs(
            parameters,
            self.groups,
            adapter,
            self.backend,
            self.is_traced,
            mode.is_evaluation,
            bool(mode.segments),
        )
        self.state_version: object = None
        """The `OptimizerState.version` for which `state_locations` was last found valid."""
        self._vector_labels = {
            key: label for group in self.groups for key, label in group.vector_labels.items()
        }
        self._registers = mode.override and mode.override.registers
        self._transient_keys = [*filter(is_register_key, self._vector_labels)]
        """The keys of the vectors that the state does not keep."""
        self._transient_keys += [_STATUS_KEY] * bool(self.finite_check)
        for key in self._transient_keys:
            self._vector_labels.pop(key, None)
        self._pin_shapes = load_shape_pinner() if mode.trace_kind is TraceKind.SHAPELESS else None
        self._cached_constants: tuple[Hyperparameters | None, list[Array]] = (None, [])

    def _compile_for_backend(
        self, backend: Backend, options: Options, prepare_layout: Callable[[int], StateLayout]
    ) -> None:
        mode, pack_size = self.mode, get_pack_size(backend, self.adapter)
        stored_layout = prepare_layout(pack_size)
        layout = stored_layout if pack_size else stored_layout.remove_packs()
        is_stochastic = options.rounding == "stochastic"
        pass_options = backend.create_pass_options(is_stochastic, mode.is_out_of_place)
        self.groups = build_groups(
            self.parameters,
            mode.is_evaluation,
            pass_options,
            layout,
            options.seed or 0,
            mode.process_group.programs if mode.process_group else (),
            self._is_skippable,
            mode.override,
        )
        libraries = backend.array_libraries
        library = self.adapter.name if self.adapter.name in libraries else libraries[0]
        self._backend_adapter = load_adapter(library)
        if mode.segments and backend.has_fused_kernels:
            plans = split_plans(
                tuple(dict.fromkeys(x.plan for x in self.groups)), backend.scalar_dtype
            )
            self.runner: Runner = SegmentedRunner(backend, self.groups, plans, mode.segments)
        else:
            self.runner = backend.create_runner(self.groups, library, mode.trace_kind)
        self.backend, self.state_locations = backend, stored_layout.locations
        self.source_replicas = locate_source_replicas(
            self.parameters if mode.stores_update else (), stored_layout
        )
        is_checked = isinstance(self.parameters[0].lowered, CheckedRule) and mode.stores_update
        self.finite_check = (
            FiniteCheck(self.parameters, layout.get_slots(), options.check_finite)
            if is_checked
            else None
        )
        self._unsupported_packs = list(
            dict.fromkeys(
                self.state_locations[parameter.key][1]
                for parameter in self.parameters
                if self.state_locations.get(parameter.key) != layout.locations.get(parameter.key)
            )
        )
        """The keys of the packs that must be unpacked while the backend runs."""

    def get_constants(self, hyperparameters: Hyperparameters) -> list[Array]:
        """Return the runner's constants, which are computed once for each set of values."""
        if self._cached_constants[0] is not hyperparameters:
            values = [hyperparameters.get_numeric_values(group.globs) for group in self.groups]
            self._cached_constants = (hyperparameters, self.runner.precompute_constants(values))
        return self._cached_constants[1]

    def gather_vectors(self, state_tree: Mapping[str, Any]) -> dict[str, Any]:
        """Return the vectors of counters and scalar states, by leaf key."""
        vectors = {key: state_tree[SCALARS][label] for key, label in self._vector_labels.items()}
        registers = self._registers.vectors if self._registers else {}
        for key in self._transient_keys:
            slot_count = len(state_tree[SCALARS][STEP_LABEL])
            dtype = self.adapter.get_dtype(self.parameters[0].spec.scalar_dtype)
            vectors[key] = registers.get(key, self.adapter.module.zeros(slot_count, dtype))
        return vectors

    def run_step(
        self,
        flattened: FlattenedTree,
        state: OptimizerState,
        inputs: Mapping[str, Any],
        hyperparameters: Hyperparameters,
        get_constants: Callable[[], Sequence[Array]],
        donation: Donation,
        before_first_write: Callable[[], None],
    ) -> list[StepFailure]:
        """Store the results in `flattened.parameters` and in `state`.

        Returns the conditions under which the step has stored nothing. The caller reports them.
        """
        parameters = flattened.parameters
        leaves = {PARAM: parameters, GRAD: flattened.gradients}
        leaves |= self.step_inputs.collect_tensors(inputs, flattened, hyperparameters)
        scalar_inputs = self.step_inputs.collect_scalars(inputs, hyperparameters, state)
        if self._registers:
            leaves |= self._registers.list_tensors(flattened.spec.names)
            losses = self._registers.convert_losses(self.step_inputs.convert_scalar)
            scalar_inputs = [scalars | losses for scalars in scalar_inputs]
        constants, failures = get_constants(), []
        has_failed: Array = None
        if self._checks_schedules:
            step = state.tree["step"]
            failures = [
                self.step_inputs.check_traced_schedules(scalar_inputs, hyperparameters, step)
            ]
            has_failed = failures[0].has_failed
        if self.mode.process_group:
            has_failed = self.mode.process_group.confirm_step(has_failed)
        if self._is_skippable:
            is_enabled = (~has_failed).astype(self.adapter.get_dtype(DType.FLOAT32))
            scalar_inputs = [scalars | {STEP_ENABLED.key: is_enabled} for scalars in scalar_inputs]
        # Under mx.grad alone a branch's condition can be read, which keeps the NaNs of the side
        # not taken out of the derivative.
        has_no_values = self.is_traced and self.adapter.is_compile_trace(
            [leaves, scalar_inputs, state.tree]
        )
        before_first_write()
        with unpack_temporarily(state.tree, self._unsupported_packs):
            # `forbid_derivative` adds a custom function, which `mx.export_function` cannot write.
            is_differentiable = self.is_traced and not has_no_values
            quantized_states = self._gather_quantized_states(state) if is_differentiable else {}
            operands = Operands(
                [group.gather_tensors(leaves, state.tree) for group in self.groups],
                self.gather_vectors(state.tree),
                scalar_inputs,
                constants,
                has_no_values,
                self.mode.process_group,
                is_donated=donation.parameters or donation.state,
            )
            pinned_inputs = flatten_tree(leaves)[1] if self._pin_shapes else []
            self._call_runner(operands, parameters, donation)
            self._store_results(operands, parameters, state)
            if self._pin_shapes:
                self._pin_shapes(pinned_inputs, flatten_tree([parameters, state.tree])[1])
            statuses = operands.scalars.get(_STATUS_KEY)
            if operands.evaluate_results:
                # MLX donates a buffer only if the model and the state no longer refer to it.
                if donation.parameters:
                    flattened.assign_parameters()
                if not operands.evaluate_results(operands):
                    self._store_results(operands, parameters, state)
                    statuses = operands.scalars.get(_STATUS_KEY)
        self.synchronize_replicas(state)
        for index, blocks in quantized_states.items():
            parameters[index] = self.adapter.forbid_derivative(parameters[index], blocks)
        if self.finite_check:
            step, array_module = state.tree["step"], self.adapter.module
            failures.append(self.finite_check.decode_statuses(statuses, step, array_module))
        return failures

    def synchronize_replicas(self, state: OptimizerState) -> None:
        """Copy each global state to the parameters that this step has not updated."""
        tree, adapter = state.tree, self.adapter
        values = {label: x.read_value(tree, adapter) for label, x in self.source_replicas.items()}
        write_global_values(tree, values, adapter, is_lazy=bool(self.mode.segments))

    def _call_runner(
        self, operands: Operands, parameters: Sequence[Array], donation: Donation
    ) -> None:
        converts_arrays = self._backend_adapter is not self.adapter
        if converts_arrays:
            _convert_operands(operands, self._backend_adapter)
        elif self.backend.writes_in_place and self.adapter.is_mutable:
            self._allocate_outputs(operands, parameters, donation)
        self.runner.run_update(operands)
        if converts_arrays or operands.has_foreign_arrays:
            _convert_operands(operands, self.adapter)
        elif not self.backend.writes_in_place and not self.adapter.is_mutable:
            # A result may be an operand passed through, and `x += 1` mutates an MLX array object.
            for group, tensors in zip(self.groups, operands.tensors, strict=True):
                for key in group.output_keys:
                    tensors[key] = list(map(copy.copy, tensors[key]))

    def _gather_quantized_states(self, state: OptimizerState) -> dict[int, list[Array]]:
        """Return the quantized states of each parameter that has any, by its leaf index."""
        return {
            index: [entry[label] for label in group.quantized_labels]
            for group in self.groups
            if group.quantized_labels
            for index, entry in zip(group.indices, group.get_state_entries(state.tree), strict=True)
        }

    def _allocate_outputs(
        self, operands: Operands, parameters: Sequence[Array], donation: Donation
    ) -> None:
        """Allocate the results, and copy the state unless the kernels may overwrite it."""
        allocate_like, copy_array = self.adapter.allocate_like, self.adapter.copy_array
        for group, tensors in zip(self.groups, operands.tensors, strict=True):
            for result in group.write_only_nodes:
                assert result.storage
                dtype = result.storage.array_dtype
                tensors[result.key] = [allocate_like(parameters[i], dtype) for i in group.indices]
            for key in () if donation.state else group.written_state_labels:
                tensors[key] = list(map(copy_array, tensors[key]))
        if not donation.state:
            operands.scalars = {key: copy_array(x) for key, x in operands.scalars.items()}

    def _store_results(
        self, operands: Operands, parameters: list[Array], state: OptimizerState
    ) -> None:
        for group, tensors in zip(self.groups, operands.tensors, strict=True):
            group.scatter_tensors(tensors, parameters, state.tree)
        for key, label in self._vector_labels.items():
            state.tree[SCALARS][label] = operands.scalars[key]
        if self._registers:
            self._registers.store_results(self.groups, operands)


def get_pack_size(backend: Backend, adapter: ArrayAdapter) -> int:
    """Only arrays that are nodes of a graph gain from packing."""
    return 0 if adapter.is_mutable else backend.pack_size


def _list_backends(choice: str, adapter: ArrayAdapter, mode: ExecutionMode) -> list[Backend]:
    # With pinned shapes, a shapeless trace admits every operation that a plain one does.
    is_pinned = mode.trace_kind is TraceKind.SHAPELESS and load_shape_pinner()
    trace_kind = TraceKind.COMPILE if is_pinned else mode.trace_kind
    backends = list_candidates(choice, adapter.name, mode.device, trace_kind)
    if trace_kind is not TraceKind.EAGER and mode.process_group and mode.process_group.sites:
        # The collectives must be nodes of the graph, so the reductions must be MLX arrays.
        backends = [backend for backend in backends if backend.array_libraries == ("mlx",)]
    if not backends:
        raise UnavailableError(
            f"the `{choice}` backend cannot combine reductions over ranks inside"
            f' {mode.trace_kind.value}; use backend="auto" or "mlx"'
        )
    return backends


def _convert_operands(operands: Operands, adapter: ArrayAdapter) -> None:
    convert_array = adapter.convert_array
    for tensors in operands.tensors:
        tensors.update({key: list(map(convert_array, rows)) for key, rows in tensors.items()})
    operands.scalars.update({key: convert_array(x) for key, x in operands.scalars.items()})

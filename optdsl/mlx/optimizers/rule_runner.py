"""Runs a rule on a state that has MLX's layout: one dict of arrays for each parameter.

MLX's tree is the only owner of the state. Each step moves its arrays into the engine's tree and the
results back, so the user can replace or edit any part of it between steps.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import ArrayAdapter
from optdsl.compiler import Definition, LoweredRule, ParameterSpec, list_state_nodes
from optdsl.diagnostics.errors import Error
from optdsl.ir.nodes import collect_ancestors
from optdsl.ir.ops import Op
from optdsl.ir.types import DType
from optdsl.passes.storage.rewrite import set_state_storage
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation
from optdsl.runtime.parameters import SpecializedParameter, specialize_parameters
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.settings.values import convert_to_float
from optdsl.runtime.specialization import Specialization
from optdsl.runtime.state.layout import PARAMETERS, SCALARS
from optdsl.runtime.state.tree import OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import TreeSpec


class Leaf(NamedTuple):
    name: str
    gradient: mx.array
    parameter: mx.array
    entry: dict[str, Any]
    """The parameter's dict in MLX's state tree."""


class _TensorState(NamedTuple):
    """One array of MLX's state tree, and its location in the engine's."""

    entry: dict[str, Any]
    name: str
    parameter_key: str
    label: str
    dtype: mx.Dtype


class PreparedStep(NamedTuple):
    flattened: FlattenedTree
    inputs: dict[str, Any]
    parameters: Sequence[SpecializedParameter]
    tensor_states: list[_TensorState]
    counter_labels: set[str]
    reads_step: bool


class _MlxLayoutEngine(Engine):
    """Lowers a rule with all the states that MLX has, and never allocates or packs any."""

    def _build_specialization(
        self,
        signature: object,
        specs: list[ParameterSpec],
        state: OptimizerState | None,
        is_checked: bool,
    ) -> Specialization:
        parameters = [
            replace(p, lowered=_store_in_bfloat16(p.lowered)) if p.spec.dtype.itemsize == 2 else p
            for p in specialize_parameters(specs, self.hyperparameters)
        ]
        return Specialization(signature, specs, parameters)

    def allocate_state(
        self,
        parameters: Sequence[SpecializedParameter],
        state: OptimizerState,
        adapter: ArrayAdapter,
        pack_size: int | None = None,
        segments: Sequence[int] = (),
    ) -> None:
        """MLX's `init` has allocated the state."""


class RuleRunner:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._engine: Engine | None = None
        self._state = OptimizerState(definition.declaration.name.text)

    @property
    def last_backend(self) -> str | None:
        executable = self._engine and self._engine.last_executable
        return executable.backend.name if executable else None

    def prepare_step(
        self, leaves: Sequence[Leaf], arguments: Mapping[str, Any], rate: Any
    ) -> PreparedStep:
        """Raise `Error` if the rule cannot run on these values. No state is changed."""
        if (rate := mx.asarray(rate)).ndim or rate.dtype == mx.complex64:
            raise Error(f"`learning_rate` must be a real scalar, not {rate.dtype} {rate.shape}")
        inputs = {"rate": rate if rate.dtype == mx.float64 else rate.astype(mx.float32)}
        names, gradients, weights, _ = map(list, zip(*leaves, strict=True))
        flattened = FlattenedTree({}, TreeSpec(zip(names)), weights, gradients)
        if flattened.adapter.name != "mlx":
            raise Error(
                f"parameter `{names[0]}` is a {type(weights[0]).__name__}, not an MLX array"
            )
        engine = self._get_engine(arguments)
        parameters = engine.specialize_tree(flattened, None, inputs).parameters
        tensor_states, counter_labels = [], set()
        for parameter in parameters:
            leaf = leaves[parameter.index]
            for spec in parameter.list_state_specs():
                if spec.shape is None:
                    counter_labels.add(spec.label)
                    continue
                name = spec.label.rpartition("/")[2]
                if (shape := getattr(leaf.entry.get(name), "shape", None)) != spec.shape:
                    raise Error(
                        f"the state `{name}` of `{leaf.name}` has shape {shape};"
                        f" expected {spec.shape}"
                    )
                dtype = getattr(mx, spec.dtype.array_dtype)
                tensor_states.append(
                    _TensorState(leaf.entry, name, parameter.key, spec.label, dtype)
                )
        reads_step = any(p.spec.dtype.itemsize == 2 or _reads_step(p.lowered) for p in parameters)
        return PreparedStep(
            flattened, inputs, parameters, tensor_states, counter_labels, reads_step
        )

    def run_step(
        self,
        step: PreparedStep,
        completed_steps: mx.array,
        assign_to_model: Callable[[Sequence[mx.array]], Any] | None,
    ) -> list[mx.array]:
        """Return the new parameters, and store the new states in MLX's tree."""
        step.flattened.assign_to_model = assign_to_model
        engine, state = self._engine, self._state
        assert engine
        entries: dict[str, dict[str, mx.array]] = {p.key: {} for p in step.parameters}
        if step.reads_step:
            count = mx.asarray(completed_steps).astype(mx.int32)
            counts = mx.broadcast_to(count, (len(entries),))
        else:
            # As in MLX, the results then do not depend on `step`, and constants add no graph nodes.
            count, counts = mx.array(0), mx.array([0] * len(entries), mx.int32)
        counters = dict.fromkeys(step.counter_labels, counts)
        state.tree = {"step": count, PARAMETERS: entries, SCALARS: counters}
        # The engine looks for traced arrays only in a state that is not donated.
        donation = Donation(
            parameters=bool(assign_to_model), state=not load_adapter("mlx").may_be_tracing()
        )

        def run_engine() -> None:
            try:
                for entry, name, key, label, dtype in step.tensor_states:
                    # An eager step reuses a buffer only if MLX's tree no longer refers to it.
                    entries[key][label], entry[name] = entry[name].astype(dtype), None
                engine.run_step(step.flattened, state, step.inputs, donation)
            finally:
                for entry, name, key, label, _ in step.tensor_states:
                    entry[name] = entries[key].get(label, entry[name])
                state.tree = {}

        engine.signals.run_atomically(run_engine)
        return step.flattened.parameters

    def _get_engine(self, arguments: Mapping[str, Any]) -> Engine:
        """Return an engine with these arguments, which keeps its kernels if their guards hold."""
        values = {name: convert_to_float(value, f"`{name}`") for name, value in arguments.items()}
        values["lr"] = 0.0  # The input `rate` replaces it.
        engine = self._engine
        if engine and engine.hyperparameters.values == values:
            return engine
        hyperparameters = Hyperparameters({"": self._definition}, values)
        if engine and all(
            parameter.lowered.can_reuse(values, parameter.spec)
            for specialization in engine.specializations
            for parameter in specialization.distinct_parameters
        ):
            engine.hyperparameters = hyperparameters
            return engine
        self._engine = _MlxLayoutEngine(hyperparameters, Options())
        return self._engine


@functools.lru_cache(maxsize=256)
def _store_in_bfloat16(lowered: LoweredRule) -> LoweredRule:
    """It has the size of MLX's state, and unlike float16 the range for squares of gradients."""
    labels = [node.label for node in list_state_nodes(lowered) if node.is_tensor]
    storages = dict.fromkeys(labels, DType.BFLOAT16)
    return replace(lowered, program=set_state_storage(lowered.program, storages))


@functools.lru_cache(maxsize=256)
def _reads_step(lowered: LoweredRule) -> bool:
    values = [output.value for output in lowered.program.outputs if output.target.is_tensor]
    return any(node.op is Op.COUNT for node in collect_ancestors(values))

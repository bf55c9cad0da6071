"""Re-evaluates an update node by node to summarize its values and locate NaNs and infinities."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import PurePath
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.python.interpreter import evaluate_program
from optdsl.backends.registry import load_codec
from optdsl.frontend.lowering.request import TracedAssignment
from optdsl.inspection.trace.origins import find_non_finite_origins, unbroadcast_mask
from optdsl.inspection.trace.records import ValueSummary, summarize_value
from optdsl.ir.labels import GLOBAL_PREFIX, SIBLING_PREFIX, is_metric_label
from optdsl.ir.nodes import Node
from optdsl.ir.ops import MODEL_EVALUATION_OPS, REDUCTION_COMBINERS, Op, OpKind
from optdsl.ir.types import resolve_shape
from optdsl.runtime.facts.siblings import get_sibling_array
from optdsl.runtime.parameters import SpecializedParameter, derive_random_key
from optdsl.runtime.schedules import evaluate_schedule, get_step_count
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.state.descriptors import find_descriptor, is_quantized
from optdsl.runtime.state.tree import OptimizerState

type TraceCell = tuple[str, str, ValueSummary | None]
"""A row's name and source location, and its value at this step."""


@dataclass(frozen=True)
class UpdateSnapshot:
    """The inputs and outputs of one update, as NumPy arrays by parameter name."""

    hyperparameters: Hyperparameters
    seed: int
    state: OptimizerState
    params: Mapping[str, Array]
    grads: Mapping[str, Array]
    inputs: Mapping[str, Any]
    results: Mapping[str, Array]
    evaluate_model: Callable[[Op, Mapping[str, list[Array]]], Mapping[str, Array]]
    """Takes and returns values by parameter name."""


@dataclass
class ParameterObserver:
    """Records the values of one parameter's updates."""

    parameter: SpecializedParameter
    unstored_states: dict[str, Array] = field(default_factory=dict)
    """States and counters that do not affect `param`, which the optimizer does not store."""
    cells: list[TraceCell] = field(default_factory=list)
    non_finite_origins: list[tuple[Node, str]] = field(default_factory=list)

    def observe_update(
        self, update: UpdateSnapshot
    ) -> Generator[tuple[Node, list[Array]], Array, None]:
        """Evaluate the update as a coroutine.

        At each global reduction it yields this parameter's partial result and receives the total.
        """
        parameter, program = self.parameter.spec, self.parameter.lowered.program
        rng_key = np.array(derive_random_key(update.seed, parameter.name), np.uint32)
        values = yield from evaluate_program(
            program, parameter.shape, rng_key, lambda node: self._get_leaf_value(node, update)
        )
        visible_values = self._list_visible_values(values)
        self.cells = [
            (name, location, summarize_value(values[node], mask) if np.any(mask) else None)
            for name, location, node, mask in visible_values
        ]
        self.non_finite_origins = find_non_finite_origins(
            program, values, [row[2:] for row in visible_values]
        )
        stored_labels = {spec.label for spec in self.parameter.list_state_specs()}
        for output in program.outputs:
            target, value = output.target, values[output.value]
            if target.op is Op.PARAM:
                self._check_low_precision_result(
                    output.value, value, update.results[parameter.name]
                )
            elif target.label not in stored_labels:
                self.unstored_states[target.key] = value + (
                    values[target] if target.op is Op.COUNT else 0
                )

    def _check_low_precision_result(self, node: Node, value: Array, result: Array) -> None:
        """Record the stored 16-bit weights, whose rounding can overflow a finite result."""
        if result.itemsize < 4:
            self.cells = [cell for cell in self.cells if cell[:2] != ("param", "stored")]
            self.cells.append(("param", "stored", summarize_value(result, True)))
            if (np.isfinite(value) & ~np.isfinite(result)).any():
                self.non_finite_origins.append((node, "infinity"))

    def _list_visible_values(
        self, values: Mapping[Node, Array]
    ) -> list[tuple[str, str, Node, Array]]:
        lowered = self.parameter.lowered
        input_nodes = lowered.program.get_leaves(Op.PARAM, Op.GRAD, Op.INPUT, Op.SCHEDULED)
        rows = [(leaf.label or str(leaf.op), "given", leaf, np.True_) for leaf in input_nodes]
        for assignment in lowered.assignments:
            location = f"{PurePath(assignment.span.source.name).name}:{assignment.span.line}"
            mask = _compute_assignment_mask(assignment, values)
            rows.append((assignment.name, location, assignment.value, mask))
        unconditional_assignments = {
            (assignment.name, assignment.value)
            for assignment in lowered.assignments
            if not assignment.conditions
        }
        for output in reversed(lowered.program.outputs):
            name = output.target.label.removeprefix(GLOBAL_PREFIX) or "param"
            if (
                output.target.op is not Op.COUNT
                and not is_metric_label(name)
                and (name, output.value) not in unconditional_assignments
            ):
                rows.append((name, "stored", output.value, np.True_))
        return rows

    def _get_leaf_value(self, node: Node, update: UpdateSnapshot) -> Array:
        parameter, arguments = (
            self.parameter.spec,
            update.hyperparameters.get_values(self.parameter.globs),
        )
        match node.op:
            case Op.PARAM | Op.GRAD:
                value = (update.params if node.op is Op.PARAM else update.grads)[parameter.name]
            case Op.INPUT if node.label.startswith(SIBLING_PREFIX):
                value = get_sibling_array(update.params, parameter.name, node)
            case Op.INPUT:
                value = update.inputs[node.label]
                value = value[parameter.name] if node.is_tensor else value
            case Op.ARGUMENT:
                value = arguments[node.label]
            case Op.LAYER:
                value = parameter.layer_values[node.key]
            case Op.SCHEDULED:
                schedule = arguments[node.label]
                step_counter = self.parameter.lowered.step_counters.get(node.label)
                assert callable(schedule)
                step_count = get_step_count(update.state, step_counter or "step")
                value = evaluate_schedule(schedule, node.label, step_count, False)
            case _:
                value = self._read_state(node, update.state)
        return (
            np.asarray(value, parameter.compute_dtype.value)
            if node.is_tensor
            else np.float64(value)
        )

    def _read_state(self, node: Node, state: OptimizerState) -> Array:
        shape = resolve_shape(node.shape, self.parameter.spec.shape)
        if all(spec.label != node.label for spec in self.parameter.list_state_specs()):
            return np.broadcast_to(self.unstored_states.get(node.key, node.value), shape)
        if not node.is_tensor:
            return state.tree["numbers"][node.label][state.get_slots()[self.parameter.key]]
        entry = state.tree["parameters"][self.parameter.key]
        if is_quantized(stored := entry[node.label]):
            storage_format, _ = find_descriptor(entry, node.label)
            return load_codec(storage_format, "numpy").decode(stored, shape)
        return stored


def _compute_assignment_mask(assignment: TracedAssignment, values: Mapping[Node, Array]) -> Array:
    mask = reduce(
        np.logical_and, (values[condition] for condition in assignment.conditions), np.True_
    )
    return unbroadcast_mask(mask, np.shape(values[assignment.value]))


def run_observers(observers: Sequence[ParameterObserver], update: UpdateSnapshot) -> None:
    """Run the observers as coroutines that synchronize at each global reduction."""
    coroutines = [observer.observe_update(update) for observer in observers]
    programs = {observer.parameter.lowered.program for observer in observers}
    pending_labels = [
        [node.label for node in program.body if node.op.kind is OpKind.GLOBAL]
        for program in programs
    ]
    suspended: dict[int, tuple[Node, list[Array]]] = {}
    totals: dict[int, Array] = dict.fromkeys(range(len(coroutines)))
    while totals:
        for index, total in totals.items():
            try:
                suspended[index] = coroutines[index].send(total)
            except StopIteration:
                suspended.pop(index, None)
        # A reduction is ready when no program has another pending reduction before it.
        blocked_labels = {label for labels in pending_labels for label in labels[1:]}
        ready_label = next(
            (labels[0] for labels in pending_labels if labels and labels[0] not in blocked_labels),
            None,
        )
        pending_labels = [
            [label for label in labels if label != ready_label] for labels in pending_labels
        ]
        ready = {index: pair for index, pair in suspended.items() if pair[0].label == ready_label}
        totals = _combine_operands(ready, observers, update) if ready else {}


def _combine_operands(
    ready: Mapping[int, tuple[Node, list[Array]]],
    observers: Sequence[ParameterObserver],
    update: UpdateSnapshot,
) -> dict[int, Array]:
    """Return the result of one global reduction or model evaluation, by observer index."""
    op = next(iter(ready.values()))[0].op
    if op in MODEL_EVALUATION_OPS:
        names = {index: observers[index].parameter.spec.name for index in ready}
        results = update.evaluate_model(op, {names[i]: pair[1] for i, pair in ready.items()})
        return {index: results[name] for index, name in names.items()}
    fold = REDUCTION_COMBINERS[op][0].info.fold
    assert fold
    return dict.fromkeys(ready, reduce(fold, (operands[0] for _, operands in ready.values())))

"""`trace`, which reports every named value of an optimizer's next updates.

A copy of the optimizer runs each update on the `numpy` backend, so checks, rounding and stored
state are the real ones. Observers then recompute the intermediate values.
"""

import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from optdsl.api.optimizer import Optimizer
from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error
from optdsl.inspection.trace.evaluations import evaluate_call
from optdsl.inspection.trace.observer import ParameterObserver, UpdateSnapshot, run_observers
from optdsl.inspection.trace.origins import get_origin_priority
from optdsl.inspection.trace.records import NonFiniteOrigin, TraceRow
from optdsl.inspection.trace.table import Trace
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op, OpKind
from optdsl.runtime.closures.evaluator import ModelEvaluator, check_closure, unpack_result
from optdsl.runtime.parameters import specialize_parameters
from optdsl.runtime.settings.values import convert_to_float
from optdsl.runtime.state.tree import OptimizerState, convert_state_tree, copy_dicts
from optdsl.runtime.stepper import Closure
from optdsl.runtime.tied_weights import TiedWeights
from optdsl.runtime.validation import build_parameter_specs, check_globs
from optdsl.trees.flattened_tree import FlattenedTree, pair_leaves
from optdsl.trees.tree_spec import Tree, TreeSpec, flatten_tree, get_weights, unflatten_tree


def trace(
    optimizer: Optimizer,
    params: Tree,
    grads: Tree,
    /,
    steps: int = 3,
    *,
    closure: Closure = None,
    **inputs: Any,
) -> Trace:
    """Return every named value of the optimizer's next updates, and change no argument.

    `grads`, like each input, is used at every step, or is a function of each step's parameters.
    `closure` is a function of parameters that returns their loss and gradients.
    """
    if not isinstance(optimizer, Optimizer):
        raise Error(f"`trace` takes an optimizer, such as std.adamw(), not {optimizer!r}")
    if not isinstance(steps, Integral) or steps < 1:
        raise Error(f"`steps` must be a positive integer, not {steps!r}")
    tracer = _Tracer(optimizer, params, steps, closure)
    for step_index in range(steps):
        step_inputs = {
            unicodedata.normalize("NFKC", name): tracer.resolve_argument(value)
            for name, value in inputs.items()
        }
        tracer.run_step(step_index, tracer.resolve_argument(grads), step_inputs)
    return Trace(repr(optimizer), tracer.rows, list(tracer.origins.values()))


class _Tracer:
    def __init__(
        self, optimizer: Optimizer, params: Tree, step_count: int, closure: Closure
    ) -> None:
        self._closure = closure
        options = replace(
            optimizer.options,
            backend="numpy",
            shard=None,
            check_finite=False,
            seed=optimizer.run_seed,
        )
        self._optimizer = Optimizer(optimizer.hyperparameters, options)
        self._model, self._step_count = params, step_count
        self._spec, leaves = flatten_tree(get_weights(params))
        self._adapters = list(map(get_adapter, leaves))
        self._arrays = _convert_to_numpy(self._spec, leaves)
        """The current parameters, by name."""
        self._optimizer._engine.resolver.original_model = params
        # A group's function must see the caller's arrays, and not their NumPy copies.
        check_globs(params, optimizer.hyperparameters, options, optimizer._state)
        if optimizer.state:
            tree = convert_state_tree(optimizer.state, NUMPY)
            # The copy was constructed with the run's settings, which may include functions.
            OptimizerState(optimizer.hyperparameters.name, tree).set_settings("")
            self._optimizer.state = tree
            self._optimizer._state.provisional_keys |= optimizer._state.provisional_keys
        self._observers: dict[str, ParameterObserver] = {}
        self.rows: dict[str, list[TraceRow]] = {}
        self.origins: dict[str, NonFiniteOrigin] = {}
        """The first origin of each kind of non-finite value."""

    def resolve_argument(self, argument: Any) -> Any:
        """Return `argument`, or if it is a function, its value for a copy of the parameters."""
        if isinstance(argument, dict) or not callable(argument):
            return argument
        return self._call_with_copies(argument, self._arrays)

    def _call_with_copies(
        self, function: Callable[[Tree], Any], arrays: Mapping[str, Array]
    ) -> Any:
        pairs = zip(self._adapters, arrays.values(), strict=True)
        copies = (adapter.convert_array(np.array(x)) if adapter else x for adapter, x in pairs)
        return function(unflatten_tree(self._spec, copies))

    def _call_closure(self, cache: dict[bytes, Any], arrays: Mapping[str, Array]) -> Any:
        """`cache` shows the observers the results that the update got, also of a random closure."""
        assert self._closure
        key = b"".join(x.tobytes() for x in arrays.values() if isinstance(x, np.ndarray))
        if key not in cache:
            check_closure(self._closure, takes_parameters=True)
            loss, tree = unpack_result(self._call_with_copies(self._closure, arrays))
            gradients = self._flatten_by_name(tree, "closure's gradient")
            cache[key] = convert_to_float(loss, "the closure's loss"), gradients
        return cache[key]

    def run_step(self, step_index: int, gradient_tree: Tree, inputs: Mapping[str, Any]) -> None:
        optimizer, arrays = self._optimizer, self._arrays
        canonical_names = optimizer.options.canonical_names
        gradients = dict.fromkeys(arrays) | self._flatten_by_name(gradient_tree, "gradient")
        merged = TiedWeights(canonical_names, pair_leaves(gradients, arrays)).merged
        if not merged.parameters:
            raise Error("there is nothing to trace: no parameter has a gradient")
        observers, inputs = self._get_observers(merged, inputs), dict(inputs)
        declared = (item for o in observers for item in o.parameter.lowered.inputs.items())
        for name, is_tensor in dict(declared).items():
            if name in inputs and is_tensor:
                inputs[name] = self._flatten_by_name(inputs[name], f"input `{name}`")
            elif name in inputs:
                inputs[name] = convert_to_float(inputs[name], f"the input `{name}`")
        optimizer.init({name: arrays[name] for name in (*merged.spec.names, *canonical_names)})
        state = OptimizerState(optimizer.hyperparameters.name, copy_dicts(optimizer.state))
        closure = None if self._closure is None else partial(self._call_closure, {})
        self._arrays, optimizer.state = optimizer.apply(
            gradients, arrays, state.tree, closure=closure, **inputs
        )

        def create_evaluator() -> ModelEvaluator:
            if closure is None:
                raise Error("`trace` shows unused evaluations too, so this rule needs `closure`")
            specs = build_parameter_specs(merged, optimizer.options)
            signals = optimizer._engine.signals
            return ModelEvaluator(closure, True, merged, specs, optimizer.options, signals)

        snapshot = UpdateSnapshot(
            optimizer.hyperparameters,
            optimizer.options.seed or 0,
            state,
            arrays,
            dict(zip(merged.spec.names, merged.gradients, strict=True)),
            inputs,
            self._arrays,
            partial(evaluate_call, create_evaluator, merged),
        )
        with np.errstate(all="ignore"):
            run_observers(observers, snapshot)
        self._record_rows(step_index, observers)
        self._record_origins(step_index, observers)

    def _flatten_by_name(self, tree: Tree, leaf_kind: str) -> dict[str, Array]:
        flattened = pair_leaves(tree, self._model, leaf_kind)
        return _convert_to_numpy(flattened.spec, flattened.gradients)

    def _get_observers(
        self, flattened: FlattenedTree, input_names: Collection[str]
    ) -> list[ParameterObserver]:
        # Low-precision storage rewrites the program, and the assignments refer to the original.
        engine, state = self._optimizer._engine, self._optimizer._state
        specs = engine.describe_tree(
            flattened, state, None, engine.select_given_inputs(input_names)
        )
        specs = [replace(spec, state_dtype=None) for spec in specs]
        return [
            self._observers.setdefault(parameter.spec.name, ParameterObserver(parameter))
            for parameter in specialize_parameters(specs, self._optimizer.hyperparameters)
        ]

    def _record_rows(self, step_index: int, observers: Sequence[ParameterObserver]) -> None:
        for observer in observers:
            empty_rows = [TraceRow(*cell[:2], [None] * self._step_count) for cell in observer.cells]
            rows = self.rows.setdefault(observer.parameter.spec.name, empty_rows)
            for row, (_, _, summary) in zip(rows, observer.cells, strict=True):
                row.steps[step_index] = summary

    def _record_origins(self, step_index: int, observers: Sequence[ParameterObserver]) -> None:
        candidates = []
        for observer in observers:
            name, body = observer.parameter.spec.name, observer.parameter.lowered.program.body
            for node, kind in observer.non_finite_origins:
                # A stored value comes from an earlier step, which has already been searched.
                if not (step_index and node.op in (Op.STATE, Op.PARAM)):
                    priority = get_origin_priority(node), body.index(node)
                    candidates.append((priority, _build_origin(node, kind, step_index + 1, name)))
        for _, origin in sorted(candidates, key=lambda candidate: candidate[0]):
            # Whatever follows a NaN is probably its effect, but an infinity may have been harmless.
            if "NaN" not in self.origins:
                self.origins.setdefault(origin.kind, origin)


def _build_origin(node: Node, kind: str, step: int, parameter_name: str) -> NonFiniteOrigin:
    if node.op.kind is OpKind.LEAF or node.span is None:
        return NonFiniteOrigin(kind, step, parameter_name, None, node.label or str(node.op))
    return NonFiniteOrigin(kind, step, parameter_name, node.span, " ".join(node.span.text.split()))


def _convert_to_numpy(spec: TreeSpec, leaves: Sequence[Array]) -> dict[str, Array]:
    """Return the leaves by name. One that is not an array is kept, for the optimizer to reject."""
    spec.check_distinct_names()
    arrays = {}
    for name, leaf in zip(spec.names, leaves, strict=True):
        adapter = get_adapter(leaf)
        if adapter and adapter.is_traced([leaf]):
            raise Error("`trace` reads values, so it cannot run inside an MLX transformation")
        arrays[name] = NUMPY.convert_array(leaf) if adapter else leaf
    return arrays

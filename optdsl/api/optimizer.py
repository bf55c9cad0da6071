"""`Optimizer`: an optimizer rule with its arguments and its state."""

from __future__ import annotations

__lazy_modules__ = ["optdsl.runtime.closures.minimize", "optdsl.runtime.conversion.importing"]

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from optdsl.api.display import ReprMixin
from optdsl.api.hyperparameter_views import HyperparameterView, ParamGroupsView
from optdsl.api.run_settings import Settings, Target
from optdsl.api.state_owner import StateOwner, hold_lock
from optdsl.api.step_count import wrap_step_count
from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, get_dtype_name
from optdsl.diagnostics.errors import Error, OptdslWarning, make_unknown_argument_error
from optdsl.inspection.explain import Explanation, explain_update
from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.closures.minimize import minimize_loss
from optdsl.runtime.conversion.importing import import_source
from optdsl.runtime.evaluation import compute_evaluation_parameters
from optdsl.runtime.initial_state import allocate_tree_state, initialize_state
from optdsl.runtime.model_wide.reports import read_metrics, read_overridden_argument
from optdsl.runtime.schedules import evaluate_schedule, get_step_count, infer_step_counter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.initialization import is_initialized
from optdsl.runtime.state.tree import OptimizerState, check_same_model
from optdsl.runtime.stepper import Closure, Stepper
from optdsl.runtime.validation import check_assignment, check_globs
from optdsl.trees.flattened_tree import FlattenedTree, pair_leaves
from optdsl.trees.tree_spec import Tree, flatten_tree, get_weights


class Optimizer(ReprMixin, StateOwner):
    """Follows the contract of MLX's optimizers, on MLX or NumPy arrays."""

    def __init__(
        self, hyperparameters: Hyperparameters, options: Options, settings: Settings | None = None
    ) -> None:
        super().__init__(hyperparameters, options, settings)
        self._stepper = Stepper(self._engine, self._state)

    def __setattr__(self, name: str, value: object) -> None:
        member = getattr(type(self), name, None)
        if name.startswith("_") or (isinstance(member, property) and member.fset):
            super().__setattr__(name, value)
        elif name in (aliases := self.hyperparameters.aliases):
            self.set_hyperparameter(name, value)
        else:
            raise make_unknown_argument_error(
                f"`{name}` cannot be set on an optimizer", name, aliases
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.hyper[name]

    def update(
        self, model: Tree, gradients: Tree, *, closure: Closure = None, **inputs: Any
    ) -> None:
        """Take one step: rebind the leaves of an MLX module or tree, or write NumPy's in place.

        For a rule that evaluates the model, `closure()` returns its current loss and gradients.
        """
        self._prepare_update()
        self._stepper.update_model(model, gradients, inputs, closure, None)

    def minimize(
        self, model: Tree, loss_fn: Callable[..., Any], /, *args: Any, **inputs: Any
    ) -> Any:
        """Return `loss_fn(model, *args)`, and update the MLX model with its gradients.

        If the rule permits, each gradient is applied and freed during the backward pass.
        """
        return self._minimize_loss(model, loss_fn, args, inputs)

    def _minimize_loss(
        self,
        model: Tree,
        loss_fn: Callable[..., Any],
        args: Sequence[Any],
        inputs: Mapping[str, Any],
        transform_gradients: Callable[[Tree], Tree] | None = None,
    ) -> Any:
        self._prepare_update()
        update_model = self._stepper.update_model
        return minimize_loss(
            self._engine, update_model, model, loss_fn, args, inputs, transform_gradients
        )

    def apply_gradients(
        self, gradients: Tree, parameters: Tree, *, closure: Closure = None, **inputs: Any
    ) -> Tree:
        """Return new parameters, shaped like `gradients`. The old ones are left unchanged."""
        self._prepare_update()
        return self._stepper.apply_gradients(gradients, parameters, inputs, closure)

    def init(self, parameters: Tree) -> None:
        """Create the state of those parameters that have none yet."""
        self._prepare_update()
        with self._engine.lock:
            initialize_state(self._engine, self._flatten_trainable(parameters), self._state)

    def import_state(
        self,
        source: Any,
        params: Tree,
        *,
        names: Sequence[str] | None = None,
        axes: Mapping[str, Sequence[int]] | None = None,
        step: int | None = None,
    ) -> None:
        """Continue the run of an MLX or PyTorch optimizer, from the object, its state or a file.

        `names` lists PyTorch's parameters in its order, `axes` maps globs to the order in which
        they have PyTorch's axes, and `step` counts the updates of a source that does not.
        """
        with self._engine.lock:
            self._load_foreign_settings()
            flattened = self._flatten_trainable(params)
            loaded, differences = import_source(
                self._engine, source, flattened, names, axes or {}, step
            )
            loaded.set_settings(self._state.settings)
            hyperparameters = self._validate_state(loaded)
            if differences:
                message = f"the source has other settings: {', '.join(differences)}"
                warnings.warn(message, OptdslWarning, stacklevel=2)
            self._load_state(loaded, hyperparameters)

    @hold_lock
    def init_state(self, parameters: Tree) -> Tree:
        """Return an initial state for `apply`."""
        state = self._settings.create_functional_state()
        allocate_tree_state(self._engine, self._flatten_trainable(parameters), state)
        return state.export_tree()

    def apply(
        self,
        gradients: Tree,
        parameters: Tree,
        state: Tree,
        *,
        closure: Closure = None,
        **inputs: Any,
    ) -> tuple[Tree, Tree]:
        """The functional API: return new parameters and a new state, and change no argument."""
        with self._engine.lock, self._engine.report_errors():
            new_state = self._parse_functional_state(state)
            state_keys = set(self._engine.list_state_keys(new_state))
            with self._use_functional_state(new_state):
                results = self._stepper.apply_functional_step(
                    gradients, parameters, new_state, inputs, closure
                )
        added_keys = set(self._engine.list_state_keys(new_state)) - state_keys
        if state_keys and added_keys:
            advice = "create the state from all parameters with `init_state`"
            names = flatten_tree(parameters)[0].names
            check_same_model(state_keys, sorted(added_keys), names, advice)
        return results, new_state.export_tree()

    def evaluation_parameters(self, model: Tree, state: Tree = None) -> Tree:
        """Return the weights to evaluate with. `state` is for the functional API."""
        return self._convert_weights(model, state, is_inverse=False)

    def training_parameters(self, evaluation_weights: Tree, state: Tree = None) -> Tree:
        """Return the weights whose `evaluation_parameters` are `evaluation_weights`."""
        return self._convert_weights(evaluation_weights, state, is_inverse=True)

    @hold_lock
    def _convert_weights(self, model: Tree, state: Tree, is_inverse: bool) -> Tree:
        convert = partial(compute_evaluation_parameters, self._engine, model, is_inverse=is_inverse)
        if state is None:
            method = "`training_parameters`" if is_inverse else "`evaluation_parameters`"
            own_state = self._get_own_state(method)
            self._load_foreign_settings()
            weights, is_compiled = convert(own_state)
        else:
            with self._use_functional_state(parsed := self._parse_functional_state(state)):
                weights, is_compiled = convert(parsed)
        if is_compiled:
            self._engine.capture.record_inlined_values(captures_state=state is None)
        return weights

    def explain(self, parameters: Tree) -> Explanation:
        """Return the stages, launches, memory traffic and state of an update of `parameters`."""
        flattened = self._flatten_trainable(parameters)
        check_globs(parameters, self.hyperparameters, self.options, self._state)
        return explain_update(self._engine, flattened, self._state)

    @property
    def last_backend(self) -> str | None:
        """The backend that ran the latest update."""
        executable = self._engine.last_executable
        return executable.backend.name if executable else None

    @property
    def step(self) -> Array:
        """The number of updates made."""
        return wrap_step_count(self._state.tree.get("step", 0))

    @property
    @hold_lock
    def learning_rate(self) -> Array:
        """The argument `lr`. If a schedule or a wrapper sets it, the value of the latest update."""
        value: Any = self.hyper["lr"]
        state, executable = self._state, self._engine.last_executable
        adapter = state.adapter or NUMPY
        if adapter.is_traced([state.tree.get("step")]):
            self._engine.capture.record_inlined_values()
        key = self.hyperparameters.resolve_key("lr")
        if callable(value):
            self._get_own_state("a read of the scheduled `learning_rate`")
            label = (
                executable.parameters[0].lowered.step_counters.get(key, STEP_LABEL)
                if executable
                else infer_step_counter(state, key)
            )
            step = adapter.module.maximum(get_step_count(state, label) - 1, 0) if state.tree else 0
            value = evaluate_schedule(value, key, step, adapter.is_traced([step]))
        value = read_overridden_argument(state, self.hyperparameters, key, value)
        if adapter.name == "numpy":
            return np.float64(value)
        return adapter.module.array(value, adapter.module.float32)

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        self.set_hyperparameter("lr", value)

    @property
    def metrics(self) -> dict[str, dict[str, Array]]:
        """For each `metric` of the rule, its latest value by parameter name."""
        return self.get_metrics()

    @hold_lock
    def get_metrics(self, state: Tree = None) -> dict[str, dict[str, Array]]:
        """Return `metrics`. `state` is for the functional API."""
        if not self.options.metrics:
            raise Error("`metrics` needs the option metrics=True")
        source = (
            self._get_own_state("`metrics`")
            if state is None
            else self._parse_functional_state(state)
        )
        return read_metrics(source, (p for s in self._engine.specializations for p in s.parameters))

    @property
    def hyper(self) -> HyperparameterView:
        """The arguments, to read and to set."""
        return HyperparameterView(self)

    @property
    def param_groups(self) -> ParamGroupsView:
        """The arguments of each group, to read and to set."""
        return ParamGroupsView(self)

    def set_hyperparameter(self, name: str, value: object, glob: str | None = None) -> None:
        """Set an argument here and in each wrapper of this optimizer, or in none if any raises."""
        with ExitStack() as locks:
            changes = self._validate_change(
                self.hyperparameters.resolve_key(name), value, glob, locks
            )
            for optimizer, target, hyperparameters, recompiles in changes:
                optimizer._settings.assign_value(target, hyperparameters, recompiles)

    def _validate_change(
        self, key: str, value: object, glob: str | None, locks: ExitStack
    ) -> list[tuple[Optimizer, Target, Hyperparameters, bool]]:
        """Return each affected optimizer, its target, its new values, and whether it recompiles."""
        locks.enter_context(self._engine.lock)
        self._engine.capture.check_can_change(key, self._state)
        hyperparameters = self.hyperparameters.replace_value(key, value, glob)
        if hyperparameters.traced_arrays:
            raise Error(
                f"`{key}` cannot be assigned an array of a running transformation, which would"
                " outlive it; pass the array to a new optimizer, or use a schedule"
            )
        recompiles = self._engine.needs_recompilation(hyperparameters, key)
        changes = [(self, (glob, key), hyperparameters, recompiles)]
        model, has_run = self._engine.model, partial(is_initialized, self._state)
        check_assignment(self.hyperparameters, hyperparameters, key, glob, model, has_run)
        for reference, prefix in self._wrappers:
            if wrapper := reference():
                group = wrapper.hyperparameters.translate_group(glob, hyperparameters)
                changes += wrapper._validate_change(prefix + key, value, group, locks)
        return changes

    @contextmanager
    def _use_functional_state(self, state: OptimizerState) -> Iterator[None]:
        previous = self.hyperparameters
        with self._settings.use_functional_state(state):
            if not self._state.has_parameters:
                self._update_wrapped_optimizers(previous)
            yield

    def _flatten_trainable(self, model: Tree) -> FlattenedTree:
        """Return the leaves that could have a gradient. Quantized layers also hold integers."""
        flattened = pair_leaves(get_weights(model, trainable=True), model, "parameter")
        indices = [
            index
            for index, leaf in enumerate(flattened.parameters)
            if not (get_adapter(leaf) and "int" in get_dtype_name(leaf))
        ]
        return self._stepper.merge_ties(flattened.select_leaves(indices))[0]

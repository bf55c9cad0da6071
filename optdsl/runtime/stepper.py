"""An optimizer's three kinds of step: `update`, `apply_gradients` and the functional `apply`."""

__lazy_modules__ = ["optdsl.runtime.closures.release", "optdsl.runtime.closures.substeps"]

import sys
from collections.abc import Callable, Mapping
from typing import Any

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error
from optdsl.runtime.closures.release import run_with_release, select_segments
from optdsl.runtime.closures.substeps import run_with_closure
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation
from optdsl.runtime.fast_path import FastPath, StepSpecs
from optdsl.runtime.state.tree import OptimizerState
from optdsl.runtime.tied_weights import TiedWeights
from optdsl.trees.flattened_tree import FlattenedTree, pair_leaves
from optdsl.trees.tree_spec import Tree, unflatten_tree

type Closure = Callable[..., Any] | None

_DONATE_ALL = Donation(parameters=True, state=True)
_DONATE_STATE = Donation(state=True)
_DONATE_NOTHING = Donation()


def _make_atomic[*Ts, R](method: Callable[["Stepper", *Ts], R]) -> Callable[["Stepper", *Ts], R]:
    """Keep other threads and signal handlers from seeing part of a step."""

    def call_method(stepper: "Stepper", *arguments: *Ts) -> R:
        with stepper._engine.lock:
            return stepper._engine.signals.run_atomically(method, stepper, *arguments)

    return call_method


class Stepper:
    """Adds tied weights, the step count and the fast path to the steps of an `Engine`."""

    def __init__(self, engine: Engine, state: OptimizerState) -> None:
        self._engine, self._state = engine, state
        self._update_fast_path = FastPath(engine, in_place=True, counts_steps=True)
        # It records only the steps that cannot release gradients.
        self._minimize_fast_path = FastPath(engine, in_place=True, counts_steps=True)
        self._apply_fast_path = FastPath(engine, in_place=False, counts_steps=True)

    @_make_atomic
    def update_model(
        self,
        model: Tree,
        gradients: Tree,
        inputs: Mapping[str, Any],
        closure: Closure,
        losses: list[Array] | None,
    ) -> None:
        """`losses` are the results of the loss function, if the step may release its gradients."""
        fast_path = self._update_fast_path if losses is None else self._minimize_fast_path
        if fast_path.try_run_step(gradients, model, self._state, inputs):
            return
        with self._engine.report_errors():
            flattened, ties = self.merge_ties(pair_leaves(gradients, model))
            rebinds = not flattened.adapter.is_mutable
            if rebinds and not isinstance(model, dict | list):
                actual = "a tuple" if isinstance(model, tuple) else "a bare MLX array"
                raise Error(f"`update` cannot rebind {actual}; use `apply_gradients`")
            if ties and not rebinds:
                ties.check_aliases_writable()
            self._run_step(flattened, self._state, inputs, _DONATE_ALL, closure, losses)
        if rebinds:
            flattened.assign_parameters()
        elif ties:
            ties.copy_to_aliases()
        if flattened.parameters and not ties:
            specs = StepSpecs(flattened.spec, flattened.spec)
            fast_path.record_step(gradients, model, self._state, inputs, specs)

    @_make_atomic
    def apply_gradients(
        self, gradients: Tree, parameters: Tree, inputs: Mapping[str, Any], closure: Closure
    ) -> Tree:
        if results := self._apply_fast_path.try_run_step(
            gradients, parameters, self._state, inputs
        ):
            return unflatten_tree(*results, parameters)
        with self._engine.report_errors():
            return self._compute_parameters(
                gradients, parameters, self._state, inputs, _DONATE_STATE, closure
            )

    @_make_atomic
    def apply_functional_step(
        self,
        gradients: Tree,
        parameters: Tree,
        state: OptimizerState,
        inputs: Mapping[str, Any],
        closure: Closure,
    ) -> Tree:
        """Return new parameters. The entries of `state` are replaced, and no array is written."""
        return self._compute_parameters(
            gradients, parameters, state, inputs, _DONATE_NOTHING, closure
        )

    def merge_ties(self, flattened: FlattenedTree) -> tuple[FlattenedTree, TiedWeights | None]:
        if not self._engine.options.tied:
            return flattened, None
        ties = TiedWeights(self._engine.options.canonical_names, flattened)
        return ties.merged, ties

    def _compute_parameters(
        self,
        gradients: Tree,
        parameters: Tree,
        state: OptimizerState,
        inputs: Mapping[str, Any],
        donation: Donation,
        closure: Closure,
    ) -> Tree:
        flattened, ties = self.merge_ties(pair_leaves(gradients, parameters))
        self._run_step(flattened, state, inputs, donation, closure)
        if ties:
            return ties.build_result_tree()
        if donation.state and flattened.parameters:
            specs = StepSpecs(flattened.spec, flattened.spec)
            self._apply_fast_path.record_step(gradients, parameters, state, inputs, specs)
        return unflatten_tree(flattened.spec, flattened.parameters, parameters)

    def _run_step(
        self,
        flattened: FlattenedTree,
        state: OptimizerState,
        inputs: Mapping[str, Any],
        donation: Donation,
        closure: Closure,
        losses: list[Array] | None = None,
    ) -> None:
        if "learning_rate" in state.tree:
            raise Error(
                "`learning_rate` is not an entry of this state; remove it, and set the attribute"
            )
        capture = self._engine.capture
        capture.detect_uncaptured_state(state, flattened)
        if losses and (segments := select_segments(self._engine, flattened, state, inputs, losses)):
            is_traced = run_with_release(self._engine, flattened, state, inputs, losses, segments)
        elif self._engine.evaluates_model:
            is_traced = run_with_closure(self._engine, flattened, state, inputs, donation, closure)
        else:
            is_traced = self._engine.run_step(flattened, state, inputs, donation)
        if not flattened.parameters and _is_inside_compile():
            # A compiled function advances only a `step` that is an MLX array.
            self._engine.allocate_state((), state, load_adapter("mlx"), 0)
        # Without gradients, it is unknown whether `step` is traced.
        state.increment_step(is_traced or not flattened.parameters)
        if is_traced:
            capture.record_traced_step(
                state, flattened.parameters, is_functional=not donation.state
            )


def _is_inside_compile() -> bool:
    if not sys.modules.get("mlx.core") or not (mlx := load_adapter("mlx")).may_be_tracing():
        return False
    return mlx.get_trace_kind().is_compile

"""The part of `Optimizer` that holds its state, and saves and loads it."""

from __future__ import annotations

__lazy_modules__ = ["optdsl.runtime.conversion.rewrapping", "optdsl.runtime.facts.migrations"]

import os
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import wraps
from itertools import product
from typing import Any, Concatenate, Self

from optdsl.api.run_settings import RunSettings, Settings, get_target_value
from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error
from optdsl.runtime.conversion.loading import conform_state
from optdsl.runtime.conversion.rewrapping import rename_descriptions
from optdsl.runtime.engine import Engine
from optdsl.runtime.facts.migrations import migrate_descriptions
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state import checkpoint, safetensors_io
from optdsl.runtime.state.checksums import compute_checksums, verify_checksums
from optdsl.runtime.state.tree import OptimizerState, convert_state_tree
from optdsl.trees.tree_spec import Tree, flatten_tree


def hold_lock[T: StateOwner, **P, R](
    method: Callable[Concatenate[T, P], R],
) -> Callable[Concatenate[T, P], R]:
    """Keep the steps of other threads from running during `method`."""

    @wraps(method)
    def call_method(self: T, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        with self._engine.lock:
            return method(self, *arguments, **keywords)

    return call_method


class StateOwner:
    def __init__(
        self, hyperparameters: Hyperparameters, options: Options, settings: Settings | None = None
    ) -> None:
        """`settings` are those of an optimizer that this one copies."""
        self._engine = Engine(hyperparameters, options)
        self._wrappers: list[tuple[weakref.ref[Self], str]] = []
        self._wrapped: dict[str, Self] = {}
        """By the prefix of their arguments. They pass on the changes of those that they wrap."""
        self._state = OptimizerState(
            hyperparameters.name, on_replace=self._engine.capture.force_retrace
        )
        self._settings = RunSettings(self._engine, self._state, settings)

    @hold_lock
    def __getstate__(self) -> dict[str, Any]:
        self._load_foreign_settings()
        sharding = self._engine.sharding
        # Another thread may update the arrays before the pickler reads them.
        tree = convert_state_tree(self._state.tree, self._state.adapter or NUMPY, copy=True)
        return {
            "arguments": (self.hyperparameters, self.options, self._settings.current),
            "initial_arguments": self._settings.export_initial_arguments(),
            "is_seed_provisional": self._settings.is_seed_provisional,
            "wrapped": self._wrapped,
            "state": tree,
            "checksums": compute_checksums(_flatten_by_name(tree)),
            "rank_assignments": sharding.assignments if sharding else {},
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        verify_checksums(_flatten_by_name(saved["state"]), saved["checksums"], is_strict=False)
        type(self).__init__(self, *saved["arguments"])
        self._settings.initial_arguments = saved["initial_arguments"]
        self._settings.is_seed_provisional = saved["is_seed_provisional"]
        for prefix, inner in saved["wrapped"].items():
            inner.register_wrapper(self, prefix)
        if saved["state"]:
            self._state.copy_from(self._parse_functional_state(saved["state"]))
            self._state.is_newly_loaded = False
        if self._engine.sharding:
            self._engine.sharding.assignments.update(saved["rank_assignments"])

    @property
    def hyperparameters(self) -> Hyperparameters:
        self._load_foreign_settings()
        return self._engine.hyperparameters

    @property
    def options(self) -> Options:
        return self._settings.options

    @property
    @hold_lock
    def run_seed(self) -> int | None:
        """The `seed` option, or else the seed that was drawn or loaded."""
        self._finalize_settings()
        return self._engine.options.seed

    @property
    @hold_lock
    def state(self) -> dict[str, Any]:
        """Always the same dict, so that `mx.compile` can capture it. Assigning copies into it."""
        state = self._get_own_state("`state`")
        self._finalize_settings()
        if state.settings and not state.tree:
            # The caller may save the tree before the first update, with MLX's functions.
            adapter = load_adapter("mlx") if sys.modules.get("mlx.core") else NUMPY
            state.replace_tree(state.create_empty_tree(adapter))
        return state.tree

    @state.setter
    @hold_lock
    def state(self, tree: Tree) -> None:
        loaded = self._conform_state(checkpoint.parse_unsharded_state_tree(self._state.rule, tree))
        if loaded.tree:
            self._load_state(loaded, self._validate_state(loaded))
        else:
            self._get_own_state("a reset")
            self._settings.reset_run()

    @hold_lock
    def state_dict(self) -> dict[str, Array]:
        """Return a copy of the state under flat names, which are the same on every backend."""
        flat = self._flatten_state("`state_dict`")
        return convert_state_tree(flat, self._state.adapter or NUMPY, copy=True)

    @hold_lock
    def load_state_dict(self, flat: Mapping[str, Array], *, verify: bool = True) -> None:
        """Replace the state by a result of `state_dict`. `verify=False` ignores its checksums."""
        loaded = self._conform_state(checkpoint.parse_state_dict(self._state.rule, flat))
        hyperparameters = self._validate_state(loaded)
        if verify:
            checkpoint.verify_state_dict(flat, is_strict=False)
        self._load_state(loaded, hyperparameters)

    @hold_lock
    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. A failure at any point leaves the old file intact."""
        flat = self._flatten_state("`save_state`")
        safetensors_io.save_checkpoint(path, flat, self.hyperparameters, self.options)

    def load_state(self, path: str | os.PathLike[str]) -> None:
        """Replace the state by a file's. One warning lists the saved settings that differ."""
        flat, saved_settings = safetensors_io.load_checkpoint(path)
        with self._engine.lock:
            try:
                saved = checkpoint.parse_state_dict(self._state.rule, flat)
                loaded = self._conform_state(saved)
                checkpoint.verify_state_dict(flat, is_strict=True)
                hyperparameters = self._validate_state(loaded)
            except Error as error:
                raise Error(f"cannot load `{path}`: {error}") from None
            settings = safetensors_io.describe_settings(hyperparameters, self.options)
            if saved.rule != loaded.rule:
                renamed = rename_descriptions(saved_settings, settings, saved.rule, hyperparameters)
                saved_settings = {"the rule": saved.rule, **renamed}
                settings = {"the rule": loaded.rule, **settings}
            if saved.is_format_1:
                saved_settings = migrate_descriptions(saved_settings, hyperparameters)
            safetensors_io.warn_about_changed_settings(
                path, saved_settings, settings, hyperparameters
            )
            self._load_state(loaded, hyperparameters)

    def register_wrapper(self, wrapper: Self, prefix: str) -> None:
        """Pass later changes of this optimizer's arguments to `wrapper`, under `prefix`."""
        self._wrappers = [entry for entry in self._wrappers if entry[0]()]
        self._wrappers.append((weakref.ref(wrapper), prefix))
        wrapper._wrapped[prefix] = self

    def _get_own_state(self, operation: str) -> OptimizerState:
        """Raise if only a wrapper of this optimizer has a state."""
        if not self._state.has_parameters and (wrapper := self._find_wrapper_with_state()):
            raise Error(
                f"the state of this `{self._state.rule}` is held by its wrapper"
                f" `{wrapper._state.rule}`; apply {operation} to the wrapper"
            )
        return self._state

    def _find_wrapper_with_state(self) -> Self | None:
        for reference, _ in self._wrappers:
            if wrapper := reference():
                if wrapper._state.has_parameters:
                    return wrapper
                if outer := wrapper._find_wrapper_with_state():
                    return outer
        return None

    def _prepare_update(self) -> None:
        if not self._state.has_parameters or self._state.has_foreign_settings:
            with self._engine.lock:
                self._check_wrapped_states(self._state.rule)
                self._finalize_settings()

    def _check_wrapped_states(self, wrapper_name: str) -> None:
        """Raise if the first update of a wrapper would ignore a loaded state."""
        for inner in self._wrapped.values():
            if inner._state.is_newly_loaded and inner._state.has_parameters:
                raise Error(
                    f"a state was loaded into the wrapped `{inner._state.rule}`, but its wrapper"
                    f" `{wrapper_name}` holds the state of both; save and load the wrapper"
                )
            inner._check_wrapped_states(wrapper_name)

    def _finalize_settings(self) -> None:
        self._load_foreign_settings()
        self._settings.finalize_seed()

    def _load_foreign_settings(self) -> None:
        """Treat `optimizer.state.update(tree)` as a load, if `tree` has other settings."""
        if self._state.has_foreign_settings:
            with self._engine.lock:
                # Another thread may have been changing the settings.
                if self._state.has_foreign_settings:
                    loaded = self._parse_functional_state(self._state.tree)
                    self._load_state(loaded, self._validate_state(loaded))

    def _flatten_state(self, operation: str) -> dict[str, Array]:
        state = self._get_own_state(operation)
        self._finalize_settings()
        return checkpoint.add_checksums(self._engine.flatten_state(state))

    def _validate_state(self, loaded: OptimizerState) -> Hyperparameters:
        """Return the hyperparameters that loading gives."""
        self._get_own_state("the load")
        return self._settings.validate_loaded_state(loaded)

    def _load_state(self, loaded: OptimizerState, hyperparameters: Hyperparameters) -> None:
        def replace_run() -> None:
            self._engine.signals.defer_handlers()
            previous = self._engine.hyperparameters
            self._settings.load_state(loaded, hyperparameters)
            self._update_wrapped_optimizers(previous)

        self._engine.signals.run_atomically(replace_run)

    def _update_wrapped_optimizers(self, previous: Hyperparameters) -> None:
        """Pass on each change since `previous`, for `inner.learning_rate *= 0.5` to start from."""
        if (current := self._engine.hyperparameters) is previous:
            return
        for prefix, inner in self._wrapped.items():
            if inner._state.has_parameters:
                continue
            original = inner.hyperparameters
            for glob, key in product([None, *original.groups], original.signature):
                target = current.translate_group(glob, original), prefix + key
                if (value := get_target_value(current, target)) != get_target_value(
                    previous, target
                ):
                    changed = inner.hyperparameters.restore_value(key, value, glob)
                    inner._settings.assign_value((glob, key), changed, recompiles=True)
            inner._update_wrapped_optimizers(original)

    def _parse_functional_state(self, tree: Tree) -> OptimizerState:
        # With sharding, the functional API passes this rank's shard from step to step.
        if self._engine.sharding:
            return self._conform_state(checkpoint.parse_state_tree(self._state.rule, tree))
        return self._conform_state(checkpoint.parse_unsharded_state_tree(self._state.rule, tree))

    def _conform_state(self, saved: OptimizerState) -> OptimizerState:
        return conform_state(saved, self._engine.hyperparameters, self.options)


def _flatten_by_name(tree: Tree) -> dict[str, Array]:
    spec, leaves = flatten_tree(tree)
    return dict(zip(spec.names, leaves, strict=True))

"""Holds a rule's arguments, and the rule as lowered for each tree of parameters."""

from __future__ import annotations

import operator
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from optdsl.compiler import ParameterSpec, list_declared_inputs, list_defaulted_inputs
from optdsl.compiler.rule_features import evaluates_model
from optdsl.ir.types import DType
from optdsl.lru import LruList
from optdsl.runtime.compile_capture import CompileCapture
from optdsl.runtime.facts.resolver import FactResolver
from optdsl.runtime.model_wide.global_states import check_global_states, list_global_labels
from optdsl.runtime.parameters import (
    specialize_parameters,
)
from optdsl.runtime.progress import announce_slow_compilation
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.specialization import Specialization, needs_recompilation
from optdsl.runtime.state.tree import OptimizerState
from optdsl.runtime.validation import (
    build_parameter_specs,
    get_input_dtype,
)
from optdsl.trees.flattened_tree import FlattenedTree

if TYPE_CHECKING:
    from optdsl.runtime.distributed.sharding import Sharding

_SPECIALIZATION_CACHE_SIZE = 16
_GET_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")


class Specializer:
    """The part of an `Engine` that does not depend on a backend, and that runs no step."""

    def __init__(self, hyperparameters: Hyperparameters, options: Options) -> None:
        self.hyperparameters, self.options = hyperparameters, options
        self.specializations = LruList[Specialization](_SPECIALIZATION_CACHE_SIZE)
        self.resolver = FactResolver(hyperparameters, options)
        self.capture = CompileCapture()
        self.sharding = None if options.shard is None else _create_sharding(options.shard)

    def specialize_tree(
        self,
        flattened: FlattenedTree,
        state: OptimizerState | None,
        inputs: Mapping[str, Any] | None = None,
        is_checked: bool = False,
    ) -> Specialization:
        """Return the rule as it applies to these leaves, which are validated when they are new.

        `is_checked` is true for a shard of a model that has step checks, perhaps on another rank.
        """
        leaves = flattened.parameters + flattened.gradients
        input_dtype, given_inputs = (
            get_input_dtype(inputs or {}),
            self.select_given_inputs(inputs or ()),
        )
        try:
            array_types = list(map(type, leaves)), list(map(_GET_SHAPE_AND_DTYPE, leaves))
            signature: object = (flattened.spec, input_dtype, given_inputs, is_checked, array_types)
        except AttributeError:
            signature = None  # `build_parameter_specs` names the leaf that is not an array.
        candidates, get_key = [], partial(self.resolver.get_source_key, flattened, state)
        for cached in self.specializations:
            if cached.signature == signature:
                if not cached.depends_on_state or cached.source_key == get_key():
                    return self.specializations.mark_used(cached)
                candidates.append(cached)
        specs = self.describe_tree(flattened, state, input_dtype, given_inputs)
        with announce_slow_compilation(self.hyperparameters.name):
            built = self._build_specialization(signature, specs, state, is_checked)
        result = next((c for c in candidates if c.parameters == built.parameters), built)
        result.source_key = get_key() if result.depends_on_state else None
        return self.specializations.mark_used(result)

    def describe_tree(
        self,
        flattened: FlattenedTree,
        state: OptimizerState | None,
        input_dtype: DType | None = None,
        given_inputs: frozenset[str] = frozenset(),
    ) -> list[ParameterSpec]:
        """Validate these leaves, and return them with their groups and facts."""
        specs = build_parameter_specs(flattened, self.options, input_dtype, given_inputs)
        specs = self.resolver.assign_groups(specs, flattened.parameters, self.hyperparameters)
        keys = self.list_state_keys(state) if state else ()
        return self.resolver.describe_parameters(
            specs, self.hyperparameters, flattened, state, keys
        )

    def select_given_inputs(self, names: Collection[str]) -> frozenset[str]:
        """Return those of the input `names` that replace a default."""
        normalized = frozenset(unicodedata.normalize("NFKC", name) for name in names)
        return normalized and normalized & self.defaulted_inputs

    @cached_property
    def defaulted_inputs(self) -> frozenset[str]:
        return list_defaulted_inputs(list(self.hyperparameters.definitions.values()))

    @cached_property
    def declared_inputs(self) -> Collection[str]:
        return list_declared_inputs(list(self.hyperparameters.definitions.values()))

    @cached_property
    def evaluates_model(self) -> bool:
        return evaluates_model(self.hyperparameters.definitions.values())

    def list_state_keys(self, state: OptimizerState) -> Collection[str]:
        """Return the keys of the parameters that have a state, on any rank."""
        keys = state.layout.locations.keys()
        return keys | self.sharding.list_assigned_keys(state) if self.sharding else keys

    def needs_recompilation(self, hyperparameters: Hyperparameters, key: str) -> bool:
        """Validate the new value of the argument `key`, and return whether it changes the code."""
        parameters = [p for cached in self.specializations for p in cached.distinct_parameters]
        parameters += [p for executable in self.capture.executables for p in executable.parameters]
        recompiles = needs_recompilation(parameters, self.hyperparameters, hyperparameters, key)
        for cached in self.specializations if hyperparameters.groups else ():
            specs = [p.spec for p in cached.distinct_parameters if list_global_labels(p.lowered)]
            check_global_states(specialize_parameters(specs, hyperparameters), hyperparameters)
        return recompiles

    def set_hyperparameters(
        self, hyperparameters: Hyperparameters, state: OptimizerState, recompiles: bool
    ) -> None:
        """Use `hyperparameters` in every later step, compiled ones included."""
        previous, self.hyperparameters = self.hyperparameters, hyperparameters
        if recompiles:
            renewed = [
                self._build_specialization(s.signature, s.specs, state, s.is_checked)
                for s in self.specializations
            ]
            self.specializations = LruList(_SPECIALIZATION_CACHE_SIZE, renewed)
        self.capture.apply_change(previous, hyperparameters, state, recompiles)

    def set_seed(self, seed: int, state: OptimizerState) -> None:
        """Use `seed` in every later step, compiled ones included."""
        if seed != self.options.seed:
            for specialization in self.specializations:
                specialization.switch_seed(self.options.seed, seed)
            self.options = replace(self.options, seed=seed)
            hyperparameters = self.hyperparameters
            self.capture.apply_change(hyperparameters, hyperparameters, state, recompiles=True)
            # A new version ends the fast path.
            state.version = object()

    def _build_specialization(
        self,
        signature: object,
        specs: list[ParameterSpec],
        state: OptimizerState | None,
        is_checked: bool,
    ) -> Specialization:
        keys = self.list_state_keys(state) if state else ()
        parameters, depends_on_state = self.resolver.specialize_parameters(
            specs, self.hyperparameters, state, keys, is_checked
        )
        check_global_states(parameters, self.hyperparameters)
        return Specialization(signature, specs, parameters, depends_on_state, is_checked)


def _create_sharding(group: Any) -> Sharding:
    # This module imports MLX, which is optional.
    from optdsl.runtime.distributed.sharding import Sharding

    return Sharding(group)

"""Specializes a rule for the facts of a tree and a state, and keeps the state's record current."""

from __future__ import annotations

# Most rules read no fact.
__lazy_modules__ = [
    "optdsl.runtime.facts.inference",
    "optdsl.runtime.facts.resolution",
    "optdsl.runtime.facts.siblings",
]

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache

from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.compiler import ParameterSpec
from optdsl.compiler.read_facts import list_read_facts
from optdsl.compiler.rule_features import reads_siblings
from optdsl.diagnostics.errors import Error
from optdsl.runtime.facts.inference import InferredFacts, infer_facts
from optdsl.runtime.facts.omitted_states import omit_unread_states
from optdsl.runtime.facts.resolution import resolve_facts, restate_facts, update_record
from optdsl.runtime.facts.siblings import add_siblings, describe_siblings
from optdsl.runtime.parameters import (
    SpecializedParameter,
    collect_state_specs,
    specialize_parameters,
)
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options, get_state_storage
from optdsl.runtime.state.fact_record import get_fact_text, parse_fact_record, set_fact_text
from optdsl.runtime.state.layout import PACKS, PARAMETERS, SCALARS
from optdsl.runtime.state.tree import OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import Tree, TreeSpec, flatten_tree


class FactResolver:
    def __init__(self, hyperparameters: Hyperparameters, options: Options) -> None:
        self._options = options
        self.read_facts = list_read_facts(hyperparameters.definitions.values())
        """Those that the rule can read. The others keep their defaults, at no cost."""
        self.reads_siblings = reads_siblings(hyperparameters.definitions.values())
        self.original_model: Tree = None
        """The tree to infer facts from, if the steps receive copies of its arrays by name."""
        self.module_facts: InferredFacts | None = None
        """Replaces inference from the tree, if the modules are not part of it."""
        self._last_recorded: tuple[str, Sequence[SpecializedParameter]] = ("", ())

    def assign_groups(
        self, specs: list[ParameterSpec], arrays: Sequence[Array], hyperparameters: Hyperparameters
    ) -> list[ParameterSpec]:
        """Return `specs` with the outcomes of the group functions, and each group's storage."""
        if not (hyperparameters.predicates or hyperparameters.group_options):
            return specs
        results = []
        for spec, array in zip(specs, arrays, strict=True):
            groups = hyperparameters.match_predicates(spec.name, array)
            options = hyperparameters.get_group_options(spec.name, groups)
            storage = get_state_storage(options.get("state_dtype", self._options.state_dtype))
            results.append(replace(spec, predicate_groups=groups, state_dtype=storage))
        return results

    def describe_parameters(
        self,
        specs: list[ParameterSpec],
        hyperparameters: Hyperparameters,
        flattened: FlattenedTree | None,
        state: OptimizerState | None,
        state_keys: Collection[str],
    ) -> list[ParameterSpec]:
        """Return `specs` with their facts. Without `flattened`, their present ones are inferred."""
        if self.reads_siblings and flattened:
            specs = add_siblings(specs, self.get_model(flattened))
        if not self.read_facts:
            return specs

        @cache
        def get_inferred_facts() -> InferredFacts:
            return self.infer_facts(flattened) if flattened else restate_facts(specs)

        recorded_keys = set(state_keys) - state.provisional_keys if state else set()
        record = parse_fact_record(get_fact_text(state.tree) if state else "")
        return resolve_facts(
            specs, hyperparameters, self._options, get_inferred_facts, record, recorded_keys
        )

    def specialize_parameters(
        self,
        specs: list[ParameterSpec],
        hyperparameters: Hyperparameters,
        state: OptimizerState | None,
        state_keys: Collection[str],
        is_checked: bool = False,
    ) -> tuple[list[SpecializedParameter], bool]:
        """Return the rule for each parameter, and whether another state or tree could change it."""
        parameters = specialize_parameters(
            specs,
            hyperparameters,
            self._options.check_finite,
            check_indices=True,
            is_checked=is_checked,
        )
        labels = parse_fact_record(get_fact_text(state.tree) if state else "").omitted
        parameters, has_unread = omit_unread_states(parameters, hyperparameters, labels, state_keys)
        return parameters, has_unread or bool(self.read_facts) or self.reads_siblings

    def infer_facts(self, flattened: FlattenedTree) -> InferredFacts:
        if self.module_facts:
            return self.module_facts
        model, spec, arrays = self._flatten_model(flattened)
        return infer_facts(model, spec, arrays, self._options.layout, "role" in self.read_facts)

    def get_source_key(self, flattened: FlattenedTree, state: OptimizerState | None) -> object:
        """Return a value that is equal for all trees and states that give the same facts."""
        # A cached `TreeSpec` belongs to one arrangement of module types.
        needs_spec = self.read_facts and not _is_flat_tree(self.get_model(flattened), flattened)
        spec = self._flatten_model(flattened)[1] if needs_spec else None
        tree, provisional_count = (state.tree, len(state.provisional_keys)) if state else ({}, 0)
        state_keys = [*tree.get(PARAMETERS, ()), *tree.get(PACKS, ())]
        siblings = self.reads_siblings and describe_siblings(self.get_model(flattened))
        return id(spec), spec, get_fact_text(tree), state_keys, provisional_count, siblings

    @contextmanager
    def record_facts(
        self,
        state: OptimizerState,
        parameters: Sequence[SpecializedParameter],
        adapter: ArrayAdapter,
    ) -> Iterator[None]:
        """Record the facts of `parameters`, unless the block fails to allocate their states."""
        old_text, (text, last_parameters) = get_fact_text(state.tree), self._last_recorded
        if not (self.read_facts or any(parameter.omitted_labels for parameter in parameters)):
            text = old_text
        elif parameters is not last_parameters or old_text != text:
            record = update_record(parse_fact_record(old_text), parameters, self.read_facts)
            self._last_recorded = (text := record.format_text()), parameters
        with nullcontext() if text == old_text else state.roll_back_on_error():
            if text != old_text:
                _replace_record(state, text, state.adapter or adapter)
            yield

    def get_model(self, flattened: FlattenedTree) -> Tree:
        return flattened.model if self.original_model is None else self.original_model

    def _flatten_model(self, flattened: FlattenedTree) -> tuple[Tree, TreeSpec, list[Array]]:
        model = self.get_model(flattened)
        # A step visits only the paths that have gradients, so the rest may be invalid.
        with suppress(Error):
            return model, *flatten_tree(model)
        return model, flattened.spec, flattened.parameters


def _is_flat_tree(model: Tree, flattened: FlattenedTree) -> bool:
    """Return whether `model` is a dict of the step's leaves, and so adds nothing to their names."""
    paths = flattened.spec.paths
    return type(model) is dict and len(model) == len(paths) == sum(map(len, paths))


def discard_provisional_states(
    state: OptimizerState, parameters: Sequence[SpecializedParameter]
) -> None:
    """Delete each initial state that `init` created for other facts than those of `parameters`."""
    specs, keys = collect_state_specs(parameters), set()
    layout = state.layout
    for key in state.provisional_keys & specs.keys() & layout.locations.keys():
        expected = {spec.label: spec.shape for spec in specs[key] if spec.shape is not None}
        labels = {spec.label for spec in specs[key] if spec.shape is None}
        if layout.get_shapes(key) != expected or not labels <= state.tree[SCALARS].keys():
            keys.add(key)
    state.remove_parameters(keys, specs)


def _replace_record(state: OptimizerState, text: str, adapter: ArrayAdapter) -> None:
    tree = dict(state.tree or state.create_empty_tree(adapter))
    set_fact_text(tree, text, adapter)
    state.replace_tree(tree)

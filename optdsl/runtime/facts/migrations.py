"""Converts a state that an earlier version of a rule has saved, as `library/migrations.toml` says.

A state does not record which rules its rule calls, so it is converted once the rule is lowered for
its parameters. A migration applies only to a state that does not fit them otherwise.
"""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from optdsl.compiler import LIBRARY_DIRECTORY, InlinedCall
from optdsl.ir.labels import GLOBAL_PREFIX, METRIC_PREFIX, OVERRIDE_PREFIX
from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.facts.omitted_states import conform_omitted_states
from optdsl.runtime.facts.resolver import discard_provisional_states
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.state.descriptors import (
    create_empty_array,
    read_block_layouts,
    write_descriptors,
)
from optdsl.runtime.state.layout import PARAMETERS, SCALARS
from optdsl.runtime.state.storage import STATELESS
from optdsl.runtime.state.tree import OptimizerState, copy_dicts


def migrate_state(state: OptimizerState, parameters: Sequence[SpecializedParameter]) -> None:
    """Convert the entries of `parameters`, and add or remove the scalars that only report."""
    if not (state.adapter and state.has_parameters):
        return
    discard_provisional_states(state, parameters)
    conform_omitted_states(state, parameters)
    migration, calls = _StateMigration(state, parameters), dict[InlinedCall, list[str]]()
    for parameter in migration.parameters.values():
        for call in parameter.lowered.calls:
            calls.setdefault(call, []).append(parameter.key)
    for call, keys in calls.items():
        migration.convert_call(call, keys, _load_migrations().get(call.name, {}))
    migration.replace_scalars()
    state.replace_tree(migration.tree)


def migrate_descriptions(
    descriptions: Mapping[str, str], hyperparameters: Hyperparameters
) -> dict[str, str]:
    """Return a format 1 file's descriptions of settings, with the defaults that replace its own."""
    migrated = dict(descriptions)
    for prefix, definition in hyperparameters.definitions.items():
        migration = _load_migrations().get(definition.declaration.name.text, {})
        for name, old_default in migration.get("defaults", {}).items():
            key = prefix + name
            if key in hyperparameters.signature and migrated.get(key) == repr(old_default):
                default = hyperparameters.signature[key].literal_default
                if hyperparameters.values.get(key) == default:
                    migrated[key] = repr(default)
    return migrated


@functools.cache
def _load_migrations() -> Mapping[str, Mapping[str, Any]]:
    return tomllib.loads((LIBRARY_DIRECTORY / "migrations.toml").read_text(encoding="utf-8"))


def _is_report_label(label: str) -> bool:
    return label.startswith((METRIC_PREFIX, OVERRIDE_PREFIX))


class _StateMigration:
    def __init__(self, state: OptimizerState, parameters: Sequence[SpecializedParameter]) -> None:
        assert state.adapter
        self.tree, self._adapter, self._slots = (
            copy_dicts(state.tree),
            state.adapter,
            state.get_slots(),
        )
        self.parameters = {p.key: p for p in parameters if p.key in self._slots}
        self._scalars = self.tree[SCALARS]
        self._scalar_specs = {
            spec.label: spec
            for p in parameters
            for spec in p.list_state_specs()
            if spec.shape is None
        }
        self._obsolete_labels = set(filter(_is_report_label, self._scalars))

    def convert_call(
        self, call: InlinedCall, keys: list[str], migration: Mapping[str, Any]
    ) -> None:
        """`keys` are the parameters for which the rule makes `call`."""

        def get_label(name: str) -> str:
            return call.counter_label if name == STEP_LABEL else call.prefix + name

        # A state that has gained a wrapper has a counter for its call, which may be unread.
        self._obsolete_labels.add(call.counter_label)
        for name, old_name in migration.get("global", {}).items():
            label, old_label = GLOBAL_PREFIX + call.prefix + name, get_label(old_name)
            if (
                label in self._scalar_specs.keys() - self._scalars.keys()
                and old_label in self._scalars
            ):
                self._promote_scalar(label, old_label, call, keys)
            self._obsolete_labels.add(old_label)
        for label in map(get_label, migration.get("removed", ())):
            self._obsolete_labels.add(label)
            for key in keys:
                self._remove_tensor(key, label)

    def replace_scalars(self) -> None:
        # A parameter that this step omits may need a scalar that the others do not.
        if len(self.parameters) == len(self._slots):
            for label in self._obsolete_labels - self._scalar_specs.keys():
                self._scalars.pop(label, None)
        for label in sorted(self._scalar_specs.keys() - self._scalars.keys()):
            if _is_report_label(label):
                self._fill_vector(label, self._scalar_specs[label].initial_value)

    def _promote_scalar(
        self, label: str, old_label: str, call: InlinedCall, keys: list[str]
    ) -> None:
        """Take the value of the parameter that has run `call` most often."""
        xp = self._adapter.module
        slots = xp.array(sorted(self._slots[key] for key in keys))
        counts = self._scalars.get(call.counter_label, self._scalars[STEP_LABEL])
        values = xp.take(self._scalars[old_label], slots)
        self._fill_vector(label, xp.take(values, xp.argmax(xp.take(counts, slots))))

    def _fill_vector(self, label: str, value: Any) -> None:
        dtype = self._adapter.get_dtype(self._scalar_specs[label].dtype.array_dtype)
        self._scalars[label] = self._adapter.module.full((len(self._slots),), value, dtype)

    def _remove_tensor(self, key: str, label: str) -> None:
        """Format 1 has no packs, so only a parameter's own entry can have an obsolete state."""
        entry, specs = self.tree[PARAMETERS].get(key, {}), self.parameters[key].list_state_specs()
        if label in entry and all(spec.label != label for spec in specs):
            del entry[label]
            write_descriptors(entry, read_block_layouts(entry), self._adapter)
            if not entry:
                entry[STATELESS] = create_empty_array((0,), self._adapter)

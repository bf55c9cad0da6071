"""Omits the states that the current arguments never read, and restores them when those change.

A state that already has such an entry keeps it, unless its record declares the label as omitted.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from optdsl.compiler.specialize import list_unread_states, omit_states
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.state.fact_record import get_fact_text, parse_fact_record
from optdsl.runtime.state.layout import PACKS, PARAMETERS
from optdsl.runtime.state.storage import STATELESS, allocate_state
from optdsl.runtime.state.tree import OptimizerState, copy_dicts


def omit_unread_states(
    parameters: Sequence[SpecializedParameter],
    hyperparameters: Hyperparameters,
    declared_labels: Collection[str],
    state_keys: Collection[str],
) -> tuple[list[SpecializedParameter], bool]:
    """Return `parameters` without their unread states, and whether any has such a state."""
    unread_labels = {
        (lowered, globs): list_unread_states(lowered, hyperparameters.get_numeric_values(globs))
        for lowered, globs in {(p.lowered, p.globs) for p in parameters}
    }
    if not any(unread_labels.values()):
        return list(parameters), False

    def omit_labels(parameter: SpecializedParameter) -> SpecializedParameter:
        labels = unread_labels[parameter.lowered, parameter.globs]
        if parameter.key in state_keys:
            labels = labels.intersection(declared_labels)
        if not labels:
            return parameter
        lowered = omit_states(parameter.lowered, labels)
        return replace(
            parameter, lowered=lowered, omitted_labels=labels, complete_rule=parameter.lowered
        )

    return list(map(omit_labels, parameters)), True


def conform_omitted_states(
    state: OptimizerState, parameters: Sequence[SpecializedParameter]
) -> None:
    """Create or delete each state that is declared as omitted, as `parameters` require."""
    labels = set(parse_fact_record(get_fact_text(state.tree)).omitted)
    if not labels or not (adapter := state.adapter):
        return
    entries, has_changed = copy_dicts(state.layout.unpack_entries()), False
    for parameter in parameters:
        if (entry := entries.get(parameter.key)) is None:
            continue
        specs = [spec for spec in parameter.list_state_specs() if spec.shape is not None]
        required_labels = {spec.label for spec in specs}
        differing_labels = labels & (entry.keys() ^ required_labels)
        # Any other difference is an error, which the caller's next check reports.
        if differing_labels and required_labels <= entry.keys() | labels:
            for label in (*differing_labels, STATELESS):
                entry.pop(label, None)
            allocate_state(entry, specs, adapter)
            has_changed = True
    if has_changed:
        tree = {**state.tree, PARAMETERS: entries}
        tree.pop(PACKS, None)
        state.replace_tree(tree)

"""Combines the sources of a parameter's facts, and records the result in the state.

In order of precedence they are the groups, the options, the record of a state that has the
parameter, and the tree.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from optdsl.compiler import ParameterSpec
from optdsl.compiler.read_facts import list_read_facts
from optdsl.runtime.facts.inference import InferredFacts
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.fact_record import FactRecord, get_default_role
from optdsl.runtime.state.tree import escape_name


def resolve_facts(
    specs: Sequence[ParameterSpec],
    hyperparameters: Hyperparameters,
    options: Options,
    infer_facts: Callable[[], InferredFacts],
    record: FactRecord,
    recorded_keys: Collection[str],
) -> list[ParameterSpec]:
    """Return `specs` with the facts that the rule can read. `record` covers `recorded_keys`."""
    read_facts, resolved = list_read_facts(hyperparameters.definitions.values()), []
    layer_count = record.layer_count if recorded_keys else 0
    if "layer" in read_facts:
        layer_count = max(layer_count, max(infer_facts().layer_numbers.values(), default=-1) + 1)
    for spec in specs:
        name, key = spec.name, escape_name(spec.name)
        group_options = hyperparameters.get_group_options(name, spec.predicate_groups)
        facts: dict[str, Any] = {}
        if "batch_axes" in read_facts:
            count = _select_batch_axes(spec, group_options.get("batch_axes"), options.batch_axes)
            if count is None and key in recorded_keys and "batch_axes" not in record.unrecorded:
                count = min(record.batch_axes.get(key, 0), len(spec.shape))
            if count is None:
                is_ambiguous = len(spec.shape) == 3 and spec.shape[:2] != (1, 1)
                count = infer_facts().batch_axes.get(name, None if is_ambiguous else 0)
            facts["batch_axes"], facts["ignores_layout"] = count, record.ignores_layout
        if "role" in read_facts:
            role = group_options.get("role") or options.role
            if not role and key in recorded_keys and "role" not in record.unrecorded:
                role = record.roles.get(key) or get_default_role(name)
            facts["role"] = role or infer_facts().roles.get(name, "hidden")
        if "layer" in read_facts:
            outer_index = -1 if facts["role"] == "embedding" else layer_count
            facts["layer_index"] = infer_facts().layer_numbers.get(name, outer_index)
            facts["layer_count"] = layer_count
        resolved.append(replace(spec, **facts))
    return resolved


def _select_batch_axes(
    spec: ParameterSpec, group_count: int | None, default_count: int | None
) -> int | None:
    """A model mixes stacks with plain matrices, which the option for all parameters leaves so."""
    rank = len(spec.shape)
    if group_count is not None and group_count < rank:
        return group_count
    if default_count is not None and default_count <= max(rank - 2, 0):
        return default_count
    return None


def restate_facts(specs: Sequence[ParameterSpec]) -> InferredFacts:
    """Return the facts that `specs` have, for when their tree is not available."""
    return InferredFacts(
        {spec.name: spec.batch_axes for spec in specs if spec.batch_axes is not None},
        {spec.name: spec.role for spec in specs},
        {spec.name: spec.layer_index for spec in specs if 0 <= spec.layer_index < spec.layer_count},
        has_modules=False,
    )


def update_record(
    record: FactRecord, parameters: Sequence[SpecializedParameter], read_facts: Collection[str]
) -> FactRecord:
    """Return `record` with the facts and the omitted states of `parameters`."""
    batch_axes, roles = dict(record.batch_axes), dict(record.roles)
    layer_count, omitted = record.layer_count, set(record.omitted)
    for parameter in parameters:
        spec, key = parameter.spec, parameter.key
        omitted.update(parameter.omitted_labels)
        if "batch_axes" in read_facts:
            batch_axes.pop(key, None)
            if spec.batch_axes:
                batch_axes[key] = spec.batch_axes
        if "role" in read_facts:
            roles.pop(key, None)
            if spec.role != get_default_role(spec.name):
                roles[key] = spec.role
        if "layer" in read_facts:
            layer_count = spec.layer_count
    labels, ignores_layout = tuple(sorted(omitted)), record.ignores_layout
    return FactRecord(batch_axes, roles, layer_count, labels, ignores_layout=ignores_layout)

"""Checks that all parameters compute the same global states, and finds those that update them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optdsl.compiler import LoweredRule, compute_fingerprint, list_state_nodes
from optdsl.diagnostics.errors import Error
from optdsl.ir.labels import is_global_label
from optdsl.ir.nodes import Node, collect_ancestors, make_constant, substitute_operands
from optdsl.ir.ops import Op, OpKind
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.state.layout import StateLayout
from optdsl.runtime.state.replicas import Replica, locate_replica
from optdsl.runtime.validation import describe_parameter


@functools.lru_cache(maxsize=512)
def list_global_labels(lowered: LoweredRule) -> tuple[str, ...]:
    return tuple(node.label for node in list_state_nodes(lowered) if is_global_label(node.label))


def find_writers(
    parameters: Iterable[SpecializedParameter],
) -> dict[str, list[SpecializedParameter]]:
    """Return the parameters that update each global state or counter, by label."""
    writers: dict[str, list[SpecializedParameter]] = {}
    for parameter in parameters:
        for label in list_global_labels(parameter.lowered):
            writers.setdefault(label, []).append(parameter)
    return writers


def locate_source_replicas(
    parameters: Sequence[SpecializedParameter], layout: StateLayout
) -> dict[str, Replica]:
    """Return an updated replica of each global state whose replicas differ after this step."""
    return {
        label: locate_replica(layout, writers[0].key, label)
        for label, writers in find_writers(parameters).items()
        if layout.locations
        and (
            len(writers) < len(layout.locations)
            or len({writer.spec.compute_dtype for writer in writers}) > 1
        )
    }


def check_global_states(
    parameters: Iterable[SpecializedParameter], hyperparameters: Hyperparameters
) -> None:
    """Raise if two of `parameters` would compute different values for a global state."""
    variants = {(parameter.lowered, parameter.globs): parameter for parameter in parameters}
    for label, (first, *others) in find_writers(variants.values()).items():
        if not others:
            continue
        expected = _compute_update_fingerprint(first, label, hyperparameters)
        for other in others:
            if _compute_update_fingerprint(other, label, hyperparameters) != expected:
                raise Error(_describe_conflict(label, first, other, hyperparameters))


@functools.lru_cache(maxsize=512)
def _list_update_nodes(lowered: LoweredRule, label: str) -> list[Node]:
    """Return the nodes that compute the next value of `label` from the global reductions."""
    output = next(output for output in lowered.program.outputs if output.target.label == label)
    return collect_ancestors([output.value], stop=lambda node: node.op.kind is OpKind.GLOBAL)


def _compute_update_fingerprint(
    parameter: SpecializedParameter, label: str, hyperparameters: Hyperparameters
) -> tuple[int, list[Any]]:
    """Return a hash of the update's code with the arguments' values, and its schedules."""
    values = hyperparameters.get_values(parameter.globs)
    numeric_values = hyperparameters.get_numeric_values(parameter.globs)
    nodes, replacements = _list_update_nodes(parameter.lowered, label), dict[Node, Node]()
    for node in nodes:
        if node.op is Op.ARGUMENT:
            replacements[node] = make_constant(numeric_values[node.label])
        elif node.op.kind is OpKind.GLOBAL:
            replacements[node] = replace(node, operands=())
        else:
            replacements[node] = substitute_operands(node, replacements)
    schedules = [values[node.label] for node in nodes if node.op is Op.SCHEDULED]
    return compute_fingerprint([replacements[nodes[-1]]]), schedules


def _describe_conflict(
    label: str,
    first: SpecializedParameter,
    second: SpecializedParameter,
    hyperparameters: Hyperparameters,
) -> str:
    names = [describe_parameter(parameter.spec.name) for parameter in (first, second)]
    subject = f"the global state `{label.partition('/')[2]}` has one value for the whole model, but"
    values: list[Mapping[str, object]] = [
        hyperparameters.get_values(parameter.globs) for parameter in (first, second)
    ]
    read_keys = {
        node.label
        for parameter in (first, second)
        for node in _list_update_nodes(parameter.lowered, label)
        if node.op in (Op.ARGUMENT, Op.SCHEDULED)
    }
    guard_keys = {*first.lowered.guards_by_argument, *second.lowered.guards_by_argument}
    has_other_code = first.lowered is not second.lowered
    for key in [*sorted(read_keys), *(sorted(guard_keys) if has_other_code else ())]:
        if values[0].get(key) != values[1].get(key):
            first_value, second_value = (
                repr(x[key]) if key in x else "the default" for x in values
            )
            return (
                f"{subject} depends on `{hyperparameters.get_short_name(key)}`, which is"
                f" {first_value} for {names[0]} and {second_value} for {names[1]}; set it for all"
                " parameters, not in `param_groups`"
            )
    return (
        f"{subject} {names[0]} and {names[1]} compute it differently; assign it outside every"
        " condition on parameter attributes or on arguments that `param_groups` sets"
    )

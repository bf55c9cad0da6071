"""Reads the scalars that a step stores for the user: metrics, and an overridden argument."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from optdsl.arrays.protocol import Array
from optdsl.ir.labels import METRIC_PREFIX, format_override_label, is_metric_label
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.state.layout import SCALARS
from optdsl.runtime.state.tree import OptimizerState, unescape_name


def read_metrics(
    state: OptimizerState, parameters: Iterable[SpecializedParameter]
) -> dict[str, dict[str, Array]]:
    """Return each metric's value for each parameter. A name omits its call path if it is unique."""
    slots, scalars = state.get_slots(), state.tree.get(SCALARS, {})
    metrics: dict[str, dict[str, Array]] = {}
    for parameter in {p.key: p for p in parameters if p.key in slots}.values():
        for spec in parameter.list_state_specs():
            if is_metric_label(spec.label) and spec.label in scalars:
                values = metrics.setdefault(spec.label.removeprefix(METRIC_PREFIX), {})
                values[parameter.spec.name] = scalars[spec.label][slots[parameter.key]]
    short_names = {path: path.rpartition("/")[2] for path in metrics}
    counts = Counter(short_names.values())
    return {
        name if counts[name] == 1 else path: metrics[path] for path, name in short_names.items()
    }


def read_overridden_argument(
    state: OptimizerState, hyperparameters: Hyperparameters, key: str, fallback: Any
) -> Any:
    """Return the largest value that a wrapper last passed for `key`, or else `fallback`.

    It ignores the parameters for which a group sets `key`, unless there are no others.
    """
    vector = state.tree.get(SCALARS, {}).get(format_override_label(key))
    if vector is None or not (adapter := state.adapter):
        return fallback
    xp = adapter.module
    slots = [
        slot
        for parameter_key, slot in state.get_slots().items()
        if hyperparameters.find_overriding_glob(
            key, hyperparameters.match_globs(unescape_name(parameter_key))
        )
        is None
    ]
    value = (xp.take(vector, xp.array(slots)) if slots else vector).max()
    return xp.where(xp.isneginf(value), fallback, value)

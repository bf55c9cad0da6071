"""Converts a state for a rule that has gained or lost optional wrappers.

The result is the state of a run that had the new wrappers from its start, if they had no effect.
Counters and overridden arguments that lowering finds unused are deleted by `migrate_state`.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.compiler import specialize_rule
from optdsl.compiler.read_facts import list_read_facts
from optdsl.compiler.wrapper_features import reads_name
from optdsl.diagnostics.errors import RuleError
from optdsl.ir.labels import GLOBAL_PREFIX, METRIC_PREFIX, OVERRIDE_PREFIX
from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.conversion.alignment import AlignedCall, RuleAlignment
from optdsl.runtime.settings.hyperparameters import SAMPLE_PARAMETER, Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.descriptors import DEFAULT_DESCRIPTOR, split_descriptor_label
from optdsl.runtime.state.fact_record import get_fact_text, parse_fact_record, set_fact_text
from optdsl.runtime.state.layout import PACKS, PARAMETERS, SCALARS
from optdsl.runtime.state.storage import STATELESS
from optdsl.runtime.state.tree import SHARD_MARKER, OptimizerState, escape_name

_KIND = re.compile("|".join(map(re.escape, (GLOBAL_PREFIX, METRIC_PREFIX, OVERRIDE_PREFIX, ""))))


def rewrap_state(saved: OptimizerState, hyperparameters: Hyperparameters) -> OptimizerState:
    """Return `saved` as a state of `hyperparameters`, or raise. It shares the arrays."""
    alignment = RuleAlignment(saved.rule, hyperparameters)
    if SHARD_MARKER in saved.tree:
        raise alignment.make_error("one rank's shard cannot change its wrappers")
    return _Rewrapping(saved, alignment).convert_state()


def rename_descriptions(
    descriptions: Mapping[str, str],
    current: Mapping[str, str],
    saved_rule: str,
    hyperparameters: Hyperparameters,
) -> dict[str, str]:
    """Return a file's descriptions of settings, with the `current` ones for added wrappers."""
    alignment = RuleAlignment(saved_rule, hyperparameters)
    added = {call.prefix for call in alignment.root.iter_calls() if call.added}

    def get_prefix(name: str) -> str:
        return "".join(f"{part}/" for part in name.partition(" ")[0].split(".")[:-1])

    renamed = {
        name: text
        for name, text in current.items()
        if name.partition(" ")[0] in hyperparameters.signature and get_prefix(name) in added
    }
    for name, text in descriptions.items():
        key, space, group = name.partition(" ")
        if key in Options.__dataclass_fields__:
            renamed[name] = text
        elif new_key := alignment.rename_key(key):
            renamed[new_key + space + group] = text
    return renamed


class _Rewrapping:
    def __init__(self, saved: OptimizerState, alignment: RuleAlignment) -> None:
        assert saved.adapter
        self._saved, self._alignment, self._adapter = saved, alignment, saved.adapter
        self._saved_scalars: Mapping[str, Array] = saved.tree[SCALARS]
        self._scalars: dict[str, Array] = {}
        self._call_counters = {
            call.saved_prefix + STEP_LABEL for call in alignment.root.iter_calls()
        }

    def convert_state(self) -> OptimizerState:
        saved, name = self._saved, self._alignment.hyperparameters.name
        tree = {key: value for key, value in saved.tree.items() if key != PACKS}
        (array,) = tree["rule"].values()
        tree["rule"] = {escape_name(name + self._convert_settings()): array}
        tree[PARAMETERS] = {
            key: self._rename_entry(entry) for key, entry in saved.layout.unpack_entries().items()
        }
        if saved.has_parameters:
            counters = self._call_counters
            self._scalars = self._rename_entry(
                {label: x for label, x in self._saved_scalars.items() if label not in counters}
            )
            steps = self._saved_scalars[STEP_LABEL]
            self._convert_counters(self._alignment.root, steps, STEP_LABEL, [])
            if self._scalars[STEP_LABEL] is not steps:
                tree["step"] = self._adapter.module.array(self._scalars[STEP_LABEL].max())
        tree[SCALARS] = self._scalars
        set_fact_text(tree, self._convert_facts(), self._adapter)
        return OptimizerState(name, tree)

    def _rename_entry(self, entry: Mapping[str, Array]) -> dict[str, Array]:
        renamed = ((self._rename_label(label), array) for label, array in entry.items())
        return {label: array for label, array in renamed if label}

    def _rename_label(self, label: str) -> str | None:
        """Return None for a counter or a report of a removed wrapper."""
        if label in (STATELESS, DEFAULT_DESCRIPTOR):
            return label
        path = _KIND.sub("", split_descriptor_label(label)[1], count=1)
        kind, call = label.removesuffix(path), self._alignment.find_call(path)
        name = path.removeprefix(call.saved_prefix)
        if not call.removed:
            return kind + call.prefix + name
        is_report = kind in (METRIC_PREFIX, OVERRIDE_PREFIX)
        # Format 1 has a global counter as a state of each parameter.
        counters = [counter.removeprefix(GLOBAL_PREFIX) for counter in call.removed.counters]
        is_counter = name.rpartition("/")[2] == STEP_LABEL or name in counters
        if not ((is_report or is_counter) and label in self._saved_scalars):
            raise self._alignment.make_error(f"the state `{label}` would be lost")
        return None

    def _convert_counters(
        self, call: AlignedCall, counts: Array | None, label: str, sharing_prefixes: list[str]
    ) -> None:
        """`call` has run `counts` times, and now reads the counter `label`.

        So do the enclosing calls at `sharing_prefixes`. `counts` is None if no saved call read it.
        """
        if counts is not None:
            self._scalars.setdefault(label, counts)
        if call.added:
            self._add_wrapper_counters(call, counts)
        for child in call.children:
            saved_label = child.saved_prefix + STEP_LABEL
            has_counter = not call.added and saved_label in self._saved_scalars
            child_counts = self._saved_scalars[saved_label] if has_counter else counts
            if call.removed:
                if has_counter:
                    if counts is not None:
                        self._check_rewind(counts, child_counts, sharing_prefixes)
                    self._scalars[label] = child_counts
                self._convert_counters(child, child_counts, label, sharing_prefixes)
            elif has_counter or self._has_own_counter(call, child):
                own_counts = child_counts if has_counter or call.added else None
                self._convert_counters(child, own_counts, child.prefix + STEP_LABEL, [])
            else:
                self._convert_counters(child, counts, label, [*sharing_prefixes, call.prefix])

    def _has_own_counter(self, caller: AlignedCall, call: AlignedCall) -> bool:
        """Only lowering tells a run-time condition from one on arguments."""
        if label := self._counter_labels.get(call.prefix):
            return label == call.prefix + STEP_LABEL
        return bool(caller.added and caller.added.is_conditional)

    @cached_property
    def _counter_labels(self) -> Mapping[str, str]:
        """By the prefix of each call that the rule makes for a matrix."""
        resolved = self._alignment.hyperparameters.resolve_group()
        with suppress(RuleError):
            lowered = specialize_rule(
                resolved.invocation, resolved.numeric_values, SAMPLE_PARAMETER
            )
            return {call.prefix: call.counter_label for call in lowered.calls}
        return {}

    def _add_wrapper_counters(self, call: AlignedCall, counts: Array | None) -> None:
        assert call.added
        shape = self._saved_scalars[STEP_LABEL].shape
        for label in call.added.counters:
            name = label.removeprefix(GLOBAL_PREFIX)
            zeros = self._adapter.convert_array(np.zeros(shape, np.float32))
            self._scalars[label.removesuffix(name) + call.prefix + name] = zeros
        definition = self._alignment.get_definition(call.prefix)
        if counts is not None and reads_name(definition, "global_step"):
            self._scalars[GLOBAL_PREFIX + call.prefix + STEP_LABEL] = 0 * counts + counts.max()

    def _check_rewind(self, counts: Array, inner_counts: Array, prefixes: list[str]) -> None:
        """Raise if a wrapper would notice that its counter loses the skipped updates."""
        if not self._adapter.is_traced([counts]) and counts.tolist() == inner_counts.tolist():
            return
        hyperparameters = self._alignment.hyperparameters
        schedule_prefixes = {
            key.removesuffix(key.rpartition(".")[2]).replace(".", "/")
            for values in (hyperparameters.values, *hyperparameters.groups.values())
            for key, value in values.items()
            if callable(value)
        }
        for prefix in prefixes:
            definition = self._alignment.get_definition(prefix)
            if prefix in schedule_prefixes or reads_name(definition, STEP_LABEL):
                raise self._alignment.make_error(
                    f"the removed wrapper has skipped updates, so `step` of"
                    f" `{definition.declaration.name.text}` and of the optimizer that it wraps"
                    " would differ"
                )

    def _convert_settings(self) -> str:
        """Invalid text is left for `parse_settings` to report."""
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            settings: dict[str, Any] = json.loads(self._saved.settings)
            arguments = [
                [glob, new_key, value]
                for glob, key, value in settings.pop("arguments", [])
                if (new_key := self._alignment.rename_key(key))
            ]
            settings |= {"arguments": arguments} if arguments else {}
            return json.dumps(settings) if settings else ""
        return self._saved.settings

    def _convert_facts(self) -> str:
        record = parse_fact_record(get_fact_text(self._saved.tree))
        alignment = self._alignment
        kept_definitions = (
            alignment.get_definition(call.prefix)
            for call in alignment.root.iter_calls()
            if not (call.added or call.removed)
        )
        unrecorded = list_read_facts(alignment.hyperparameters.definitions.values())
        unrecorded -= list_read_facts(kept_definitions)
        return record._replace(
            omitted=tuple(sorted(filter(None, map(self._rename_label, record.omitted)))),
            unrecorded=tuple(sorted({*record.unrecorded, *unrecorded} - {"layer"})),
        ).format_text()

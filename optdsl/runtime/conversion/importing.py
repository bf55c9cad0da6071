"""Builds an optimizer's state from that of an MLX or PyTorch optimizer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from optdsl.compiler.wrapper_features import analyze_wrapper
from optdsl.diagnostics.errors import Error
from optdsl.ir.labels import is_global_label
from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.conversion.mappings import FIXED_ARGUMENTS, MAPPINGS, StateMapping
from optdsl.runtime.conversion.pairing import PairedSource, pair_sources
from optdsl.runtime.conversion.sources import (
    SourceParameter,
    convert_source_array,
    convert_step,
    read_source,
)
from optdsl.runtime.engine import Engine
from optdsl.runtime.parameters import SpecializedParameter, build_state_requests
from optdsl.runtime.settings.hyperparameters import Globs, Hyperparameters
from optdsl.runtime.state.layout import PARAMETERS, SCALARS
from optdsl.runtime.state.storage import StateSpec, allocate_state
from optdsl.runtime.state.tree import OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree


def import_source(
    engine: Engine,
    source: Any,
    flattened: FlattenedTree,
    names: Sequence[str] | None,
    axes: Mapping[str, Sequence[int]],
    step: int | None,
) -> tuple[OptimizerState, list[str]]:
    """Return a state to load, and descriptions of the source's settings that differ."""
    hyperparameters, adapter = engine.hyperparameters, flattened.adapter
    if not flattened.parameters:
        raise Error("`params` has no trainable parameter")
    importer, sources = _ParameterImporter(hyperparameters), read_source(source)
    importer.check_classes(sources)
    state = OptimizerState(hyperparameters.name)
    parameters = engine.specialize_tree(flattened, state).parameters
    pairs = pair_sources(sources, flattened, engine.options.layout, names, axes)
    # One that has no state in the source starts at its first update, as it would there.
    parameters = [p for p in parameters if p.spec.name in pairs or not importer.list_specs(p)]
    if not parameters:
        raise Error(f"the source has no state for `{importer.rule}`; it has made no update")
    step = _select_step(sources, step, hyperparameters)
    with engine.resolver.record_facts(state, parameters, adapter):
        state.allocate_entries(build_state_requests(parameters), adapter, pack_size=0)
    scalars = {
        label: np.array(adapter.view_as_numpy(x)) for label, x in state.tree[SCALARS].items()
    }
    slots = state.get_slots()
    for parameter in parameters:
        pair, slot = pairs.get(parameter.spec.name), slots[parameter.key]
        arrays = importer.convert_arrays(parameter, pair) if pair else {}
        own_step = pair.source.step if pair and pair.source.step is not None else step
        entry = state.tree[PARAMETERS][parameter.key]
        for label, vector in scalars.items():
            if label.rpartition("/")[2] == STEP_LABEL:
                vector[slot] = step if is_global_label(label) else own_step
            elif label in arrays:
                vector[slot] = arrays.pop(label)
        entry.update({label: adapter.convert_array(array) for label, array in arrays.items()})
        allocate_state(entry, parameter.list_state_specs(), adapter)
        adapter.evaluate_arrays([entry])
    state.tree[SCALARS] = {label: adapter.convert_array(x) for label, x in scalars.items()}
    state.tree["step"] = adapter.convert_array(np.array(step, np.int32))
    return state, list(importer.differences)


def _select_step(
    sources: Sequence[SourceParameter], step: int | None, hyperparameters: Hyperparameters
) -> int:
    steps = [source.step for source in sources if source.step is not None]
    if step is not None:
        if (step := convert_step(step, "`step`")) < max(steps, default=1):
            raise Error(f"`step` is {step}; expected at least {max(steps, default=1)}")
        return step
    for values in () if steps else (hyperparameters.values, *hyperparameters.groups.values()):
        for key in (key for key, value in values.items() if callable(value)):
            raise Error(
                f"the source has no step count, which the schedule of `{key}` needs; pass the"
                " number of completed updates as `step`"
            )
    return max(steps, default=1)


class _ParameterImporter:
    def __init__(self, hyperparameters: Hyperparameters) -> None:
        self._hyperparameters, self._key_prefix = hyperparameters, ""
        definitions = hyperparameters.definitions
        while sum(key.startswith(self._key_prefix) for key in definitions) > 1:
            if not (wrapper := analyze_wrapper(definition := definitions[self._key_prefix])):
                raise Error(
                    f"the wrapper `{definition.declaration.name.text}` has a state that the source"
                    " lacks, or does not call one optimizer once"
                )
            self._key_prefix += f"{wrapper.argument}."
        self.rule = definitions[self._key_prefix].declaration.name.text
        self.differences: dict[str, None] = {}
        self._compared: set[tuple[int, StateMapping, Globs]] = set()

    def check_classes(self, sources: Sequence[SourceParameter]) -> None:
        for source in [source for source in sources if source.arrays] or sources:
            if not self._list_mappings(source):
                mappings = MAPPINGS[source.library]
                rules = [x for m in mappings if source.class_name in m.classes for x in m.rules]
                advice = f"; expected the rule {' or '.join(f'`{x}`' for x in rules)}" * bool(rules)
                raise Error(
                    f"`{self.rule}` cannot continue from the state of {source.library}'s"
                    f" {source.class_name or 'optimizers'}{advice}"
                )

    def list_specs(self, parameter: SpecializedParameter) -> list[StateSpec]:
        """Return the states of the wrapped rule, without counters and reports."""
        return [
            spec
            for spec in parameter.list_state_specs()
            if spec.label.startswith(self._key_prefix.replace(".", "/"))
            and not spec.label.startswith("(")
            and spec.label.rpartition("/")[2] != STEP_LABEL
        ]

    def convert_arrays(
        self, parameter: SpecializedParameter, pair: PairedSource
    ) -> dict[str, np.ndarray]:
        """Return the parameter's states by label, from the first mapping that fits."""
        source, name, errors = pair.source, parameter.spec.name, []
        arrays = {
            key: convert_source_array(array, f"the source's state `{key}` of `{name}`")
            for key, array in source.arrays.items()
        }
        if pair.axes:
            arrays = {key: x.transpose(pair.axes) if x.ndim else x for key, x in arrays.items()}
        for mapping in self._list_mappings(source):
            try:
                results = self._apply_mapping(mapping, parameter, source, arrays)
            except Error as error:
                errors.append(error)
                continue
            if (
                comparison := (id(source.settings), mapping, parameter.globs)
            ) not in self._compared:
                self._compared.add(comparison)
                self.differences |= dict.fromkeys(
                    self._compare_settings(mapping, source, parameter)
                )
            return results
        raise errors[0]

    def _list_mappings(self, source: SourceParameter) -> list[StateMapping]:
        return [
            mapping
            for mapping in MAPPINGS[source.library]
            if self.rule in mapping.rules and source.class_name in (None, *mapping.classes)
        ]

    def _apply_mapping(
        self,
        mapping: StateMapping,
        parameter: SpecializedParameter,
        source: SourceParameter,
        arrays: Mapping[str, np.ndarray],
    ) -> dict[str, np.ndarray]:
        specs, name = self.list_specs(parameter), parameter.spec.name

        def get_key(label: str) -> str:
            return mapping.states.get(label.rpartition("/")[2], f"({label})")

        keys = {get_key(spec.label) for spec in specs}
        optional_keys = {*mapping.redundant_keys, *map(get_key, parameter.omitted_labels)}
        # MLX's SGD has a velocity of zeros even without momentum.
        extra_keys = [key for key in arrays.keys() - keys - optional_keys if arrays[key].any()]
        if extra_keys or keys - arrays.keys():
            raise Error(
                f"the source's `{name}` has the states {sorted(arrays)}; expected {sorted(keys)}"
                f" for `{self.rule}` with these settings"
            )
        for key in keys.intersection(mapping.non_negative_keys):
            if (arrays[key] < 0).any():
                raise Error(
                    f"the source's state `{key}` of `{name}` has negative values; expected those"
                    f" of {source.library}'s {mapping.classes[0]}, which has none"
                )
        results = {}
        for spec in specs:
            array = arrays[key := get_key(spec.label)]
            if convert := mapping.conversions.get(spec.label.rpartition("/")[2]):
                array = np.asarray(convert(array, arrays, source.settings))
            if array.shape != (spec.shape or ()):
                raise Error(
                    f"the source's state `{key}` of `{name}` has shape {array.shape};"
                    f" expected {spec.shape or ()} for `{self.rule}`"
                )
            results[spec.label] = np.asarray(array, order="C")
        return results

    def _compare_settings(
        self, mapping: StateMapping, source: SourceParameter, parameter: SpecializedParameter
    ) -> Iterator[str]:
        hyperparameters, prefix = self._hyperparameters, self._key_prefix + mapping.argument_prefix
        for key in (key for key in hyperparameters.signature if key.startswith(prefix)):
            name, actual = key.removeprefix(prefix), None
            with suppress(Error):
                actual = hyperparameters.get_value(key, parameter.globs)
            expected = _read_setting(source.settings, mapping.settings.get(name, name))
            if expected is None and name == "bias_correction" and actual:
                yield "bias_correction is True (a saved MLX state lacks it; its default is False)"
            if expected is None or actual is None or callable(actual):
                continue
            if isinstance(actual, str | tuple) or isinstance(expected, str):
                is_equal = actual == expected
            else:
                is_equal = math.isclose(actual, expected, rel_tol=1e-6)
            if not is_equal and name in FIXED_ARGUMENTS:
                raise Error(
                    f"`{name}` is {actual!r}; expected the source's {expected!r}, on which its"
                    " state depends"
                )
            if not is_equal:
                yield f"{key.removeprefix(self._key_prefix)} is {actual!r} (was {expected!r})"
        yield from (text for text, applies in mapping.caveats.items() if applies(source.settings))


def _read_setting(settings: Mapping[str, Any], path: str) -> float | str | None:
    """Return None if the source does not have a number or a string at `path`."""
    name, _, index = path.partition(".")
    value: Any = settings.get(name)
    if index:
        value = value[int(index)] if isinstance(value, list | tuple) else None
    if getattr(value, "shape", None) in ((), (1,)):
        # A float32 learning rate would print with spurious digits.
        value = float(f"{value.item():.7g}")
    return value if isinstance(value, int | float | str) else None

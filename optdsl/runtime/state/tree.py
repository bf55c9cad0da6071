"""An optimizer's state, as the tree that users capture, evaluate and save.

    format      the version of this layout
    rule        an empty array, whose key has the rule's name and the run's settings
    step        the number of updates
    parameters  each parameter's tensor states, by escaped parameter name
    packs       the concatenated tensor states of small parameters (layout.py)
    numbers     each counter and scalar state, as a vector indexed by sorted parameter key
    facts       an empty array, whose key records the parameters' facts (fact_record.py)
    compiled    inputs of traced steps (compile_capture.py); not part of a checkpoint

All metadata is in the tree's keys, because array values cannot be read during a trace.
`mx.compile` keeps a reference to the root dict and matches its arrays by position, so that dict is
never replaced, and every change of its structure forces a new trace.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY, is_torch_tensor
from optdsl.arrays.protocol import Array, ArrayAdapter, get_dtype_name
from optdsl.diagnostics.errors import Error
from optdsl.ir.labels import is_global_label
from optdsl.ir.types import DType
from optdsl.runtime.state.layout import PACKS, PARAMETERS, StateLayout
from optdsl.runtime.state.layout import SCALARS as SCALARS
from optdsl.runtime.state.packing import StateRequest, arrange_entries
from optdsl.runtime.state.replicas import read_global_values, write_global_values
from optdsl.runtime.state.rule_key import RuleKey
from optdsl.runtime.state.storage import StateSpec

FORMAT = 2
"""The format version of state trees, state dicts and files."""
COMPILED = "compiled"
SHARD_MARKER = "share"
"""The key of an empty array that marks the tree as one rank's shard."""
STEP_COUNTERS = "clocks"
"""In a shard, the key of the maximum over all ranks of each counter that drives a schedule."""

type SpecsByKey = Mapping[str, Sequence[StateSpec]]
"""The required states and counters of each parameter, by escaped parameter name."""


class StateMismatchError(Error):
    """The state does not have the entries that the rule needs."""


def escape_name(name: str) -> str:
    """Return the key of a parameter in a state tree.

    MLX's `tree_unflatten` splits keys at dots, and treats a key of digits as a list index.
    """
    return "/" + name.replace("%", "%25").replace("/", "%2F").replace(".", "/")


def unescape_name(key: str) -> str:
    return key[1:].replace("/", ".").replace("%2F", "/").replace("%25", "%")


def split_rule_text(text: str) -> tuple[str, str]:
    """Return the rule's name, and the JSON object of the run's settings that may follow it."""
    name, brace, remainder = text.partition("{")
    return name, brace + remainder


def copy_dicts(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the nested dicts of `tree`, but not its arrays."""
    return {
        key: copy_dicts(child) if isinstance(child, Mapping) else child
        for key, child in tree.items()
    }


class OptimizerState:
    def __init__(
        self,
        rule: str,
        tree: dict[str, Any] | None = None,
        on_replace: Callable[["OptimizerState"], None] | None = None,
    ) -> None:
        """`on_replace` is called after each change of the tree's structure."""
        self.rule, self._on_replace = rule, on_replace
        self.tree: dict[str, Any] = {} if tree is None else tree
        self.settings = ""
        """The JSON text of the run's seed and assigned arguments. Empty if there are none."""
        self._rule_key = self._lookup_key = escape_name(rule)
        for key in self.tree.get("rule", ()):
            self.settings = split_rule_text(unescape_name(key))[1]
            self._rule_key, self._lookup_key = str(key), key
        self.version = object()
        """A token that is replaced when the arrays' keys, dtypes or library change."""
        self.is_format_1 = False
        """Whether the tree was parsed from that format."""
        self.is_newly_loaded = False
        """Whether the state was loaded and has not yet been checked against a model."""
        self.provisional_keys: set[str] = set()
        """The parameters that only `init` has seen, in a tree without modules to give facts."""

    @property
    def adapter(self) -> ArrayAdapter | None:
        return get_adapter(self.tree.get("step"))

    @property
    def layout(self) -> StateLayout:
        return StateLayout(self.tree)

    @property
    def has_parameters(self) -> bool:
        return bool(self.tree.get(PARAMETERS) or self.tree.get(PACKS))

    @property
    def has_foreign_settings(self) -> bool:
        """Whether the user has copied the `rule` of another run into the root dict."""
        entry = self.tree.get("rule")
        return isinstance(entry, dict) and str(next(iter(entry), "")) != self._rule_key

    def set_settings(self, settings: str) -> None:
        """Rename one array. `mx.compile` ignores the keys that it captures, so no trace follows."""
        self.settings, self._rule_key = settings, escape_name(self.rule + settings)
        if self.tree:
            (array,) = self.tree["rule"].values()
            self.tree["rule"] = {self._rule_key: array}

    def get_slots(self) -> dict[str, int]:
        return self.layout.get_slots()

    def replace_tree(self, tree: Mapping[str, Any]) -> None:
        """Replace the contents of the root dict, which keeps its identity."""
        tree = {key: value for key, value in tree.items() if key != COMPILED}
        self.tree.clear()
        self.tree.update(tree)
        self.version = object()
        if self._on_replace:
            self._on_replace(self)

    def copy_from(self, source: "OptimizerState") -> None:
        """Copy the arrays of `source` into this state's array library.

        An empty `source` also keeps that library, because `mx.compile` would reuse its first trace
        for a state without MLX arrays.
        """
        tree: dict[str, Any] = {}
        if adapter := self.adapter or source.adapter:
            source_tree = source.tree or self.create_empty_tree(adapter)
            tree = convert_state_tree(source_tree, adapter, copy=True)
            if not adapter.is_traced([tree]):
                # `mx.load` is lazy, and the next checkpoint may overwrite its file.
                adapter.evaluate_arrays([tree])
        self.replace_tree(tree)
        self.set_settings(source.settings)
        self.is_newly_loaded, self.provisional_keys = True, set()

    def check_names(self, updated_keys: Iterable[str], model_names: Iterable[str]) -> None:
        """Raise if the state appears to belong to another model."""
        advice = "call `init(params)` to initialize the state of the new parameters"
        check_same_model(self.layout.locations, updated_keys, model_names, advice)

    def remove_parameters(self, keys: set[str], specs: SpecsByKey) -> None:
        """Remove the states of the parameters in `keys`, and the scalars that only they used."""
        if not keys or not (adapter := self.adapter):
            return
        slots = {key: slot for key, slot in self.get_slots().items() if key not in keys}
        required_labels = {spec.label for spec in _chain_specs(specs)}
        remaining_slots = adapter.module.array(list(slots.values()))
        scalars = {
            label: vector[remaining_slots]
            for label, vector in self.tree[SCALARS].items()
            if slots and (label in required_labels or slots.keys() - specs.keys())
        }
        entries = self.layout.unpack_entries()
        tree = {**self.tree, PARAMETERS: {key: entries[key] for key in slots}, SCALARS: scalars}
        tree.pop(PACKS, None)
        self.replace_tree(tree)

    def export_tree(self) -> dict[str, Any]:
        """Return a shallow copy of the tree without the inputs of compiled steps."""
        tree = {key: value for key, value in self.tree.items() if key != COMPILED}
        if tree and (self.settings or self._lookup_key != self._rule_key):
            (array,) = tree["rule"].values()
            tree["rule"] = {RuleKey(self._rule_key, self._lookup_key): array}
        return tree

    def increment_step(self, is_traced: bool = True) -> None:
        """Add 1 to `step`, on the host unless `is_traced`, so that no lazy graph accumulates."""
        if not self.tree:
            self.replace_tree(self.create_empty_tree(NUMPY))
        self.tree["step"] = self.compute_next_step(is_traced)

    def compute_next_step(self, is_traced: bool = False) -> Array:
        step = self.tree["step"]
        if isinstance(step, np.ndarray):
            return np.array(int(step) + 1, np.int32)
        if is_torch_tensor(step):
            # PyTorch takes twice as long to add a Python number.
            return sys.modules["torch"].from_numpy(np.array(step.item() + 1, np.int32))
        return step + 1 if is_traced else type(step)(step.item() + 1)

    @contextmanager
    def roll_back_on_error(self) -> Iterator[None]:
        """Restore the tree's entries if the block raises `Error`."""
        previous_tree = copy_dicts(self.tree)
        try:
            yield
        except Error:
            self.replace_tree(previous_tree)
            raise

    def check_specs(self, specs: SpecsByKey) -> None:
        """Raise unless every parameter that already has state has the states in `specs`."""
        layout, scalars = self.layout, self.tree.get(SCALARS, {})
        for key in filter(layout.locations.__contains__, specs):
            actual = layout.get_shapes(key)
            expected = {spec.label: spec.shape for spec in specs[key] if spec.shape is not None}
            missing_labels = [
                spec.label
                for spec in specs[key]
                if spec.shape is None and spec.label not in scalars
            ]
            if actual != expected or missing_labels:
                raise StateMismatchError(
                    f"`{unescape_name(key)}` has the state {_format_shapes(actual)}; expected"
                    f" {_format_shapes(expected | dict.fromkeys(missing_labels))} for"
                    f" `{self.rule}` with these settings"
                )
        if specs.keys() >= layout.locations.keys():
            required_labels = {spec.label for spec in _chain_specs(specs) if spec.shape is None}
            for label in sorted(scalars.keys() - required_labels):
                raise StateMismatchError(
                    f"the state has the scalar `{label}`, which `{self.rule}` does not use with"
                    " these settings"
                )

    def allocate_entries(
        self, requests: Mapping[str, StateRequest], adapter: ArrayAdapter, pack_size: int
    ) -> None:
        """Move the state to the library of `adapter`, and allocate or convert requested states."""
        specs = {key: request.specs for key, request in requests.items()}
        self.check_specs(specs)
        tree = (
            convert_state_tree(self.tree, adapter) if self.tree else self.create_empty_tree(adapter)
        )
        slots, has_changed = self.get_slots(), self.adapter is not adapter
        has_new_keys = bool(specs.keys() - slots.keys())
        global_values = read_global_values(tree, adapter) if has_new_keys else {}
        has_changed |= arrange_entries(tree, requests, adapter, pack_size)
        # MLX schedules the updates in the order of the backward pass only if this key is last.
        scalars = tree[SCALARS] = tree.pop(SCALARS, {})
        scalar_dtypes = {
            spec.label: spec.dtype.array_dtype for spec in _chain_specs(specs) if spec.shape is None
        }
        if has_new_keys:
            _insert_slots(scalars, scalar_dtypes, slots, specs, adapter)
            write_global_values(tree, global_values, adapter)
        for label, dtype in scalar_dtypes.items():
            if scalars[label].dtype != adapter.get_dtype(dtype):
                scalars[label] = adapter.copy_array(scalars[label], adapter.get_dtype(dtype))
                has_changed = True
        if has_changed:
            self.replace_tree(tree)

    def create_empty_tree(self, adapter: ArrayAdapter) -> dict[str, Any]:
        header = {
            "format": np.array(FORMAT, np.int32),
            "rule": {self._rule_key: np.zeros(0, np.uint8)},
            "step": np.array(0, np.int32),
        }
        return convert_state_tree(header, adapter)


def check_same_model(
    state_keys: Collection[str],
    updated_keys: Iterable[str],
    model_names: Iterable[str],
    advice: str,
) -> None:
    """Raise if a state with `state_keys` appears to belong to another model.

    A parameter without state is valid by itself, because it may have been frozen so far. It is an
    error only if the state also has a parameter that the model lacks.
    """
    added_keys = [key for key in updated_keys if key not in state_keys]
    removed_keys = sorted(set(state_keys) - set(map(escape_name, model_names)))
    if added_keys and removed_keys:
        raise Error(
            f"the state has no entry for `{unescape_name(added_keys[0])}`, and the model has no"
            f" `{unescape_name(removed_keys[0])}`; if this is intended, {advice}"
        )


def convert_state_tree(
    tree: Mapping[str, Any], adapter: ArrayAdapter, copy: bool = False
) -> dict[str, Any]:
    """Return `tree` in the library of `adapter`, without the inputs of compiled steps."""

    def convert_child(child: Any) -> Any:
        if isinstance(child, Mapping):
            return convert_state_tree(child, adapter, copy)
        array = adapter.convert_array(child)
        return adapter.copy_array(array) if copy else array

    return {key: convert_child(child) for key, child in tree.items() if key != COMPILED}


def _chain_specs(specs: SpecsByKey) -> Iterable[StateSpec]:
    return chain.from_iterable(specs.values())


def _insert_slots(
    scalars: dict[str, Array],
    dtypes: Mapping[str, DType],
    old_slots: Mapping[str, int],
    specs: SpecsByKey,
    adapter: ArrayAdapter,
) -> None:
    """Insert an initial value in each vector of `scalars` for each parameter without a slot."""
    xp, keys = adapter.module, sorted(specs.keys() | old_slots.keys())
    initial_values = [
        {spec.label: spec.initial_value for spec in specs.get(key, ())} for key in keys
    ]
    global_fill_values = {
        s.label: s.initial_value for s in _chain_specs(specs) if is_global_label(s.label)
    }
    has_old_slot = xp.array([key in old_slots for key in keys])
    old_indices = xp.array([old_slots.get(key, 0) for key in keys])
    for label in {**scalars, **dtypes}:
        dtype = get_dtype_name(scalars[label]) if label in scalars else dtypes[label].value
        default = global_fill_values.get(label, 0.0)
        vector = adapter.convert_array(
            np.array([values.get(label, default) for values in initial_values], dtype)
        )
        if label in scalars:
            vector = xp.where(has_old_slot, xp.take(scalars[label], old_indices), vector)
        scalars[label] = vector


def _format_shapes(shapes: Mapping[str, object]) -> str:
    descriptions = (f"`{label}` {shape or ''}".strip() for label, shape in shapes.items())
    return ", ".join(descriptions) or "(none)"

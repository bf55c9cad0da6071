"""Validates externally supplied state, and converts between state trees and flat state dicts.

docs/formats/checkpoint.md specifies the format, which every later release must be able to load.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, get_dtype_name
from optdsl.diagnostics.errors import Error
from optdsl.ir.labels import is_global_label, is_metric_label
from optdsl.ir.nodes import STEP_LABEL
from optdsl.ir.storage_format import STORAGE_FORMATS
from optdsl.ir.types import FLOAT_DTYPES, DType
from optdsl.runtime.state.checksums import CHECKSUMS, compute_checksums, verify_checksums
from optdsl.runtime.state.descriptors import find_descriptor, list_unused_descriptors
from optdsl.runtime.state.fact_record import (
    FACTS,
    check_fact_entry,
    flatten_fact_entry,
    unflatten_fact_entry,
)
from optdsl.runtime.state.header import HEADER_KEYS, parse_header
from optdsl.runtime.state.layout import PACKS, PARAMETERS, check_pack, parse_pack_key
from optdsl.runtime.state.replicas import GLOBALS
from optdsl.runtime.state.storage import STATELESS
from optdsl.runtime.state.tree import (
    COMPILED,
    SCALARS,
    SHARD_MARKER,
    STEP_COUNTERS,
    OptimizerState,
    convert_state_tree,
    copy_dicts,
    escape_name,
    unescape_name,
)

_PARAMETER_COUNT = "count"
"""Distinguishes a parameter whose entries were all lost from one that has not been updated yet."""
# A label contains neither separator, so the last separator ends the parameter's name.
_FLAT_NAME = re.compile(r"(?P<name>.*)(?P<separator>[:@])(?P<label>[^:@]+)", re.DOTALL)


def parse_state_tree(rule: str, tree: Any) -> OptimizerState:
    """Validate `tree` and return a state that shares its arrays but not its dicts.

    `None` or an empty container gives an empty state of `rule`. Any other state has its saved
    rule, which `conform_state` checks.
    """
    if tree is None or (isinstance(tree, Mapping | list) and not tree):
        return OptimizerState(rule)
    header = parse_header(rule, tree)
    # Key order is preserved, because mx.compile and mx.export_function match arrays by position.
    tree_copy = copy_dicts(tree) | header.entries
    for key in (PARAMETERS, SCALARS):
        tree_copy.setdefault(key, {})
    tree_copy.pop(COMPILED, None)
    _check_layout(tree_copy)
    _check_dtypes(tree_copy)
    state = OptimizerState(header.rule, tree_copy)
    state.is_format_1 = header.is_format_1
    return state


def parse_unsharded_state_tree(rule: str, tree: Any) -> OptimizerState:
    if SHARD_MARKER in (state := parse_state_tree(rule, tree)).tree:
        raise Error(
            "the state is one rank's shard; expected the full state, which `state_dict()` returns"
        )
    return state


def _check_layout(tree: Mapping[str, Any]) -> None:
    scalars, unpacked, packs = tree[SCALARS], tree[PARAMETERS], tree.get(PACKS, {})
    valid_keys = {*HEADER_KEYS, PARAMETERS, PACKS, SCALARS, SHARD_MARKER, STEP_COUNTERS, GLOBALS}
    for key in tree.keys() - valid_keys - {FACTS}:
        raise Error(f"the state has an unknown entry `{key}`")
    check_fact_entry(tree)
    entries = [scalars]
    for section in (unpacked, packs):
        entries += section.values() if isinstance(section, dict) else [None]
    for entry in entries:
        if not (isinstance(entry, dict) and all(map(get_adapter, entry.values()))):
            raise Error("the state's `parameters`, `packs` and `numbers` must be dicts of arrays")
    entry_counts = Counter(unpacked.keys())
    for pack_key, entry in packs.items():
        check_pack(pack_key, entry)
        entry_counts.update(parse_pack_key(pack_key).keys())
    for key, count in entry_counts.items():
        if not (isinstance(key, str) and key.startswith("/")):
            raise Error(f"the state has an unknown entry `parameters.{key}`")
        if count > 1:
            raise Error(f"the state has {count} entries for `{unescape_name(key)}`; expected 1")
    for label, vector in scalars.items():
        if vector.shape != (len(entry_counts),):
            raise Error(
                f"the state lists {len(entry_counts)} parameters,"
                f" but `numbers.{label}` has shape {vector.shape}"
            )
    if entry_counts and STEP_LABEL not in scalars:
        raise Error("the state has parameters, but is missing the array `numbers.step`")


def _check_dtypes(tree: Mapping[str, Any]) -> None:
    """An update casts its state arrays, so it would silently accept any dtype."""
    for label, vector in tree[SCALARS].items():
        is_counter = str(label).rpartition("/")[2] == STEP_LABEL
        if (dtype := get_dtype_name(vector)) not in (("int32",) if is_counter else FLOAT_DTYPES):
            expected = "int32" if is_counter else "a floating-point dtype"
            raise Error(f"scalar state `{label}` has dtype {dtype}; expected {expected}")
    # An error about a pack names its first member.
    packs = {next(iter(parse_pack_key(key))): entry for key, entry in tree.get(PACKS, {}).items()}
    for key, entry in (tree[PARAMETERS] | packs).items():
        for label in list_unused_descriptors(entry):
            raise Error(
                f"entry `{label}` of `{unescape_name(key)}` describes no quantized state; expected"
                f" the label of a uint8 state, and one of the formats {', '.join(STORAGE_FORMATS)}"
            )
        for label, array in entry.items():
            dtype = get_dtype_name(array)
            is_quantized = dtype == "uint8" and (
                key in packs or find_descriptor(entry, label)[1] in entry
            )
            if dtype not in FLOAT_DTYPES and not is_quantized:
                raise Error(
                    f"state `{label}` of `{unescape_name(key)}` has dtype {dtype};"
                    " expected a floating-point dtype"
                )


def flatten_state(state: OptimizerState) -> dict[str, Array]:
    """Return tensors as `parameter:label` and scalars as `parameter@label`, all unpacked."""
    tree = state.tree or state.create_empty_tree(NUMPY)
    adapter = state.adapter or NUMPY
    if adapter.is_traced([tree]):
        raise Error("the state has no values inside mx.compile or mx.grad; save it between steps")
    state_dict = {key: tree[key] for key in HEADER_KEYS}
    rule_text = (state.rule + state.settings).encode()
    state_dict["rule"] = adapter.convert_array(np.frombuffer(rule_text, np.uint8))
    state_dict |= convert_state_tree(flatten_fact_entry(tree), adapter)
    entries = state.layout.unpack_entries()
    # Only this thread can evaluate the lazy slices, and another thread may save them.
    adapter.evaluate_arrays([entries])
    state_dict[_PARAMETER_COUNT] = adapter.convert_array(np.array(len(entries), np.int32))
    scalars = {
        label: NUMPY.convert_array(vector)
        for label, vector in tree.get(SCALARS, {}).items()
        if not is_metric_label(label)
    }
    for key, slot in state.get_slots().items():
        name = unescape_name(key)
        for label, vector in scalars.items():
            state_dict[f"{name}@{label}"] = adapter.convert_array(np.array(vector[slot]))
        for label, array in entries[key].items():
            if label != STATELESS:
                state_dict[f"{name}:{label}"] = array
    return state_dict


def merge_shards(shards: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Merge the state dicts of all ranks.

    A scalar that a parameter's rank lacks becomes zero, or the value of the global state.
    """
    merged = {name: array for shard in shards for name, array in shard.items()}
    scalar_matches = [
        match for match in map(_FLAT_NAME.fullmatch, merged) if match and match["separator"] == "@"
    ]
    samples = {match["label"]: merged[match.string] for match in scalar_matches}
    fills = {
        label: x if is_global_label(label) else np.zeros_like(x) for label, x in samples.items()
    }
    names = dict.fromkeys(match["name"] for match in scalar_matches)
    defaults = {f"{name}@{label}": fill for name in names for label, fill in fills.items()}
    return defaults | merged | {_PARAMETER_COUNT: np.array(len(names), np.int32)}


def add_checksums(state_dict: Mapping[str, Array]) -> dict[str, Array]:
    adapter = get_adapter(state_dict["step"]) or NUMPY
    checksums = compute_checksums(_select_checksummed_entries(state_dict))
    return {**state_dict, CHECKSUMS: adapter.convert_array(checksums)}


def verify_state_dict(state_dict: Mapping[str, Array], is_strict: bool) -> None:
    """Raise for a corrupt entry of a state dict that `parse_state_dict` has accepted."""
    # Format 1 has no checksums.
    if CHECKSUMS in state_dict or int(state_dict["format"]) > 1:
        entries = _select_checksummed_entries(state_dict)
        verify_checksums(entries, state_dict.get(CHECKSUMS), is_strict)


def _select_checksummed_entries(state_dict: Mapping[str, Array]) -> dict[str, Array]:
    """`count` is checked against the entries, and changes when a user deletes a parameter."""
    names = (name for name in state_dict if name not in (CHECKSUMS, _PARAMETER_COUNT))
    return {name: restore_bfloat16(state_dict[name]) for name in names}


def parse_state_dict(rule: str, state_dict: Any) -> OptimizerState:
    """Validate `state_dict`, except for its checksums, and return a state without packs."""
    if not isinstance(state_dict, Mapping):
        raise Error(
            f"the state dict has type {type(state_dict).__name__};"
            " expected a mapping from names to arrays"
        )
    header = parse_header(rule, state_dict)
    entries: dict[str, dict[str, Array]] = {}
    scalars: dict[str, dict[str, np.ndarray]] = {}
    for name, array in state_dict.items():
        match = _FLAT_NAME.fullmatch(name) if isinstance(name, str) else None
        if not (match or name in (*HEADER_KEYS, _PARAMETER_COUNT, CHECKSUMS, FACTS)):
            raise Error(f"the state dict has an unknown entry `{name}`")
        if not get_adapter(array):
            raise Error(f"state entry `{name}` has type {type(array).__name__}; expected an array")
        if match:
            entry = entries.setdefault(key := escape_name(match["name"]), {})
            if match["separator"] == ":":
                entry[match["label"]] = restore_bfloat16(array)
            else:
                scalars.setdefault(match["label"], {})[key] = NUMPY.convert_array(array)
    _check_scalars(scalars, list(entries))
    _check_parameter_count(state_dict, len(entries))
    tree = {
        **header.entries,
        **unflatten_fact_entry(state_dict),
        PARAMETERS: {
            key: entry or {STATELESS: np.zeros(0, np.float32)} for key, entry in entries.items()
        },
        SCALARS: {
            label: np.stack([values[key] for key in sorted(values)])
            for label, values in scalars.items()
        },
    }
    state = parse_state_tree(rule, tree)
    state.is_format_1 = header.is_format_1
    return state


def _check_scalars(scalars: Mapping[str, Mapping[str, np.ndarray]], keys: Sequence[str]) -> None:
    """Raise unless each parameter in `keys` has a valid scalar for `step` and every other label."""
    for label, values in {STEP_LABEL: {}, **scalars}.items():
        for key in keys:
            if key not in values or values[key].shape:
                raise Error(f"the state is missing the scalar `{unescape_name(key)}@{label}`")
            if values[key].dtype == np.int32 and values[key] < 0:
                raise Error(
                    f"counter `{unescape_name(key)}@{label}` is {values[key]};"
                    " expected a non-negative value"
                )


def _check_parameter_count(state_dict: Mapping[str, Array], actual_count: int) -> None:
    if _PARAMETER_COUNT not in state_dict:
        raise Error(f"the state is missing the array `{_PARAMETER_COUNT}`")
    if (saved_count := NUMPY.convert_array(state_dict[_PARAMETER_COUNT]).tolist()) != actual_count:
        raise Error(
            f"the state has entries for {actual_count} parameters,"
            f" but its `{_PARAMETER_COUNT}` is {saved_count}"
        )


def restore_bfloat16(array: Array) -> Array:
    """`np.savez` writes bfloat16 as the two-byte void dtype."""
    is_void = isinstance(array, np.ndarray) and array.dtype == np.dtype("V2")
    return array.view(NUMPY.get_dtype(DType.BFLOAT16)) if is_void else array

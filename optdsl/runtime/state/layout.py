"""Locates each parameter's tensor states in a state tree.

A parameter has its own entry under `parameters`, or shares one under `packs`. A pack has one array
for each label, which concatenates the members' flattened states or quantized blocks. Its key lists
the members and their shapes as JSON, because array values cannot be read during a trace.
"""

__lazy_modules__ = ["json"]

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error
from optdsl.runtime.state.descriptors import (
    DEFAULT_DESCRIPTOR,
    BlockLayout,
    read_block_layouts,
    write_descriptors,
)
from optdsl.runtime.state.storage import STATELESS, get_state_shapes, list_state_labels

PARAMETERS, PACKS, SCALARS = "parameters", "packs", "numbers"

type Entry = dict[str, Array]
"""Tensor states by label."""
type Shapes = dict[str, tuple[int, ...]]
type Location = tuple[str, str]
"""The two keys that lead from the root of a state tree to an entry."""


class StateLayout:
    def __init__(self, tree: Mapping[str, Any]) -> None:
        self._tree = tree
        self.locations: dict[str, Location] = {
            key: (PARAMETERS, key) for key in tree.get(PARAMETERS, ())
        }
        """By parameter key. A pack's members are in storage order."""
        for pack_key in tree.get(PACKS, ()):
            self.locations.update(dict.fromkeys(parse_pack_key(pack_key), (PACKS, pack_key)))

    def get_slots(self) -> dict[str, int]:
        """Return each parameter's index in the vectors of counters and scalar states."""
        return {key: slot for slot, key in enumerate(sorted(self.locations))}

    def get_shapes(self, key: str) -> Shapes:
        section, entry_key = self.locations[key]
        entry = self._tree[section][entry_key]
        if section == PARAMETERS:
            return get_state_shapes(entry)
        return dict(zip(_list_labels(entry), parse_pack_key(entry_key)[key], strict=True))

    def remove_packs(self) -> "StateLayout":
        """Return the layout inside `unpack_temporarily`."""
        return StateLayout({PARAMETERS: self.locations})

    def unpack_entries(self) -> dict[str, Entry]:
        """Return a separate entry for each parameter."""
        entries = dict(self._tree.get(PARAMETERS, {}))
        for pack_key, entry in self._tree.get(PACKS, {}).items():
            entries |= unpack_entry(pack_key, entry)
        return entries


def format_pack_key(members: Mapping[str, Shapes]) -> str:
    shapes = {key: [states[label] for label in sorted(states)] for key, states in members.items()}
    return json.dumps(shapes, separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def parse_pack_key(pack_key: str) -> dict[str, list[tuple[int, ...]]]:
    """Return the shapes of each member's states, in the order of their sorted labels."""
    return {key: list(map(tuple, shapes)) for key, shapes in json.loads(pack_key).items()}


def pack_entries(entries: Sequence[Entry]) -> Entry:
    """Return the entry of a pack, from the entries of its members."""
    first = entries[0]
    if STATELESS in first:
        return dict(first)
    adapter = get_adapter(next(iter(first.values())))
    assert adapter
    layouts = read_block_layouts(first)
    pack = {
        label: adapter.module.concatenate(
            [entry[label] if label in layouts else entry[label].reshape(-1) for entry in entries]
        )
        for label in _list_labels(first)
    }
    write_descriptors(pack, layouts, adapter, is_pack=True)
    return pack


def unpack_entry(pack_key: str, entry: Entry) -> dict[str, Entry]:
    """Return the entry of each member of a pack."""
    members = parse_pack_key(pack_key)
    adapter = get_adapter(next(iter(entry.values())))
    assert adapter
    entries: dict[str, Entry] = {key: dict(entry) if STATELESS in entry else {} for key in members}
    labels, layouts = _list_labels(entry), read_block_layouts(entry)
    starts = dict.fromkeys(labels, 0)
    for key, shapes in members.items():
        member_layouts = {}
        for label, shape in zip(labels, shapes, strict=True):
            row_count = _get_packed_shape(layouts.get(label), shape)[0]
            rows = adapter.slice_rows(entry[label], starts[label], row_count)
            starts[label] += row_count
            entries[key][label] = rows if label in layouts else rows.reshape(shape)
            if label in layouts:
                member_layouts[label] = layouts[label]._replace(shape=shape)
        write_descriptors(entries[key], member_layouts, adapter)
    return entries


@contextmanager
def unpack_temporarily(tree: dict[str, Any], pack_keys: Sequence[str]) -> Iterator[None]:
    """Give the members of these packs entries under `parameters`, and store the results back."""
    for pack_key in pack_keys:
        tree[PARAMETERS] |= unpack_entry(pack_key, tree[PACKS][pack_key])
    try:
        yield
    finally:
        for pack_key in pack_keys:
            entries = [tree[PARAMETERS].pop(key) for key in parse_pack_key(pack_key)]
            # The order of the labels must stay, because mx.compile matches arrays by position.
            tree[PACKS][pack_key].update(pack_entries(entries))


def check_pack(pack_key: Any, entry: Entry) -> None:
    """Raise unless the externally supplied `pack_key` describes the arrays of `entry`."""
    labels, description = _list_labels(entry), f"the state's pack `{str(pack_key)[:80]}`"
    try:
        members = parse_pack_key(pack_key)
    except (ValueError, TypeError, AttributeError, RecursionError):
        members = {}
    lengths = (length for shapes in members.values() for shape in shapes for length in shape)
    if not members or not all(type(length) is int and length > 0 for length in lengths):
        raise Error(f"{description} is not a JSON object of parameter keys and their shapes")
    layouts = read_block_layouts(entry)
    has_other_arrays = DEFAULT_DESCRIPTOR in entry or (STATELESS in entry) == bool(labels)
    for shapes in members.values():
        if len(shapes) != len(labels) or has_other_arrays:
            raise Error(
                f"{description} has the arrays {sorted(entry)}; expected {len(shapes)} states"
            )
    for index, label in enumerate(labels):
        array = entry[label]
        parts = [_get_packed_shape(layouts.get(label), x[index]) for x in members.values()]
        expected = (sum(part[0] for part in parts), *parts[0][1:])
        if array.shape != expected:
            raise Error(f"`{label}` of {description} has shape {array.shape}; expected {expected}")


def _list_labels(entry: Entry) -> list[str]:
    return sorted(list_state_labels(entry))


def _get_packed_shape(layout: BlockLayout | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the part of a pack's array that belongs to a member of `shape`."""
    return layout.storage_format.get_array_shape(shape) if layout else (math.prod(shape),)

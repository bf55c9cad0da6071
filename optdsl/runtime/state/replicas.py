"""Keeps the replicas of each global state equal.

Each parameter stores a global state like one of its own, so backends need no special case. A step
that updates every parameter keeps the replicas equal by itself. After any other step, and when
parameters are added, the value is copied to the remaining replicas.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.ir.labels import is_global_label
from optdsl.runtime.state.layout import PACKS, PARAMETERS, SCALARS, StateLayout, parse_pack_key

GLOBALS = "globals"
"""In a shard, the key of every global state's value, because a rank may have no replica of it."""


class Replica(NamedTuple):
    """The location of one parameter's copy of a global state."""

    keys: tuple[str, ...]
    """The keys that lead from the root of the state tree to an array."""
    position: int
    """The parameter's slot in a vector of scalars, or its index in a pack."""
    shape: tuple[int, ...]

    def read_value(self, tree: Mapping[str, Any], adapter: ArrayAdapter) -> Array:
        array: Any = tree
        for key in self.keys:
            array = array[key]
        if self.keys[0] == PARAMETERS:
            return adapter.copy_array(array)
        size = math.prod(self.shape)
        rows = adapter.slice_rows(array, self.position * size, size)
        return adapter.copy_array(rows.reshape(self.shape))


def locate_replica(layout: StateLayout, key: str, label: str) -> Replica:
    """Return the replica of `label` that belongs to the parameter `key`."""
    if label not in (shapes := layout.get_shapes(key)):
        return Replica((SCALARS, label), layout.get_slots()[key], ())
    section, entry_key = layout.locations[key]
    index = list(parse_pack_key(entry_key)).index(key) if section == PACKS else 0
    return Replica((section, entry_key, label), index, shapes[label])


def read_global_values(tree: Mapping[str, Any], adapter: ArrayAdapter) -> dict[str, Array]:
    """Return the value of each global state and counter, by label."""
    if GLOBALS in tree:
        return dict(tree[GLOBALS])
    layout = StateLayout(tree)
    owners: dict[str, str] = {}
    for key, (section, entry_key) in layout.locations.items():
        for label in filter(is_global_label, tree[section][entry_key]):
            owners.setdefault(label, key)
    replicas = {label: locate_replica(layout, key, label) for label, key in owners.items()}
    for label in filter(is_global_label, tree.get(SCALARS, ())):
        replicas[label] = Replica((SCALARS, label), 0, ())
    return {label: replica.read_value(tree, adapter) for label, replica in replicas.items()}


def write_global_values(
    tree: dict[str, Any], values: Mapping[str, Array], adapter: ArrayAdapter, is_lazy: bool = False
) -> None:
    """Replace every replica of `values` by a new array."""
    xp, written = adapter.module, []
    for label, value in values.items():
        entries = [tree[SCALARS], tree.get(GLOBALS, {})]
        if value.ndim:
            entries += [*tree[PARAMETERS].values(), *tree.get(PACKS, {}).values()]
        for entry in (entry for entry in entries if label in entry):
            old = entry[label]
            if old.shape == value.shape and adapter.is_mutable:
                entry[label] = adapter.copy_array(value, old.dtype)
            else:
                size = math.prod(value.shape)
                rows = xp.full((math.prod(old.shape) // size, size), value.reshape(-1), old.dtype)
                entry[label] = rows.reshape(old.shape)
            written.append(entry[label])
    if written and not is_lazy and not adapter.is_traced(written):
        adapter.evaluate_arrays(written)

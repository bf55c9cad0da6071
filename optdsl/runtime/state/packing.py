"""Allocates tensor states, and decides which parameters share a pack.

Every change of a state's layout makes `mx.compile` trace again, so the layout must converge however
the updates alternate between sets of parameters. A pack that an update cannot use as a unit is
split, and its parts are never merged with others.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from optdsl.arrays.protocol import ArrayAdapter
from optdsl.backends.segments import assign_segments
from optdsl.runtime.state.layout import (
    PACKS,
    PARAMETERS,
    Entry,
    format_pack_key,
    pack_entries,
    parse_pack_key,
    unpack_entry,
)
from optdsl.runtime.state.storage import (
    StateSpec,
    allocate_state,
    get_state_shapes,
    has_storage,
)

MAX_MEMBER_ELEMENTS = 1 << 18
"""From this size, a parameter's kernel takes longer than its arrays cost in MLX's graph."""
_MAX_PACK_ELEMENTS = 1 << 20


class StateRequest(NamedTuple):
    """The states that an update requires for one parameter."""

    specs: Sequence[StateSpec]
    element_count: int
    group_key: Hashable
    """Equal for parameters that run the same program with the same arguments."""


def arrange_entries(
    tree: dict[str, Any],
    requests: Mapping[str, StateRequest],
    adapter: ArrayAdapter,
    pack_size: int,
) -> bool:
    """Allocate `requests`, which are in model order, in `tree`. Return whether it changed.

    A pack has at most `pack_size` members. If that is 0, no pack is created, and existing packs
    are kept.
    """
    entries, packs = tree.setdefault(PARAMETERS, {}), tree.pop(PACKS, {})
    source_packs: dict[str, str] = {}
    for pack_key in [
        key for key in packs if not _can_keep_pack(key, packs[key], requests, adapter, pack_size)
    ]:
        members = unpack_entry(pack_key, packs.pop(pack_key))
        source_packs |= dict.fromkeys(members, pack_key)
        entries |= members
        if pack_size and (unrequested_keys := [key for key in members if key not in requests]):
            packs |= _move_to_pack(unrequested_keys, entries)
    packed_keys = {key for pack_key in packs for key in parse_pack_key(pack_key)}
    has_changed, packable_keys = bool(source_packs), []
    for key, request in requests.items():
        if key in packed_keys:
            continue
        if pack_size and request.element_count < MAX_MEMBER_ELEMENTS:
            packable_keys.append(key)
        else:
            has_changed |= allocate_state(entries.setdefault(key, {}), request.specs, adapter)
    for keys in _group_adjacent_keys(packable_keys, requests, source_packs, pack_size):
        if entries.keys().isdisjoint(keys):
            packs |= _allocate_pack({key: requests[key].specs for key in keys}, adapter)
        else:
            for key in keys:
                allocate_state(entries.setdefault(key, {}), requests[key].specs, adapter)
            packs |= _move_to_pack(keys, entries)
    if packs:
        tree[PACKS] = packs
    return has_changed or bool(packable_keys)


def _can_keep_pack(
    pack_key: str,
    entry: Entry,
    requests: Mapping[str, StateRequest],
    adapter: ArrayAdapter,
    pack_size: int,
) -> bool:
    """Whether the update can leave the pack as it is."""
    members = [requests.get(key) for key in parse_pack_key(pack_key)]
    if not any(members):
        return True
    if adapter.is_mutable:
        return False
    first = next(filter(None, members))
    is_uniform = len(members) <= pack_size and all(
        member and member.group_key == first.group_key for member in members
    )
    tensor_specs = (spec for spec in first.specs if spec.shape is not None)
    return (is_uniform or not pack_size) and all(
        has_storage(entry, spec, adapter) for spec in tensor_specs
    )


def _group_adjacent_keys(
    keys: Sequence[str],
    requests: Mapping[str, StateRequest],
    source_packs: Mapping[str, str],
    pack_size: int,
) -> Iterator[list[str]]:
    if not keys:
        return
    sizes = {index: request.element_count for index, request in enumerate(requests.values())}
    segments = dict(zip(requests, assign_segments(sizes).values(), strict=True))
    groups: dict[Hashable, list[str]] = {}
    for key in keys:
        groups.setdefault(
            (segments[key], requests[key].group_key, source_packs.get(key)), []
        ).append(key)
    for members in groups.values():
        pack, element_count = list[str](), 0
        for key in members:
            element_count += requests[key].element_count
            if len(pack) == pack_size or element_count > _MAX_PACK_ELEMENTS:
                yield pack
                pack, element_count = [], requests[key].element_count
            pack.append(key)
        yield pack


def _move_to_pack(keys: Sequence[str], entries: dict[str, Entry]) -> dict[str, Entry]:
    members = {key: entries.pop(key) for key in keys}
    pack_key = format_pack_key({key: get_state_shapes(entry) for key, entry in members.items()})
    return {pack_key: pack_entries(list(members.values()))}


def _allocate_pack(
    members: Mapping[str, Sequence[StateSpec]], adapter: ArrayAdapter
) -> dict[str, Entry]:
    """Allocate one array for each label, so that MLX's graph has no node for each member."""
    shapes = {
        key: {spec.label: spec.shape for spec in specs if spec.shape is not None}
        for key, specs in members.items()
    }
    pack_specs = []
    for spec in next(iter(members.values())):
        if spec.shape is not None:
            block_size = spec.dtype.block_size
            block_count = sum(
                -(-math.prod(states[spec.label]) // block_size) for states in shapes.values()
            )
            pack_specs.append(replace(spec, shape=(block_count * block_size,)))
    entry: Entry = {}
    allocate_state(entry, pack_specs, adapter, is_pack=True)
    return {format_pack_key(shapes): entry}

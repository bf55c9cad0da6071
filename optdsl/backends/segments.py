"""Splits a model into segments of adjacent parameters.

A node of MLX's graph keeps all of its gradients alive until it runs. With a node for each segment,
MLX frees the gradients of later layers while the backward pass is still computing earlier ones.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from optdsl.backends.base import ParameterGroup

# MLX schedules 20 nodes at a time (MLX_BFS_MAX_WIDTH), so its own optimizers hold that many
# gradients. A node with as many inputs is not scheduled together with its predecessor.
_MIN_PARAMETER_COUNT = 20
# A smaller segment would save too little memory to justify another node.
_MIN_ELEMENT_COUNT = 1 << 20


class GroupSubset(NamedTuple):
    """Some parameters of one of a runner's groups."""

    group_index: int
    rows: Sequence[int]
    group: ParameterGroup
    """Has only the parameters at `rows`."""


def assign_segments(
    sizes: Mapping[int, int],
    packs: Iterable[Sequence[int]] = (),
    min_parameter_count: int = _MIN_PARAMETER_COUNT,
    min_size: int = _MIN_ELEMENT_COUNT,
) -> dict[int, int]:
    """Return the segment index of each parameter, keyed like `sizes` by position in the model.

    `sizes` has the unit of `min_size`. The positions in one of `packs` stay in one segment.
    """
    pack_ends = {min(pack): max(pack) for pack in packs}
    segments: dict[int, int] = {}
    segment = parameter_count = size = last_pack_end = 0
    for position in sorted(sizes):
        is_full = parameter_count >= min_parameter_count and size >= min_size
        if is_full and position > last_pack_end:
            segment, parameter_count, size = segment + 1, 0, 0
        segments[position] = segment
        parameter_count += 1
        size += sizes[position]
        last_pack_end = max(last_pack_end, pack_ends.get(position, 0))
    return segments


def split_groups(
    groups: Sequence[ParameterGroup], segments: Mapping[int, int]
) -> list[list[GroupSubset]]:
    """Return the subsets of the groups in each segment. `segments` is keyed by leaf index."""
    subsets: dict[int, list[GroupSubset]] = {}
    for index, group in enumerate(groups):
        rows: dict[int, dict[int, int]] = {}
        for row, leaf_index in enumerate(group.indices):
            row_mapping = rows.setdefault(segments[leaf_index], {})
            row_mapping[row] = len(row_mapping)
        new_packs: dict[int, list[tuple[int, ...]]] = {segment: [] for segment in rows}
        for pack in group.packs:
            segment = segments[group.indices[pack[0]]]
            new_packs[segment].append(tuple(rows[segment][row] for row in pack))
        for segment, row_mapping in rows.items():
            subgroup = group.select_rows(list(row_mapping), new_packs[segment])
            subsets.setdefault(segment, []).append(GroupSubset(index, list(row_mapping), subgroup))
    return [subsets[segment] for segment in sorted(subsets)]

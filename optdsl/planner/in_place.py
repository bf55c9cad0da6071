"""Decides which values share a leaf's buffer, and finds the reads that this would invalidate."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from optdsl.ir.nodes import Node, Output, Program
from optdsl.ir.plan import Buffer, ExternCall, Stage, get_read_buffers, get_written_buffers
from optdsl.ir.updates import is_strided_part, list_update_chain


class _View(NamedTuple):
    base: Buffer
    part: Node | None
    """The last slice or row between `base` and the view."""


def find_in_place_outputs(program: Program, outputs: Iterable[Output]) -> dict[Node, Output]:
    """Map each value that the buffer of one of `outputs` can hold in turn to that output.

    The values are those of its update chain, and the one from which the chain starts, if a kernel
    computes it.
    """
    owners: dict[Node, Output] = {}
    for output in outputs:
        chain = list_update_chain(output.value)
        if chain and output.target.storage is program.compute_dtype:
            first_value = chain[0].operands[0]
            values = [first_value, *chain] if first_value.is_pointwise else chain
            if owners.keys().isdisjoint(values):
                owners |= dict.fromkeys(values, output)
    return owners


def postpone_updates(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Move each update in place after the last read of the old value, unless it is read sooner."""
    views = _map_views(stages)
    first_reads: dict[Buffer, int] = {}
    last_reads: dict[Buffer, int] = {}
    for index, stage in enumerate(stages):
        for buffer in get_read_buffers(stage):
            first_reads.setdefault(buffer, index)
            last_reads[views[buffer].base if buffer in views else buffer] = index
    positioned: list[tuple[float, Stage]] = list(enumerate(stages))
    for index, stage in enumerate(stages):
        if isinstance(stage, ExternCall) and stage.is_in_place:
            last_read = last_reads[stage.loads[stage.node.operands[0]]]
            if index < last_read < first_reads.get(stage.results[stage.node], len(stages)):
                positioned[index] = last_read + 0.5, replace(stage, phase=stages[last_read].phase)
    return tuple(stage for _, stage in sorted(positioned, key=itemgetter(0)))


def find_clobbered_reads(stages: Sequence[Stage]) -> tuple[set[str], set[Node]]:
    """Return the leaves whose old value, or a view of it, is read after the new one is stored.

    Also return the slices and rows among those views.
    """
    views = _map_views(stages)
    new_buffers: dict[str, Buffer] = {}
    clobbered_keys, clobbered_parts = set(), set()
    for stage in stages:
        stored = {b.key: b for b in get_written_buffers(stage) if not b.is_temporary}
        for buffer in get_read_buffers(stage):
            base, part = views.get(buffer, (buffer, None))
            is_overwritten = new_buffers.get(base.key, base) is not base
            # A kernel may overwrite the element that it has just read, unless it read a view.
            if is_overwritten or (buffer in views and base.key in stored):
                clobbered_keys.add(base.key)
                if part:
                    clobbered_parts.add(part)
        new_buffers |= stored
    return clobbered_keys, clobbered_parts


def _map_views(stages: Sequence[Stage]) -> dict[Buffer, _View]:
    views: dict[Buffer, _View] = {}
    for stage in stages:
        if isinstance(stage, ExternCall) and stage.is_view:
            node = stage.node
            source = stage.loads[node.operands[0]]
            base, part = views.get(source, (source, None))
            views[stage.results[node]] = _View(base, node if is_strided_part(node) else part)
    return views

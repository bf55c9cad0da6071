"""Divides a group into batches, which share launches, and spans, which share scalar kernels.

Both hold adjacent parameters of the model, so that MLX can free gradients during the backward pass.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from optdsl.backends.base import ParameterGroup
from optdsl.backends.gpu.plan_kernels import PlanKernels
from optdsl.ir.plan import ExternCall, GlobalReduction, get_written_buffers
from optdsl.ir.types import resolve_shape

MAX_OUTPUT_BYTES = 64 << 20
"""The limit per launch, whose inputs stay alive until it completes. One tensor may exceed it."""
_MAX_SPAN_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Batch:
    rows: tuple[int, ...]
    """Rows of the group, one for each slot in use."""
    pack: tuple[int, ...] = ()
    """The rows of the pack that holds their states, if there is one."""


@dataclass(frozen=True)
class Span:
    batches: tuple[Batch, ...]
    rows: tuple[int, ...]
    """The rows in the order of the span's scalar table: sorted by parameter name."""


def plan_spans(group: ParameterGroup, kernels: PlanKernels) -> list[Span]:
    batches = sorted(_plan_batches(group, kernels), key=lambda b: group.indices[b.rows[0]])
    parts: Iterable[Sequence[Batch]] = [batches]
    has_eager_temporaries = kernels.dialect.writes_in_place and kernels.temporary_keys
    if has_eager_temporaries or any(k.reductions for k in kernels.scalar_kernels.values()):
        # A global reduction waits for every gradient, so smaller spans would free nothing sooner.
        is_global = any(isinstance(stage, GlobalReduction) for stage in group.plan.stages)
        parts = _split_runs(
            batches,
            lambda batch: sum(math.prod(group.shapes[row]) for row in batch.rows),
            math.inf if is_global else _MAX_SPAN_ELEMENTS,
            kernels.span_batches,
        )
    spans = []
    for part in parts:
        rows = [row for batch in part for row in batch.rows]
        spans.append(Span(tuple(part), tuple(sorted(rows, key=lambda r: group.names[r]))))
    return spans


def _plan_batches(group: ParameterGroup, kernels: PlanKernels) -> Iterator[Batch]:
    plan, lengths = group.plan, group.get_view_shapes()

    @cache
    def count_output_bytes(shape: tuple[int, ...]) -> int:
        return max(
            (
                sum(
                    b.dtype.count_bytes(resolve_shape(b.shape, shape))
                    for b in get_written_buffers(stage)
                    if b.is_temporary or not kernels.dialect.writes_in_place
                )
                for stage in plan.stages
            ),
            default=0,
        )

    def split_rows(rows: Iterable[int], slot_count: int) -> Iterator[tuple[int, ...]]:
        return _split_runs(
            rows, lambda row: count_output_bytes(lengths[row]), MAX_OUTPUT_BYTES, slot_count
        )

    for pack in group.packs:
        yield from (Batch(rows, pack) for rows in split_rows(pack, kernels.packed_slots))
    # Linear algebra runs on stacks of equal shapes, and a batch of several would copy its results.
    has_extern_calls = any(isinstance(stage, ExternCall) for stage in plan.stages)

    def get_shape_key(row: int) -> tuple[int, ...]:
        return lengths[row] if has_extern_calls else ()

    unpacked = set(range(len(lengths))).difference(*group.packs)
    ordered = sorted(unpacked, key=lambda r: (get_shape_key(r), group.indices[r], r))
    for _, run in groupby(ordered, key=get_shape_key):
        yield from map(Batch, split_rows(run, kernels.unpacked_slots))


def _split_runs[T](
    items: Iterable[T], get_size: Callable[[T], int], max_size: float, max_count: int
) -> Iterator[tuple[T, ...]]:
    """Yield runs of consecutive items. Only a run of one item may exceed `max_size`."""
    run: list[T] = []
    total = 0
    for item in items:
        size = get_size(item)
        if run and (len(run) == max_count or total + size > max_size):
            yield tuple(run)
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield tuple(run)

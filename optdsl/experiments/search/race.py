"""Run several optimizers on one problem, each optionally over a grid of one argument."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from optdsl.diagnostics.errors import Error
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.search.arguments import normalize_dotted_name
from optdsl.experiments.search.ranges import ArgumentRange
from optdsl.experiments.search.ranking import RankedResult, Ranking
from optdsl.experiments.search.trials import (
    Entry,
    ProgressCallback,
    RangeRequest,
    resolve_ranges,
    run_trial,
)

SEARCH_SEED_COUNT = 3
_VALUES_PER_DECADE = 2
_MAX_VALUE_COUNT = 1000


@dataclass(frozen=True)
class Sweep:
    """`count` logarithmically spaced values of one argument."""

    name: str
    bounds: tuple[float, float]
    count: int

    @property
    def values(self) -> tuple[float, ...]:
        return ArgumentRange(*self.bounds).list_values(self.count)

    @property
    def request(self) -> RangeRequest:
        return RangeRequest(self.name, self.bounds, "log")


def build_log_sweep(name: str, low: float, high: float, count: int | None = None) -> Sweep:
    """By default, there are two values per decade."""
    ArgumentRange(low, high)
    if count is None:
        count = max(3, 1 + round(_VALUES_PER_DECADE * (math.log10(high) - math.log10(low))))
    if not (isinstance(count, int) and 2 <= count <= _MAX_VALUE_COUNT):
        raise Error(f"expected a count from 2 to {_MAX_VALUE_COUNT}, got {count!r}")
    return Sweep(normalize_dotted_name(name), (low, high), count)


@dataclass(frozen=True)
class RaceRanking(Ranking):
    sweep: Sweep | None


def race_entries(
    problem: Problem,
    entries: Sequence[Entry],
    seeds: Sequence[int],
    sweep: Sweep | None,
    on_trial: ProgressCallback,
) -> RaceRanking:
    """Invalid arguments raise `Error` before any run starts."""
    entry_ranges = resolve_ranges(entries, [sweep.request] if sweep else [])
    grids: list[list[dict[str, float]]] = [
        [{sweep.name: value} for value in ranges[sweep.name].list_values(sweep.count)]
        if sweep and ranges
        else [{}]
        for ranges in entry_ranges
    ]
    results, completed_count, total_count = list[RankedResult](), 0, sum(map(len, grids))
    for index, (entry, ranges, grid) in enumerate(zip(entries, entry_ranges, grids, strict=True)):
        trials = []
        for values in grid:
            on_trial(entry.label, completed_count, total_count)
            trials.append(run_trial(problem, entry, values, seeds, metrics=True))
            completed_count += 1
        results.append(RankedResult(entry, index, ranges, tuple(trials)))
    return RaceRanking(problem, seeds, [sweep.name] if sweep else [], results, sweep)

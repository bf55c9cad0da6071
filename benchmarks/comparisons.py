"""Pairs each recorded optdsl measurement with the best mode of each comparable baseline."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks import results
from optdsl.experiments.timing.harness import OPTDSL, Timing, find_fastest_timing
from optdsl.experiments.timing.task import Baseline, CallMode

_OPTIMIZER_SECTIONS = ("peers", "stream", "compilers", "library", "ways", "slow")


@dataclass(frozen=True)
class Comparison:
    """One case in one call mode, with a baseline's value if `baseline` is not empty.

    Values are seconds, or bytes in the memory sections.
    """

    kind: str
    """The section, or `step` for all sections of eager optimizer updates."""
    rule: str
    clip: bool
    workload: str
    dtype: str
    call_mode: str
    optdsl_value: float
    baseline: str = ""
    baseline_mode: str = ""
    baseline_value: float = 0
    mark: str = ""
    """The footnote mark of the environment that it was measured in."""

    @property
    def speedup(self) -> float:
        return self.baseline_value / self.optdsl_value

    @property
    def label(self) -> str:
        return self.rule + " + clip" * self.clip

    def __str__(self) -> str:
        return f"`{self.label}`, {self.workload}, {self.dtype}, {self.call_mode}"


def _is_comparable(section: str, call_mode: str, baseline: str) -> bool:
    """Initializers are compared with every baseline; updates, only on the same kind of arrays."""
    if section in ("random", "initializers", "first") or baseline not in set(Baseline):
        return True
    is_mlx_baseline, uses_numpy = baseline == Baseline.MLX, call_mode == CallMode.NUMPY
    return baseline == Baseline.STREAM or is_mlx_baseline != uses_numpy


def build_comparisons(cases: results.Cases) -> list[Comparison]:
    """If several sections measured the same comparison, the first in `cases` is kept."""
    comparisons: dict[tuple[object, str], Comparison] = {}
    marks = results.assign_environment_marks(cases)
    for (section, rule, workload, dtype, clip, call_mode), record in cases.items():
        timings = [Timing(*fields) for fields in record.get("timings", ())]
        mode_timings = [timing for timing in timings if timing.mode == call_mode]
        if not (optdsl_timing := find_fastest_timing(mode_timings, OPTDSL)):
            continue
        kind = "step" if section in _OPTIMIZER_SECTIONS else section
        key = (kind, rule, clip, workload, dtype, call_mode)
        mark, value = marks[results.describe_environment(record)], optdsl_timing.seconds
        comparisons.setdefault((key, ""), Comparison(*key, value, mark=mark))
        for name in dict.fromkeys(timing.implementation for timing in timings):
            if name == OPTDSL or not _is_comparable(section, call_mode, name):
                continue
            if fastest := find_fastest_timing(timings, name):
                comparison = Comparison(*key, value, name, fastest.mode, fastest.seconds, mark)
                comparisons.setdefault((key, name), comparison)
    return list(comparisons.values())


def filter_comparisons(comparisons: Sequence[Comparison], **criteria: Any) -> list[Comparison]:
    """Keep those whose attributes equal the `criteria`. A tuple allows any of its values."""
    allowed_values = {
        name: value if isinstance(value, tuple) else (value,) for name, value in criteria.items()
    }
    return [
        comparison
        for comparison in comparisons
        if all(getattr(comparison, name) in values for name, values in allowed_values.items())
    ]


def select_fastest_baselines(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """For each case and call mode, keep the comparison with the fastest baseline."""
    with_baseline = (comparison for comparison in comparisons if comparison.baseline)
    slowest_first = sorted(with_baseline, key=lambda comparison: -comparison.baseline_value)
    return list({str(comparison): comparison for comparison in slowest_first}.values())


def find_worst_comparison(comparisons: Sequence[Comparison]) -> Comparison:
    return min(comparisons, key=lambda comparison: comparison.speedup)


def compute_mean_speedup(comparisons: Sequence[Comparison]) -> float:
    return statistics.geometric_mean(comparison.speedup for comparison in comparisons)


def list_marks(comparisons: Sequence[Comparison]) -> list[str]:
    """The distinct footnote marks of `comparisons`, for a figure that depends on all of them."""
    return sorted({comparison.mark for comparison in comparisons} - {""})

"""Builds the tables of every result of `benchmarks.compiled`."""

from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.comparisons import Comparison, filter_comparisons
from benchmarks.compiled.measurements import COPY, FLOAT32_STATE, FUSED_TORCH, TRAFFIC
from benchmarks.processes import ARRAYS
from benchmarks.tables import (
    PivotTable,
    format_milliseconds,
    format_overhead,
    format_speedup,
    format_speedup_percentage,
)
from benchmarks.targets import RESIDENT_ARRAYS
from optdsl.experiments.timing.task import Baseline

_TIMED_SECTIONS = {
    "update": "Update",
    "drop-in": "`optdsl.mlx.optimizers`",
    "large": "Large tensors",
    "untuned": "Untuned shapes",
    "first-step": "First step on 10,000 tensors",
    "training": "A whole training step",
    "scaling": "A later step on 10,000 tensors",
}
_MEMORY_SECTIONS = {
    "allocator-memory": "MLX's allocator",
    "process-memory": "The whole process",
    "training-memory": "A whole training step",
}


def _format_bandwidth(comparison: Comparison) -> str:
    """The baseline value is the traffic in bytes, so the speed-up is in bytes per second."""
    return f"{comparison.speedup / 1e9:.0f} GB/s"


def list_tables(comparisons: Sequence[Comparison]) -> Iterator[PivotTable]:
    select = partial(filter_comparisons, comparisons)
    for section, title in _TIMED_SECTIONS.items():
        speedups = select(kind=section, baseline=Baseline.MLX)
        yield PivotTable(f"{title}: speed-up over MLX", speedups, format_speedup)
        yield PivotTable(f"{title}: time", select(kind=section, baseline=""), format_milliseconds)
    for baseline in (FLOAT32_STATE, FUSED_TORCH):
        title = f"Quantized state: speed-up over {baseline}"
        yield PivotTable(title, select(baseline=baseline), format_speedup)
    yield PivotTable("Large tensors: bandwidth", select(baseline=TRAFFIC), _format_bandwidth)
    title = "Large tensors: bandwidth relative to a copy"
    yield PivotTable(title, select(baseline=COPY), format_speedup_percentage)
    for section, title in _MEMORY_SECTIONS.items():
        for baseline, reference in ((ARRAYS, RESIDENT_ARRAYS), (Baseline.MLX, "MLX's optimizer")):
            peaks = select(kind=section, baseline=baseline)
            yield PivotTable(
                f"{title}: peak memory relative to {reference}", peaks, format_overhead
            )

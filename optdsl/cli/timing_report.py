"""Formats the results of `optdsl bench` as a table or as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from optdsl.cli import output
from optdsl.experiments.timing.benchmark_case import BenchmarkCase
from optdsl.experiments.timing.harness import OPTDSL, Timing

_HEADINGS = ("call mode", "backend", "ms", "baseline", "ms", "speed-up")
_NUMERIC_COLUMNS = (2, 4, 5)


def serialize_case(case: BenchmarkCase) -> dict[str, Any]:
    """One element of `cells` in the `--json` output."""
    comparisons = [
        {
            "way": timing.mode,
            "peer": baseline.implementation,
            "mode": baseline.mode,
            "speedup": _compute_speedup(timing, baseline),
        }
        for timing in case.list_optdsl_timings()
        for baseline in case.list_baseline_timings(timing.mode)
    ]
    return {
        "workload": case.workload.name,
        "tensors": len(case.workload.shapes),
        "elements": case.workload.element_count,
        "dtype": case.workload.dtype,
        "timings": list(map(_serialize_timing, case.timings)),
        "comparisons": comparisons,
    }


def _serialize_timing(timing: Timing) -> dict[str, Any]:
    fields = asdict(timing)
    return {"who": fields.pop("implementation"), **fields}


def print_case(case: BenchmarkCase, matrices_only: bool) -> None:
    workload = case.workload
    tensors = output.format_count(len(workload.shapes), "tensor")
    weights = output.format_count(workload.element_count, "weight")
    output.print_line()
    output.print_line(
        (f"{workload.name}, {workload.dtype}", "bold"),
        f": {tensors}, {weights}{' (its matrices only)' * matrices_only}",
    )
    output.print_table([_HEADINGS, *_list_rows(case)], right_aligned=_NUMERIC_COLUMNS, indent="  ")
    for note in _list_notes(case.timings):
        output.print_line(("  " + note, "yellow"))


def _list_rows(case: BenchmarkCase) -> Iterator[tuple[str, ...]]:
    for timing in case.list_optdsl_timings():
        optdsl_cells = (str(timing.mode), timing.backend or "", _format_milliseconds(timing))
        if not (baselines := case.list_baseline_timings(timing.mode)):
            yield *optdsl_cells, "", "", ""
        for baseline in baselines:
            name = f"{baseline.implementation} ({baseline.mode})"
            speedup = _compute_speedup(timing, baseline)
            yield *optdsl_cells, name, _format_milliseconds(baseline), f"{speedup:.2f}x"
            optdsl_cells = ("", "", "")


def _list_notes(timings: Sequence[Timing]) -> Iterator[str]:
    """Yield one line for all the modes of an implementation that have the same note."""
    modes_by_note: dict[tuple[str, str], list[str]] = {}
    for timing in timings:
        if timing.note:
            text = f": {timing.note}" if timing.seconds else f" is skipped: {timing.note}"
            modes_by_note.setdefault((timing.implementation, text), []).append(timing.mode)
    for (implementation, text), modes in modes_by_note.items():
        is_baseline = implementation != OPTDSL
        mode_count = sum(timing.implementation == implementation for timing in timings)
        name = f"the baseline {implementation}" if is_baseline else implementation
        covers_all_modes = is_baseline and len(modes) == mode_count
        yield f"{name}{text}" if covers_all_modes else f"{name} ({', '.join(modes)}){text}"


def _compute_speedup(timing: Timing, baseline: Timing) -> float:
    assert timing.seconds and baseline.seconds
    return baseline.seconds / timing.seconds


def _format_milliseconds(timing: Timing) -> str:
    assert timing.seconds
    return f"{1000 * timing.seconds:.3f}"

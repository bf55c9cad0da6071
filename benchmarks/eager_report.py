"""Builds the tables of every result of `benchmarks.matrix`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from benchmarks import jobs, results
from benchmarks.comparisons import Comparison, filter_comparisons, select_fastest_baselines
from benchmarks.tables import (
    PivotTable,
    format_milliseconds,
    format_overhead,
    format_speedup,
    format_speedup_percentage,
    format_table,
)
from optdsl.experiments.timing.task import Baseline, CallMode

# For each section: its title, and a remark on its speed-ups or times.
_TIMED_SECTIONS = {
    "random": (
        "Random initializers",
        "PyTorch fills its tensors in place, and the others allocate new arrays.",
    ),
    "initializers": ("Initializers on the workloads", ""),
    "parameters": (
        "`Parameters` operations",
        "The MLX call modes are compared with MLX, whose `copy_from` and `share` only rebind"
        " arrays.\nNumPy arrays are compared with PyTorch.",
    ),
    "scaling": (
        "Number of 16 × 16 tensors",
        "The smallest of these models fits in the processor's caches, and the largest does not.",
    ),
    "first": (
        "First step",
        "The caches are empty, so on MLX arrays this includes the C++ build that optdsl makes once"
        " for each\ninstallation of MLX.",
    ),
}


def _list_optimizer_tables(steps: Sequence[Comparison]) -> Iterator[PivotTable]:
    select = partial(filter_comparisons, steps)
    yield PivotTable(
        "Update: speed-up over MLX under `mx.compile`",
        select(baseline=Baseline.MLX, call_mode=jobs.OPTIMIZER_CALL_MODES),
        format_speedup,
        "The largest figures arise because MLX's CPU code is slow in bfloat16, and its Linux wheel"
        " is slow\nat matrix products.",
    )
    yield PivotTable(
        "Update: speed-up over PyTorch",
        select(baseline=Baseline.TORCH),
        lambda comparison: f"{format_speedup(comparison)} over {comparison.baseline_mode}",
        "Each figure names PyTorch's fastest mode.",
    )
    compilers = {Baseline.TORCH_COMPILE: "`torch.compile`", Baseline.OPTAX: "optax with `jax.jit`"}
    for baseline, name in compilers.items():
        yield PivotTable(f"Update: speed-up over {name}", select(baseline=baseline), format_speedup)
    yield PivotTable(
        "Update: speed relative to the streaming loop",
        select(
            baseline=Baseline.STREAM, workload="gpt", call_mode=(CallMode.NUMPY, CallMode.UPDATE)
        ),
        format_speedup_percentage,
        "The loop moves the bytes of every branch and every pass, so a rule that skips work, or"
        " makes a\nsecond pass in cache, can exceed 100%.",
    )
    yield PivotTable(
        "Update: time",
        select(baseline="", call_mode=jobs.OPTIMIZER_CALL_MODES),
        format_milliseconds,
        "Memory bandwidth varies between runs, so two cases on `gpt` cannot be compared closely.",
    )


def list_tables(comparisons: Sequence[Comparison]) -> Iterator[PivotTable]:
    select = partial(filter_comparisons, comparisons)
    yield from _list_optimizer_tables(select(kind="step"))
    for section, (title, remark) in _TIMED_SECTIONS.items():
        fastest = select_fastest_baselines(select(kind=section))
        # A time comes from the same run as its speed-up, where it has one.
        durations = [*select(kind=section, baseline=""), *fastest]
        yield PivotTable(f"{title}: time", durations, format_milliseconds, remark)
        yield PivotTable(
            f"{title}: speed-up over the fastest baseline",
            fastest,
            lambda comparison: f"{format_speedup(comparison)} over {comparison.baseline}",
        )
    startups = select_fastest_baselines(select(kind="start"))
    remark = "The process imports optdsl, loads a rule and takes one small step."
    yield PivotTable("A new process: time", startups, format_milliseconds, remark)
    title = "A new process: time relative to importing NumPy and MLX"
    yield PivotTable(title, startups, format_overhead)
    peaks = select_fastest_baselines(select(kind="memory"))
    yield PivotTable("Peak memory relative to weights, gradients and state", peaks, format_overhead)


def _list_skipped_cases(cases: results.Cases) -> Iterator[tuple[str, str, str, str, str]]:
    """Yield the candidate, reason, rule, workload and dtype of each skipped or failed run."""
    for (_, rule, workload, dtype, _, _), record in cases.items():
        if "error" in record:
            yield "all", record["error"], rule, workload, dtype
        for implementation, mode, _, _, note in record.get("timings", ()):
            if note:
                candidate = ", ".join(filter(None, [implementation, mode]))
                yield candidate, re.sub("(disagrees):.*", r"\1", note), rule, workload, dtype
    for job in jobs.list_jobs():
        if job.section == "slow" and not all(key in cases for key in results.list_keys(job)):
            names = ", ".join(job.baselines if Baseline.OPTAX in job.baselines else job.call_modes)
            yield names, "not run: a step takes seconds", job.rule, job.workload, job.dtype


def _format_rule_cases(rule: str, workloads_and_dtypes: Iterable[tuple[str, str]]) -> str:
    workloads, dtypes = map(dict.fromkeys, zip(*workloads_and_dtypes, strict=True))
    dtype_prefix = f"{next(iter(dtypes))}: " if len(dtypes) == 1 else ""
    return f"`{rule}` ({dtype_prefix}{', '.join(workloads)})"


def format_skipped_cases(cases: results.Cases) -> str:
    groups: dict[tuple[str, str], dict[str, list[tuple[str, str]]]] = {}
    for candidate, reason, rule, workload, dtype in _list_skipped_cases(cases):
        groups.setdefault((candidate, reason), {}).setdefault(rule, []).append((workload, dtype))
    rows = (
        [candidate, reason, "; ".join(map(_format_rule_cases, rules, rules.values()))]
        for (candidate, reason), rules in groups.items()
    )
    return format_table(["Candidate", "Reason", "Cases"], rows)

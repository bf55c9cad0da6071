"""Evaluates the results of the compiled benchmark on one device against its targets."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks import results
from benchmarks.comparisons import Comparison, build_comparisons, filter_comparisons
from benchmarks.compiled.cases import QUANTIZED_DTYPES, get_state_dtype
from benchmarks.compiled.measurements import COPY, FLOAT32_STATE, FUSED_TORCH, LINEAR, TRAFFIC
from benchmarks.processes import ARRAYS
from benchmarks.tables import format_percentage
from benchmarks.targets import RESIDENT_ARRAYS, Target, build_overhead_target, format_targets
from optdsl.experiments.timing.harness import OPTDSL
from optdsl.experiments.timing.task import Baseline
from optdsl.experiments.timing.workloads import WORKLOADS

_MLX = "MLX"


def _has_equal_state_dtype(comparison: Comparison) -> bool:
    """MLX keeps state in the dtype of the weights. Plain SGD has none."""
    return comparison.rule == "sgd" or get_state_dtype(comparison.rule) == comparison.dtype


def _list_cpu_speed_targets(comparisons: Sequence[Comparison]) -> Iterator[Target]:
    updates = filter_comparisons(comparisons, kind="update", baseline=Baseline.MLX)
    yield Target("Speed, all workloads", _MLX, updates, 2)
    drop_ins = filter_comparisons(comparisons, kind="drop-in", baseline=Baseline.MLX)
    yield Target("Speed, `optdsl.mlx.optimizers`", _MLX, drop_ins, 2)
    for workload in WORKLOADS:
        yield Target(
            f"Speed, `{workload}`",
            _MLX,
            filter_comparisons(updates, workload=workload),
            5,
            applies_to_mean=True,
        )
    for baseline, min_speedup in ((FLOAT32_STATE, 1), (FUSED_TORCH, 2)):
        quantized = filter_comparisons(comparisons, kind="quantized", baseline=baseline)
        yield Target("Speed, `gpt`, int8 or int4 state", baseline, quantized, min_speedup)


def _list_gpu_speed_targets(comparisons: Sequence[Comparison]) -> Iterator[Target]:
    updates = filter_comparisons(comparisons, kind="update", baseline=Baseline.MLX)
    lora = filter_comparisons(updates, workload="lora")
    yield Target("Speed, `lora`", _MLX, lora, 2)
    reducing = [
        comparison for comparison in lora if comparison.clip or comparison.rule == "adafactor"
    ]
    yield Target("Speed, `lora` with clipping or Adafactor", _MLX, reducing, 3)
    copies = filter_comparisons(comparisons, kind="large", baseline=COPY)
    yield Target(
        "Bandwidth, `large`", "a device copy", copies, 0.85, format_value=format_percentage
    )
    large = filter_comparisons(comparisons, kind="large", baseline=Baseline.MLX)
    equal = [comparison for comparison in large if _has_equal_state_dtype(comparison)]
    yield Target("Speed, `large`, equal state dtype", _MLX, equal, 0.95)
    unequal = [comparison for comparison in large if not _has_equal_state_dtype(comparison)]
    yield Target("Speed, `large`, other state dtypes", _MLX, unequal, None)
    quantized = [
        comparison
        for comparison in filter_comparisons(updates, workload="gpt", dtype="bfloat16", clip=False)
        if comparison.rule.startswith("adamw")
        and get_state_dtype(comparison.rule) in QUANTIZED_DTYPES
    ]
    yield Target("Speed, `gpt`, AdamW with int8 or int4 state", _MLX, quantized, 1.5)
    for workload in ("mlp", "gpt"):
        yield Target(
            f"Speed, `{workload}`",
            _MLX,
            filter_comparisons(updates, workload=workload),
            None,
            applies_to_mean=True,
        )


def list_targets(comparisons: Sequence[Comparison], device_name: str) -> Iterator[Target]:
    """Memory, scaling and start-up have targets on the CPU only. On a GPU they are reported."""
    on_cpu, select = device_name == results.CPU, partial(filter_comparisons, comparisons)
    select_mlx = partial(select, baseline=Baseline.MLX)
    yield from (_list_cpu_speed_targets if on_cpu else _list_gpu_speed_targets)(comparisons)
    yield Target(
        "Speed, untuned shapes", _MLX, select_mlx(kind="untuned"), None, applies_to_mean=True
    )
    for section, scope in (("allocator", "MLX's allocator"), ("process", "whole process, `gpt`")):
        peaks, max_ratio = (
            select(kind=f"{section}-memory", baseline=ARRAYS),
            1.1 if on_cpu else None,
        )
        yield build_overhead_target(f"Peak memory, {scope}", RESIDENT_ARRAYS, peaks, max_ratio)
    scaling, max_ratio = select(kind="scaling", baseline=LINEAR), 2 if on_cpu else None
    yield build_overhead_target(
        "Time per tensor, 10,000 tensors", "100 tensors", scaling, max_ratio
    )
    first_steps, min_speedup = select_mlx(kind="first-step"), 1 if on_cpu else None
    yield Target("Speed of the first step, 10,000 tensors", _MLX, first_steps, min_speedup)
    yield Target("Speed of a whole training step", _MLX, select_mlx(kind="training"), None)
    peaks = select_mlx(kind="training-memory")
    yield build_overhead_target("Peak memory of a whole training step", _MLX, peaks, None)


def list_failures(cases: results.Cases) -> Iterator[str]:
    for (section, rule, workload, dtype, clip, _), record in cases.items():
        notes = [f"{name}: {note}" for name, *_, note in record.get("timings", ()) if note]
        for reason in [record["error"]] if "error" in record else notes:
            yield f"- {section}, `{rule}{' + clip' * clip}`, {workload}, {dtype}: {reason}\n"


def _list_copy_bandwidths(cases: results.Cases) -> Iterator[float]:
    for record in cases.values():
        values = {name: value for name, _, value, *_ in record.get("timings", ())}
        if values.get(COPY):
            yield values[TRAFFIC] / values[COPY]


def format_summary(cases: results.Cases, device_name: str) -> str:
    """The table of targets, the backends that ran, and every case that failed, in Markdown."""
    targets = list_targets(build_comparisons(cases), device_name)
    table = format_targets(target for target in targets if target.comparisons or target.min_speedup)
    backends = Counter(
        backend
        for record in cases.values()
        for name, _, _, backend, _ in record.get("timings", ())
        if name == OPTDSL and backend
    )
    counts = ", ".join(f"`{backend}` in {count} cases" for backend, count in backends.items())
    summary = f"{table}\n`last_backend`: {counts or 'none'}.\n"
    if bandwidths := list(_list_copy_bandwidths(cases)):
        summary += f"The median copy bandwidth is {statistics.median(bandwidths) / 1e9:.0f} GB/s.\n"
    failures = "".join(list_failures(cases))
    return f"{summary}\nCases with an error or a warning:\n\n{failures}" if failures else summary

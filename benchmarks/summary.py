"""Formats the summary tables of docs/performance.md. Every row includes its worst case."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from benchmarks import results
from benchmarks.comparisons import (
    Comparison,
    build_comparisons,
    compute_mean_speedup,
    filter_comparisons,
    find_worst_comparison,
    list_marks,
    select_fastest_baselines,
)
from benchmarks.processes import ARRAYS
from benchmarks.tables import format_milliseconds, format_overhead, format_ratio, format_table
from benchmarks.targets import RESIDENT_ARRAYS
from optdsl.experiments.timing.task import Baseline, CallMode

type Rows = Mapping[str, Sequence[Comparison]]
"""The comparisons that each row summarizes, by the row's label."""

_WORKLOAD_LABELS = {
    "mlp": "a small MLP",
    "lora": "224 LoRA tensors",
    "gpt": "a GPT of 30 M weights",
    "large": "four 4096 × 11008 tensors",
}


def _format_mean(comparisons: Sequence[Comparison]) -> str:
    if not comparisons:
        return "-"
    return format_ratio(compute_mean_speedup(comparisons)) + " ".join(list_marks(comparisons))


def _format_case(comparison: Comparison, value: str) -> str:
    case = f"`{comparison.label}`, {comparison.workload}, {comparison.dtype}"
    return f"{value}{comparison.mark} ({case})"


def _format_speedup_table(rows: Rows) -> str:
    def format_row(label: str, comparisons: Sequence[Comparison]) -> list[str]:
        worst = find_worst_comparison(comparisons)
        return [
            label,
            str(len(comparisons)),
            _format_mean(comparisons),
            _format_mean(filter_comparisons(comparisons, dtype="float32")),
            _format_case(worst, format_ratio(worst.speedup)),
        ]

    body = [format_row(label, comparisons) for label, comparisons in rows.items() if comparisons]
    headings = ["Speed-up", "Cases", "Geometric mean", "In float32", "Worst case"]
    return format_table(headings, body) if body else ""


def _format_cost_table(
    heading: str,
    rows: Rows,
    find_worst: Callable[[Sequence[Comparison]], Comparison],
    format_value: Callable[[Comparison], str],
) -> str:
    worst_cases = {label: find_worst(cases) for label, cases in rows.items() if cases}
    body = [
        [label, str(len(rows[label])), _format_case(worst, format_value(worst))]
        for label, worst in worst_cases.items()
    ]
    return format_table([heading, "Cases", "Worst case"], body) if body else ""


def _format_compiled_tables(comparisons: Sequence[Comparison]) -> list[str]:
    select_mlx = partial(filter_comparisons, comparisons, baseline=Baseline.MLX)
    speedups = {
        f"The update, on {label} (`{name}`)": select_mlx(kind=("update", "large"), workload=name)
        for name, label in _WORKLOAD_LABELS.items()
    }
    speedups["The update, on shapes that the kernels were not tuned for"] = select_mlx(
        kind="untuned"
    )
    speedups["A whole training step"] = select_mlx(kind="training")

    select_peaks = partial(filter_comparisons, comparisons, baseline=ARRAYS)
    process_peaks = select_peaks(kind="process-memory")
    muon_peaks = filter_comparisons(process_peaks, rule="muon")
    peaks = {
        f"MLX's allocator, relative to {RESIDENT_ARRAYS}": select_peaks(kind="allocator-memory"),
        f"The whole process, relative to {RESIDENT_ARRAYS}, except Muon": [
            peak for peak in process_peaks if peak not in muon_peaks
        ],
        f"The whole process, relative to {RESIDENT_ARRAYS}, with Muon": muon_peaks,
        "A whole training step, relative to MLX's optimizer": select_mlx(kind="training-memory"),
    }
    return [
        _format_speedup_table(speedups),
        _format_cost_table("Peak memory", peaks, find_worst_comparison, format_overhead),
    ]


def format_compiled_summary(devices: Mapping[str, results.Cases]) -> str:
    blocks = []
    for device_name, cases in devices.items():
        blocks += [f"#### {device_name}\n", results.format_environments(cases)]
        blocks += _format_compiled_tables(build_comparisons(cases))
    return "\n".join(filter(None, blocks)) or "No results are recorded.\n"


def format_eager_summary(cases: results.Cases) -> str:
    select = partial(filter_comparisons, build_comparisons(cases))
    select_steps = partial(select, kind="step")
    speedups = {
        "`update` on an MLX module, over MLX": select_steps(
            call_mode=CallMode.UPDATE, baseline=Baseline.MLX
        ),
        "`apply_gradients` on MLX arrays, over MLX": select_steps(
            call_mode=CallMode.APPLY, baseline=Baseline.MLX
        ),
        "NumPy arrays, over PyTorch's best mode": select_steps(baseline=Baseline.TORCH),
        "NumPy arrays, over `torch.compile`": select_steps(baseline=Baseline.TORCH_COMPILE),
        "NumPy arrays, over optax with `jax.jit`": select_steps(baseline=Baseline.OPTAX),
        "Random initializers on 16 M weights, over the fastest baseline": select_fastest_baselines(
            select(kind="random")
        ),
    }
    select_durations = partial(select, baseline="")
    durations = {
        "First update on MLX arrays, with an empty cache": select_durations(
            kind="first", call_mode=CallMode.UPDATE
        ),
        "First update on NumPy arrays, with an empty cache": select_durations(
            kind="first", call_mode=CallMode.NUMPY
        ),
        "A new process up to its first update, with a warm cache": select_durations(kind="start"),
    }
    find_slowest = partial(max, key=lambda comparison: comparison.optdsl_value)
    blocks = [
        results.format_environments(cases),
        _format_speedup_table(speedups),
        _format_cost_table("Start-up time", durations, find_slowest, format_milliseconds),
    ]
    return "\n".join(filter(None, blocks))

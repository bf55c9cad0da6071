"""Performance targets, and those that apply to the results of `benchmarks.matrix`."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks.comparisons import (
    Comparison,
    compute_mean_speedup,
    filter_comparisons,
    find_worst_comparison,
    list_marks,
    select_fastest_baselines,
)
from benchmarks.jobs import TENSOR_COUNTS
from benchmarks.tables import format_inverse, format_percentage, format_ratio, format_table
from optdsl.experiments.timing.task import Baseline, CallMode

RESIDENT_ARRAYS = "weights, gradients and state"
_MAX_STARTUP_SECONDS = 0.25


@dataclass(frozen=True)
class Target:
    case: str
    reference: str
    comparisons: Sequence[Comparison]
    min_speedup: float | None
    """The bound on every case, or on their geometric mean. None only reports the value."""
    applies_to_mean: bool = False
    format_value: Callable[[float], str] = format_ratio
    bound_text: str = "at least"

    def format_row(self) -> tuple[str, ...]:
        description = (self.case, self.reference, self._format_bound())
        if not self.comparisons:
            return *description, "", "not run", ""
        worst = find_worst_comparison(self.comparisons)
        speedup = compute_mean_speedup(self.comparisons) if self.applies_to_mean else worst.speedup
        measured, worst_case = self.format_value(speedup), str(worst)
        if self.applies_to_mean:
            if float32_cases := filter_comparisons(self.comparisons, dtype="float32"):
                measured += f"; {format_ratio(compute_mean_speedup(float32_cases))} in float32"
            worst_case += f": {format_ratio(worst.speedup)}"
        # A mean depends on every comparison, and a minimum on the worst alone.
        marks = list_marks(self.comparisons if self.applies_to_mean else [worst])
        return *description, " ".join([measured, *marks]), self._format_verdict(speedup), worst_case

    def _format_bound(self) -> str:
        if self.min_speedup is None:
            return "none"
        scope = "geometric mean" if self.applies_to_mean else "every case"
        bound = re.sub(r"\.?0+x", "x", self.format_value(self.min_speedup))
        return f"{scope} {self.bound_text} {bound}"

    def _format_verdict(self, speedup: float) -> str:
        case_count = len(self.comparisons)
        if self.min_speedup is None:
            return f"{'geometric mean' if self.applies_to_mean else 'worst'} of {case_count}"
        verdict = "met" if speedup >= self.min_speedup else "**missed**"
        if self.applies_to_mean:
            return verdict
        pass_count = sum(comparison.speedup >= self.min_speedup for comparison in self.comparisons)
        return f"{verdict}, {pass_count} of {case_count} cases pass"


def format_targets(targets: Iterable[Target]) -> str:
    headings = ["Case", "Compared with", "Target", "Measured", "Result", "Worst case"]
    return format_table(headings, (target.format_row() for target in targets))


def build_overhead_target(
    case: str, reference: str, comparisons: Sequence[Comparison], max_ratio: float | None
) -> Target:
    """A target that bounds optdsl's value divided by the baseline's."""
    min_speedup = max_ratio and 1 / max_ratio
    return Target(
        case, reference, comparisons, min_speedup, format_value=format_inverse, bound_text="at most"
    )


def _build_duration_target(
    case: str, comparisons: Sequence[Comparison], max_seconds: float | None
) -> Target:
    # Against a baseline of one second, the speed-up is the reciprocal of the duration.
    rates = [replace(comparison, baseline_value=1) for comparison in comparisons]
    target = build_overhead_target(case, "", rates, max_seconds)
    return replace(target, format_value=lambda rate: f"{1000 / rate:.0f} ms")


def _compare_with_linear_scaling(comparisons: Sequence[Comparison]) -> Iterator[Comparison]:
    """Compare the step on the most tensors with a linear extrapolation from the fewest."""
    min_count, max_count = TENSOR_COUNTS[0], TENSOR_COUNTS[-1]
    scaling = filter_comparisons(comparisons, kind="scaling", baseline="")
    for large in filter_comparisons(scaling, workload=str(max_count)):
        for small in filter_comparisons(
            scaling, workload=str(min_count), call_mode=large.call_mode, clip=large.clip
        ):
            linear_seconds = small.optdsl_value * max_count / min_count
            yield replace(large, baseline="linear", baseline_value=linear_seconds)


def list_speed_targets(comparisons: Sequence[Comparison]) -> Iterator[Target]:
    steps = filter_comparisons(comparisons, kind="step")
    case, reference = "`update` on an MLX module", "MLX under `mx.compile`"
    updates = filter_comparisons(steps, call_mode=CallMode.UPDATE, baseline=Baseline.MLX)
    yield Target(case, reference, updates, 2)
    for workload, min_speedup in (("gpt", 4), ("lora", 3), ("mlp", 3)):
        selected = filter_comparisons(updates, workload=workload)
        yield Target(
            f"{case}, `{workload}`", reference, selected, min_speedup, applies_to_mean=True
        )

    case, reference = "`update` on NumPy arrays", "PyTorch's best mode"
    numpy_steps = filter_comparisons(steps, call_mode=CallMode.NUMPY)
    selected = filter_comparisons(numpy_steps, baseline=Baseline.TORCH)
    yield Target(case, reference, selected, 0.9)
    yield Target(case, reference, selected, 2, applies_to_mean=True)
    compilers = {Baseline.TORCH_COMPILE: "`torch.compile`", Baseline.OPTAX: "optax, `jax.jit`"}
    for baseline, reference in compilers.items():
        selected = filter_comparisons(numpy_steps, baseline=baseline)
        yield Target("NumPy arrays, `gpt`, float32", reference, selected, 0.9)

    streams = filter_comparisons(steps, baseline=Baseline.STREAM, workload="gpt")
    for call_mode, arrays in ((CallMode.NUMPY, "NumPy arrays"), (CallMode.UPDATE, "MLX module")):
        case = f"{arrays}, `gpt`, no linear algebra"
        selected = filter_comparisons(streams, call_mode=call_mode)
        yield Target(case, "a streaming loop", selected, 0.85, format_value=format_percentage)

    selected = select_fastest_baselines(filter_comparisons(comparisons, kind="random"))
    yield Target("Random initializers, 16 M", "the fastest baseline of the run", selected, 2)


def list_overhead_targets(comparisons: Sequence[Comparison]) -> Iterator[Target]:
    first_steps, startups, peaks = (
        select_fastest_baselines(filter_comparisons(comparisons, kind=kind))
        for kind in ("first", "start", "memory")
    )
    case = "First step on `gpt`, empty caches"
    yield Target(case, "`torch.compile`", first_steps, 20)
    durations = filter_comparisons(comparisons, kind="first", baseline="")
    yield _build_duration_target(case, durations, None)
    yield _build_duration_target("A new process, warm cache", startups, _MAX_STARTUP_SECONDS)
    yield build_overhead_target("Peak memory on `gpt`", RESIDENT_ARRAYS, peaks, 1.1)
    scaling = list(_compare_with_linear_scaling(comparisons))
    yield build_overhead_target("Time per tensor, 10,000 tensors", "100 tensors", scaling, 1.5)

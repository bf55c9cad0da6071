"""Times one rule on one workload, and pairs each call mode with its baselines."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from optdsl.api.initializer import Initializer
from optdsl.api.optimizer import Optimizer
from optdsl.diagnostics.errors import Error, UnavailableError
from optdsl.experiments.timing import initializers, optimizers
from optdsl.experiments.timing.harness import OPTDSL, Timing, find_fastest_timing
from optdsl.experiments.timing.mlx_workloads import import_mlx
from optdsl.experiments.timing.task import Baseline, CallMode, UpdateTask
from optdsl.experiments.timing.workloads import WORKLOADS, Workload, list_leaves
from optdsl.ir.types import DType

type TimedRule = Optimizer | Initializer


@dataclass(frozen=True)
class BenchmarkCase:
    workload: Workload
    timings: list[Timing]
    is_optimizer: bool

    def list_optdsl_timings(self) -> list[Timing]:
        """The timings of the call modes that ran."""
        return [
            timing for timing in self.timings if timing.implementation == OPTDSL and timing.seconds
        ]

    def list_baseline_timings(self, call_mode: str) -> list[Timing]:
        """The fastest mode of each baseline that `call_mode` is compared with."""
        names = optimizers.list_comparable_baselines(call_mode) if self.is_optimizer else Baseline
        return [timing for name in names if (timing := find_fastest_timing(self.timings, name))]


def get_call_modes(rule: TimedRule) -> tuple[CallMode, ...]:
    return optimizers.CALL_MODES if isinstance(rule, Optimizer) else initializers.CALL_MODES


def select_supported_tensors(rule: TimedRule, workload: Workload) -> Workload:
    """Return `workload`, or only its matrices if `rule` rejects its vectors."""
    try:
        if isinstance(rule, Optimizer):
            rule.explain(workload.build_placeholders())
        else:
            arrays = zip(workload.names, list_leaves(workload.build_placeholders()), strict=True)
            rule.many({name: array for name, array in arrays if array.ndim < 2})
    except Error:
        return workload.matrices
    return workload


def uses_linear_algebra(optimizer: Optimizer) -> bool:
    """One update of such a rule can take minutes on the larger workloads."""
    workload = select_supported_tensors(optimizer, Workload("mlp", WORKLOADS["mlp"], DType.FLOAT32))
    return UpdateTask(optimizer, workload).has_linear_algebra()


def time_case(
    rule: TimedRule,
    workload: Workload,
    call_modes: Collection[CallMode],
    baselines: Collection[Baseline],
    duration_seconds: float,
    clip: bool = False,
    baseline_rule: TimedRule | None = None,
) -> BenchmarkCase:
    """With `baseline_rule`, which must be of the same kind, the baselines run that instead."""
    with raise_mlx_cache_limit(32 * workload.element_count * len(call_modes)):
        if isinstance(rule, Initializer):
            assert not isinstance(baseline_rule, Optimizer)
            timings = initializers.time_initializer(
                rule, workload, call_modes, baselines, duration_seconds, baseline_rule
            )
        else:
            assert not isinstance(baseline_rule, Initializer)
            task = UpdateTask(rule, workload, clip)
            baseline_task = UpdateTask(baseline_rule, workload, clip) if baseline_rule else None
            timings = optimizers.time_optimizer(
                task, call_modes, baselines, duration_seconds, baseline_task
            )
    return BenchmarkCase(workload, timings, isinstance(rule, Optimizer))


@contextmanager
def raise_mlx_cache_limit(min_bytes: int) -> Iterator[None]:
    """Let MLX, if it is installed, cache at least `min_bytes` of freed buffers.

    At its CPU default of 32 MB, MLX's optimizers spend half of a large step on page faults.
    """
    with ExitStack() as cleanup:
        with suppress(UnavailableError):
            mx = import_mlx()
            previous_limit = mx.set_cache_limit(min_bytes)
            mx.set_cache_limit(max(previous_limit, min_bytes))
            if previous_limit < min_bytes:
                cleanup.callback(mx.clear_cache)
                cleanup.callback(mx.set_cache_limit, previous_limit)
        yield

"""Times the classes of `optdsl.mlx.optimizers` against MLX's, with the same arguments."""

from dataclasses import replace
from functools import partial
from types import ModuleType

import mlx.optimizers

import optdsl.mlx.optimizers
from benchmarks.compiled.cases import DROP_IN_ARGUMENTS
from benchmarks.jobs import Job
from optdsl.experiments.timing import mlx_workloads
from optdsl.experiments.timing.harness import OPTDSL, Candidate, CandidateSpec
from optdsl.experiments.timing.optimizers import build_result_checker
from optdsl.experiments.timing.task import Baseline, CallMode
from optdsl.experiments.timing.workloads import Workload


def _build_candidate(module: ModuleType, job: Job, workload: Workload) -> Candidate:
    optimizer = getattr(module, job.name)(learning_rate=1e-3, **DROP_IN_ARGUMENTS[job.rule])
    gradients = mlx_workloads.get_gradients(workload)
    candidate = mlx_workloads.build_step_candidate(
        workload, optimizer, optimizer.update, gradients, {}, compiled=True
    )
    return replace(candidate, get_backend=lambda: getattr(optimizer, "last_backend", None))


def build_drop_in_specs(job: Job, workload: Workload) -> list[CandidateSpec]:
    has_inexact_sum = job.name == "Adafactor" and workload.has_long_sums
    checker = replace(build_result_checker(workload), low_precision=has_inexact_sum)
    return [
        CandidateSpec(name, mode, partial(_build_candidate, module, job, workload), checker)
        for name, mode, module in (
            (OPTDSL, CallMode.COMPILE, optdsl.mlx.optimizers),
            (Baseline.MLX, "compiled", mlx.optimizers),
        )
    ]

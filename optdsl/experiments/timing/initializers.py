"""Times an initializer on a workload, in optdsl and in the baselines."""

import copy
from collections.abc import Collection
from functools import partial
from typing import Literal

from optdsl.api.initializer import Initializer
from optdsl.arrays.lookup import load_adapter
from optdsl.experiments.timing.baselines import mlx, numpy, torch
from optdsl.experiments.timing.harness import (
    OPTDSL,
    Candidate,
    CandidateSpec,
    Timing,
    run_benchmarks,
)
from optdsl.experiments.timing.optimizer_mappings import get_standard_name
from optdsl.experiments.timing.result_checks import MomentChecker
from optdsl.experiments.timing.samplers import build_sampling_candidate
from optdsl.experiments.timing.task import Baseline, CallMode, build_uninstalled_spec, is_installed
from optdsl.experiments.timing.workloads import Workload

CALL_MODES = (CallMode.MLX, CallMode.NUMPY)
_BASELINE_MODES = (
    (Baseline.MLX, "plain", mlx.build_initializer_candidate),
    (Baseline.MLX, "compiled", mlx.build_compiled_initializer_candidate),
    (Baseline.TORCH, "in place", torch.build_initializer_candidate),
    (Baseline.NUMPY, "Generator", numpy.build_initializer_candidate),
)


def time_initializer(
    initializer: Initializer,
    workload: Workload,
    call_modes: Collection[CallMode],
    baselines: Collection[Baseline],
    duration_seconds: float,
    baseline_initializer: Initializer | None = None,
) -> list[Timing]:
    """With `baseline_initializer`, the baselines run that instead, and are not checked."""
    checker = MomentChecker()
    specs = [
        CandidateSpec(
            OPTDSL, mode, partial(_build_optdsl_candidate, initializer, workload, mode), checker
        )
        for mode in call_modes
    ]
    reference = baseline_initializer or initializer
    baseline_checker = None if baseline_initializer else checker
    for baseline, mode, build_candidate in _BASELINE_MODES:
        if baseline in baselines and get_standard_name(reference.hyperparameters):
            spec = CandidateSpec(
                baseline, mode, partial(build_candidate, reference, workload), baseline_checker
            )
            specs.append(spec if is_installed(baseline) else build_uninstalled_spec(baseline))
    return run_benchmarks(specs, duration_seconds)


def _build_optdsl_candidate(
    initializer: Initializer, workload: Workload, call_mode: CallMode
) -> Candidate:
    library: Literal["mlx", "numpy"] = "mlx" if call_mode is CallMode.MLX else "numpy"
    adapter, initializer = load_adapter(library), copy.deepcopy(initializer)
    templates = {
        name: adapter.module.zeros(shape, adapter.get_dtype(workload.dtype))
        for name, shape in zip(workload.names, workload.shapes, strict=True)
    }
    adapter.evaluate_arrays(list(templates.values()))
    return build_sampling_candidate(lambda: list(initializer.many(templates).values()), library)

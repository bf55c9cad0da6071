"""Measures one job of the library benchmark."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import mlx.core as mx

from benchmarks import processes
from benchmarks.jobs import Job, build_rule
from benchmarks.library import matrix_peers, peer_declarations, rule_peers
from benchmarks.library.cases import LAYOUTS, PERIOD
from benchmarks.library.torch_peers import TorchPeer
from optdsl.experiments.timing.harness import (
    Candidate,
    CandidateSpec,
    Timing,
    run_benchmarks,
)
from optdsl.experiments.timing.optimizers import build_candidate_specs
from optdsl.experiments.timing.result_checks import NullChecker
from optdsl.experiments.timing.task import Baseline, UpdateTask
from optdsl.experiments.timing.workloads import Workload
from optdsl.ir.types import DType

_WARM_UP_STEPS = {"adashift": 10, "lbfgs": 20}
"""The peers of these rules do less work until their histories are full."""


@functools.cache
def _get_workload(name: str) -> Workload:
    return Workload(name, LAYOUTS[name], DType.FLOAT32)


def _list_matrix_specs(job: Job, peers: Iterable[TorchPeer]) -> list[CandidateSpec]:
    """Both sides update only the matrices of the workload."""
    workload = _get_workload(job.workload).matrices
    specs = build_candidate_specs(UpdateTask(build_rule(job.rule), workload), job.call_modes, ())
    return [*specs, *(spec for peer in peers for spec in peer.list_specs(workload))]


def _time_specs(specs: Sequence[CandidateSpec], job: Job) -> list[Timing]:
    """The library's tests compare results with the peers'. Here they only have to be finite."""
    unchecked = [replace(spec, checker=spec.checker and NullChecker()) for spec in specs]
    return run_benchmarks(unchecked, job.seconds)


def _time_muon(job: Job) -> list[Timing]:
    # Most processors emulate 16-bit products, which would take minutes on `gpt`.
    peers = matrix_peers.list_muon_peers(job.name, includes_shipped=job.workload != "gpt")
    return _time_specs(_list_matrix_specs(job, peers), job)


def _time_muon_in_16_bits(job: Job) -> list[Timing]:
    on_gpu = mx.default_device() == mx.gpu
    device = ("mps" if mx.metal.is_available() else "cuda") if on_gpu else "cpu"
    specs = _list_matrix_specs(job, matrix_peers.list_gpu_peers(device))
    mlx_task = UpdateTask(build_rule("muon(weight_decay=0)"), _get_workload(job.workload).matrices)
    _, mlx_spec = build_candidate_specs(mlx_task, job.call_modes, [Baseline.MLX])
    return _time_specs([*specs, mlx_spec], job)


def _run_steps(candidate: Candidate, step_count: int) -> None:
    for step in range(step_count):
        candidate.prepare_step(1 + step % 2)
        candidate.run_step(1 + step % 2)


def _build_period_candidate(spec: CandidateSpec) -> Candidate:
    """A call is `PERIOD` steps, so it includes the peer's copies of the gradients, at under 1%."""
    candidate = spec.build_candidate()

    def run_period(gradient_index: int) -> None:
        # Only the harness's first call has index 0. It is not timed, and only has to compile.
        _run_steps(candidate, PERIOD if gradient_index else 2)

    return replace(candidate, run_step=run_period, prepare_step=lambda _: None)


def _time_period(job: Job) -> list[Timing]:
    specs = [
        replace(spec, build_candidate=functools.partial(_build_period_candidate, spec))
        for spec in _list_matrix_specs(job, matrix_peers.list_preconditioned_peers(job.name))
    ]
    return [
        replace(timing, seconds=timing.seconds and timing.seconds / PERIOD)
        for timing in _time_specs(specs, job)
    ]


def _time_against_stream(job: Job) -> list[Timing]:
    optimizer = peer_declarations.build_optimizer(peer_declarations.list_cases(job.name)[0])
    task = UpdateTask(optimizer, _get_workload(job.workload))
    return _time_specs(build_candidate_specs(task, job.call_modes, [Baseline.STREAM]), job)


def _add_warm_up(spec: CandidateSpec, step_count: int) -> CandidateSpec:
    def build_candidate() -> Candidate:
        _run_steps(candidate := spec.build_candidate(), step_count)
        return candidate

    return replace(spec, build_candidate=build_candidate)


def _time_against_peer(job: Job) -> list[Timing]:
    workload = _get_workload(job.workload)
    case, peer_specs = rule_peers.find_peer(job.name, workload)
    task = UpdateTask(peer_declarations.build_optimizer(case), workload)
    peer_specs = [_add_warm_up(spec, _WARM_UP_STEPS.get(job.name, 0)) for spec in peer_specs]
    return _time_specs([*build_candidate_specs(task, job.call_modes, ()), *peer_specs], job)


_MEASUREMENTS = {
    "muon": _time_muon,
    "memory": processes.measure_peak_memory,
    "preconditioned": _time_period,
    "stream": _time_against_stream,
    "rules": _time_against_peer,
    "gpu": _time_muon_in_16_bits,
}


def measure_job(job: Job) -> list[Timing]:
    return _MEASUREMENTS[job.section](job)

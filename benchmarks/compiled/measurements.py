"""Measures one job of the compiled benchmark. In a memory section, a `Timing` holds bytes."""

import functools
import gc
import time
from dataclasses import replace

import mlx.core as mx

from benchmarks import processes
from benchmarks.compiled.cases import LAYOUTS
from benchmarks.compiled.drop_in import build_drop_in_specs
from benchmarks.compiled.training import build_training_specs
from benchmarks.jobs import Job, build_rule
from optdsl.experiments.timing import mlx_workloads
from optdsl.experiments.timing.benchmark_case import select_supported_tensors
from optdsl.experiments.timing.harness import Candidate, CandidateSpec, Timing, run_benchmarks
from optdsl.experiments.timing.optimizers import build_candidate_specs
from optdsl.experiments.timing.task import Baseline, CallMode, UpdateTask
from optdsl.experiments.timing.workloads import Workload
from optdsl.ir.types import DType

COPY, TRAFFIC, LINEAR = "copy", "traffic", "linear"
FLOAT32_STATE, FUSED_TORCH = "float32 state", "fused PyTorch"
_MAX_COPY_ELEMENTS = 1 << 29
_MEMORY_STEP_COUNT = 3


@functools.cache
def _get_workload(name: str, dtype: str) -> mlx_workloads.DeviceWorkload:
    return mlx_workloads.DeviceWorkload(name, LAYOUTS[name], DType(dtype))


def _build_task(job: Job) -> UpdateTask:
    optimizer = build_rule(job.rule)
    workload = select_supported_tensors(optimizer, _get_workload(job.workload, job.dtype))
    return UpdateTask(optimizer, workload, job.clip)


def _time_update(job: Job) -> list[Timing]:
    return run_benchmarks(
        build_candidate_specs(_build_task(job), job.call_modes, job.baselines), job.seconds
    )


def _build_copy_candidate(element_count: int) -> Candidate:
    source = mx.arange(element_count, dtype=mx.uint32)
    mx.eval(source)
    return Candidate(lambda _: mx.eval(source + 1), list)


def _time_update_and_copy(job: Job) -> list[Timing]:
    """Adds the update's traffic in bytes, and the time that it takes at the copy bandwidth."""
    task = _build_task(job)
    element_count = min(4 * task.workload.element_count, _MAX_COPY_ELEMENTS)
    copy_spec = CandidateSpec(COPY, "", functools.partial(_build_copy_candidate, element_count))
    *timings, copy = run_benchmarks(
        [*build_candidate_specs(task, job.call_modes, job.baselines), copy_spec], job.seconds
    )
    traffic_bytes = task.explain_update().bytes_per_element * task.workload.element_count
    # The copy reads and writes 4 bytes for each element.
    copy_seconds = copy.seconds and copy.seconds * traffic_bytes / (8 * element_count)
    return [*timings, replace(copy, seconds=copy_seconds), Timing(TRAFFIC, "", traffic_bytes)]


def _time_quantized_state(job: Job) -> list[Timing]:
    """Times `job` in one run with float32 state and, in bfloat16, with fused PyTorch."""
    tasks = _build_task(job), _build_task(replace(job, rule=job.name))
    quantized, float32 = (build_candidate_specs(task, job.call_modes, ())[0] for task in tasks)
    specs = [quantized, replace(float32, implementation=FLOAT32_STATE)]
    if job.dtype == "bfloat16":
        workload = Workload(job.workload, LAYOUTS[job.workload], DType(job.dtype))
        host_task = replace(tasks[1], workload=workload)
        specs += [
            replace(spec, implementation=FUSED_TORCH)
            for spec in build_candidate_specs(host_task, [CallMode.NUMPY], [Baseline.TORCH])
            if spec.mode == "fused"
        ]
    # The candidates have different weights or precisions, so their results are not compared.
    return run_benchmarks([replace(spec, checker=None) for spec in specs], 10 * job.seconds)


def _time_scaling(job: Job) -> list[Timing]:
    """Times `job` and 100 tensors in one run, and scales the latter to `job`'s tensor count."""
    tasks = _build_task(job), _build_task(replace(job, workload="100"))
    # The two workloads have different weights, so their results are not compared.
    specs = [
        replace(build_candidate_specs(task, job.call_modes, ())[0], checker=None) for task in tasks
    ]
    timing, reference = run_benchmarks(specs, 10 * job.seconds)
    count_ratio = len(tasks[0].workload.shapes) / len(tasks[1].workload.shapes)
    linear_seconds = reference.seconds and reference.seconds * count_ratio
    return [timing, replace(reference, implementation=LINEAR, seconds=linear_seconds)]


def _time_first_step(job: Job) -> list[Timing]:
    """From building the optimizer to the end of its first step, with kernels already compiled."""
    warm_up_task, task = _build_task(replace(job, workload="100")), _build_task(job)
    for spec in build_candidate_specs(warm_up_task, job.call_modes, job.baselines):
        spec.build_candidate().run_step(0)
    mlx_workloads.get_gradients(task.workload)
    timings = []
    for spec in build_candidate_specs(task, job.call_modes, job.baselines):
        gc.collect()
        start = time.perf_counter()
        (candidate := spec.build_candidate()).run_step(0)
        seconds = time.perf_counter() - start
        timings.append(Timing(spec.implementation, spec.mode, seconds, candidate.get_backend()))
    return timings


def measure_peak_bytes(spec: CandidateSpec, shared_bytes: int = 0) -> Timing:
    """The peak of MLX's allocator over the first steps of a new candidate, plus `shared_bytes`."""
    gc.collect()
    mx.synchronize()
    initial_bytes = mx.get_active_memory()
    candidate = spec.build_candidate()
    mx.reset_peak_memory()
    for index in range(_MEMORY_STEP_COUNT):
        candidate.run_step(index)
    peak_bytes = mx.get_peak_memory() - initial_bytes + shared_bytes
    return Timing(spec.implementation, spec.mode, peak_bytes, candidate.get_backend())


def _measure_allocator_memory(job: Job) -> list[Timing]:
    """The gradient sets exist before the candidate does, and one of them is counted."""
    task = _build_task(job)
    mlx_workloads.get_gradients(task.workload)
    (spec,) = build_candidate_specs(task, job.call_modes, ())
    gradient_bytes = task.workload.dtype.count_bytes((task.workload.element_count,))
    return [measure_peak_bytes(spec, gradient_bytes), processes.count_resident_bytes(task)]


def _time_training(job: Job) -> list[Timing]:
    return run_benchmarks(build_training_specs(_build_task(job)), 5 * job.seconds)


def _measure_training_memory(job: Job) -> list[Timing]:
    task = _build_task(job)
    peaks = map(measure_peak_bytes, build_training_specs(task))
    return [*peaks, processes.count_resident_bytes(task)]


def _time_drop_in(job: Job) -> list[Timing]:
    specs = build_drop_in_specs(job, _get_workload(job.workload, job.dtype))
    return run_benchmarks(specs, job.seconds)


_MEASUREMENTS = {
    "update": _time_update,
    "large": _time_update_and_copy,
    "allocator-memory": _measure_allocator_memory,
    "process-memory": processes.measure_peak_memory,
    "scaling": _time_scaling,
    "first-step": _time_first_step,
    "untuned": _time_update,
    "training": _time_training,
    "training-memory": _measure_training_memory,
    "drop-in": _time_drop_in,
    "quantized": _time_quantized_state,
}


def measure_job(job: Job) -> list[Timing]:
    return _MEASUREMENTS[job.section](job)

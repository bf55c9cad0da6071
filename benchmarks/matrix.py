"""Times the standard library against its baselines on the CPU, and appends to a results file.

    python -m benchmarks.matrix [--section NAME ...] [--rule NAME ...] [--workload NAME ...]

It skips the cases that the file has, so it can be interrupted and run again. The optional baselines
are not dependencies of the project: `pip install torch jax optax`.
"""

import argparse
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from benchmarks import jobs, operations, processes, results, runner
from benchmarks.jobs import Job
from optdsl.experiments.timing.benchmark_case import select_supported_tensors, time_case
from optdsl.experiments.timing.harness import Timing
from optdsl.experiments.timing.machine import collect_machine_info
from optdsl.experiments.timing.task import CallMode
from optdsl.experiments.timing.workloads import Workload
from optdsl.ir.types import DType

_SECTION_TIMEOUT_SECONDS = {"first": 300, "compilers": 180, "slow": 600}
_DEFAULT_TIMEOUT_SECONDS = 60
_SECTION_GROUPS = {"targets": jobs.TARGET_SECTIONS, "others": jobs.OTHER_SECTIONS}


@functools.cache
def _get_workload(name: str, dtype: str) -> Workload:
    return Workload(name, jobs.LAYOUTS[name], DType(dtype))


def measure_job(job: Job) -> list[Timing]:
    if job.section in processes.MEASUREMENTS:
        return processes.MEASUREMENTS[job.section](job)
    workload = _get_workload(job.workload, job.dtype)
    if job.section == "parameters":
        return operations.time_operation(job.rule, workload, job.call_modes, job.seconds)
    rule = jobs.build_rule(job.rule)
    if job.name in jobs.MATRICES_ONLY:
        workload = workload.matrices
    else:
        workload = select_supported_tensors(rule, workload)
    return time_case(rule, workload, job.call_modes, job.baselines, job.seconds, job.clip).timings


def _select_jobs(all_jobs: Iterable[Job], options: argparse.Namespace) -> Iterator[Job]:
    sections = {name for group in options.section for name in _SECTION_GROUPS.get(group, [group])}
    for job in all_jobs:
        if job.section in sections:
            call_modes = tuple(mode for mode in job.call_modes if mode in (options.way or [mode]))
            yield replace(job, call_modes=call_modes, seconds=job.seconds * options.longer)


def main(arguments: Sequence[str] | None = None) -> None:
    all_jobs = jobs.list_jobs()
    parser = runner.build_parser(__doc__, all_jobs, results.RESULTS_PATH)
    parser.add_argument(
        "--section", nargs="+", choices=[*_SECTION_GROUPS, *jobs.SECTIONS], default=_SECTION_GROUPS
    )
    parser.add_argument("--way", nargs="+", choices=list(map(str, CallMode)), help="call modes")
    parser.add_argument("--longer", type=float, default=1, help="multiplies each case's duration")
    options = runner.parse_options(parser, arguments, all_jobs)
    runner.run_jobs(
        runner.select_pending_jobs(_select_jobs(all_jobs, options), options, results.CPU),
        runner.Worker(measure_job, force_cpu=True),
        collect_machine_info() | {"mlx_device": "cpu", "gpu": None},
        options.results,
        lambda job: (
            options.limit or _SECTION_TIMEOUT_SECONDS.get(job.section, _DEFAULT_TIMEOUT_SECONDS)
        ),
    )


if __name__ == "__main__":
    main()

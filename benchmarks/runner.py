"""Selects benchmark jobs, runs them in a worker process, and appends their results to a file."""

import argparse
import gc
import multiprocessing
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import mlx.core as mx

from benchmarks import jobs, results
from benchmarks.jobs import Job
from optdsl.experiments.timing.benchmark_case import raise_mlx_cache_limit
from optdsl.experiments.timing.harness import Timing

type Measurement = Callable[[Job], list[Timing]]

_CACHE_BYTES = 4 << 30


def _serve_jobs(connection: Connection, measure_job: Measurement, force_cpu: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if force_cpu:
        mx.set_default_device(mx.cpu)
    # One buffer cache for all jobs avoids page faults in each job's first steps.
    with raise_mlx_cache_limit(_CACHE_BYTES), suppress(EOFError):
        while True:
            job = connection.recv()
            try:
                outcome = measure_job(job)
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}".partition("\n")[0]
            if job.workload in ("gpt", "16M", "large"):
                gc.collect()
            connection.send(outcome)


class Worker:
    """A process that keeps its workloads between jobs, and is replaced when a job fails.

    A failed CUDA kernel leaves its context unusable, so an exception also ends the process.
    """

    def __init__(self, measure_job: Measurement, force_cpu: bool) -> None:
        self._arguments, self._process = (measure_job, force_cpu), None

    def run_job(self, job: Job, timeout: float) -> results.Outcome:
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._connection, child = context.Pipe()
            self._process = context.Process(target=_serve_jobs, args=(child, *self._arguments))
            self._process.start()
            child.close()
        try:
            self._connection.send(job)
            is_finished = self._connection.poll(timeout)
            outcome = self._connection.recv() if is_finished else f"it took more than {timeout:g} s"
        except (EOFError, OSError):
            outcome = "its process died"
        if isinstance(outcome, str):
            self.stop_process()
        return outcome

    def stop_process(self) -> None:
        if self._process:
            self._connection.close()
            self._process.join(3)
            self._process.kill()
            self._process.join()
        self._process = None


def build_parser(
    description: str, all_jobs: Sequence[Job], results_path: Path
) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark command has."""
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    workloads = list(dict.fromkeys(job.workload for job in all_jobs))
    parser.add_argument("--rule", nargs="+", help="names of rules or of operations")
    parser.add_argument("--workload", nargs="+", choices=workloads)
    parser.add_argument("--dtype", nargs="+", choices=jobs.DTYPES)
    parser.add_argument("--results", type=Path, default=results_path)
    parser.add_argument("--again", action="store_true", help="rerun the cases that the file has")
    parser.add_argument("--limit", type=float, help="the timeout of one case, in seconds")
    return parser


def parse_options(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None, all_jobs: Sequence[Job]
) -> argparse.Namespace:
    options = parser.parse_args(arguments)
    if options.rule and (unknown := set(options.rule) - {job.name for job in all_jobs}):
        parser.error(f"--rule: this benchmark has no {', '.join(sorted(unknown))}")
    return options


def select_pending_jobs(
    all_jobs: Iterable[Job], options: argparse.Namespace, device_name: str
) -> list[Job]:
    """The jobs that pass the filters of `build_parser` and, unless `--again`, have no result."""
    recorded = {} if options.again else results.read_cases(options.results, device_name)
    return [
        job
        for job in all_jobs
        if job.name in (options.rule or [job.name])
        and job.workload in (options.workload or [job.workload])
        and job.dtype in (options.dtype or [job.dtype])
        and any("timings" not in recorded.get(key, {}) for key in results.list_keys(job))
    ]


def run_jobs(
    pending: Sequence[Job],
    worker: Worker,
    machine: results.Record,
    results_path: Path,
    get_timeout: Callable[[Job], float],
    budget_seconds: float | None = None,
) -> None:
    """Run `pending` in order. No job starts after `budget_seconds`."""
    run_start = time.perf_counter()
    print("Cases to run:", dict(Counter(job.section for job in pending)), flush=True)
    if pending:
        results.append_record(results_path, {"machine": machine})
    try:
        for index, job in enumerate(pending):
            job_start = time.perf_counter()
            if budget_seconds is not None and job_start - run_start > budget_seconds:
                print(f"--budget is spent. Run again for the other {len(pending) - index} cases.")
                break
            outcome = worker.run_job(job, get_timeout(job))
            record = results.build_record(job, outcome, (end := time.perf_counter()) - job_start)
            results.append_record(
                results_path, record | {"device": results.get_device_name(machine)}
            )
            case = f"{job.section} {job.rule}{' clipped' * job.clip} {job.workload} {job.dtype}"
            print(f"{end - run_start:5.0f} s  {case}: {_format_outcome(outcome)}", flush=True)
    finally:
        worker.stop_process()


def _format_outcome(outcome: results.Outcome) -> str:
    if isinstance(outcome, str):
        return outcome
    return ", ".join(
        f"{timing.implementation} {timing.seconds:.3g}"
        if timing.seconds
        else f"{timing.implementation}: {timing.note}"
        for timing in outcome
    )

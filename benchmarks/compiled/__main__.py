"""Measures `update` inside `mx.compile` against MLX's optimizers, on MLX's default device.

    python -m benchmarks.compiled [--quick] [--section NAME ...] [--rule NAME ...] [--results FILE]

It skips the cases that the results file has for this device, and ends with a table of the targets.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from benchmarks import results, runner
from benchmarks.compiled import cases
from benchmarks.compiled.measurements import measure_job
from benchmarks.compiled.targets import format_summary
from optdsl.experiments.timing.machine import collect_machine_info

_TIMEOUT_SECONDS = 120
_GPU_BUDGET_SECONDS, _QUICK_GPU_BUDGET_SECONDS = 140, 35


def _parse_options(arguments: Sequence[str] | None, on_gpu: bool) -> argparse.Namespace:
    all_jobs = cases.list_jobs(on_gpu, exhaustive=True)
    parser = runner.build_parser(__doc__, all_jobs, results.COMPILED_RESULTS_PATH)
    parser.add_argument("--section", nargs="+", choices=cases.SECTIONS, default=cases.SECTIONS)
    parser.add_argument(
        "--state-dtype", nargs="+", choices=cases.STATE_DTYPES, default=cases.STATE_DTYPES
    )
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each candidate")
    parser.add_argument("--quick", action="store_true", help="a few cases of each target")
    parser.add_argument("--exhaustive", action="store_true", help="on a GPU, every combination")
    parser.add_argument(
        "--budget",
        type=float,
        help=f"start no case after this many seconds; on a GPU, {_GPU_BUDGET_SECONDS} by default"
        f" and {_QUICK_GPU_BUDGET_SECONDS} with --quick",
    )
    options = runner.parse_options(parser, arguments, all_jobs)
    if not options.seconds > 0:
        parser.error(f"--seconds must be positive, not {options.seconds}")
    if on_gpu and options.budget is None:
        options.budget = _QUICK_GPU_BUDGET_SECONDS if options.quick else _GPU_BUDGET_SECONDS
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    machine = collect_machine_info()
    device_name, on_gpu = results.get_device_name(machine), bool(machine["gpu"])
    options = _parse_options(arguments, on_gpu)
    selected = (
        replace(job, seconds=options.seconds)
        for job in cases.list_jobs(on_gpu, options.exhaustive)
        if job.section in options.section
        and cases.get_state_dtype(job.rule) in options.state_dtype
        and (cases.is_quick(job) or not options.quick)
    )
    runner.run_jobs(
        runner.select_pending_jobs(selected, options, device_name),
        runner.Worker(measure_job, force_cpu=not on_gpu),
        machine,
        options.results,
        lambda _: options.limit or _TIMEOUT_SECONDS,
        options.budget,
    )
    print(f"\nInside mx.compile, on {device_name}:\n")
    print(format_summary(results.read_cases(options.results, device_name), device_name))


if __name__ == "__main__":
    main()

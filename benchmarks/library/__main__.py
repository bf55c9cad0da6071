"""Measures the library's rules inside `mx.compile` against their peers, and writes the report.

    python -m benchmarks.library [--section NAME ...] [--rule NAME ...] [--results FILE]

It skips the cases that the results file has for this device, and ends with a table of the targets.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import results, runner
from benchmarks.library import cases, report
from benchmarks.library.measurements import measure_job
from benchmarks.library.peer_declarations import read_peer_versions
from optdsl.experiments.timing.machine import collect_machine_info

_RESULTS_PATH = results.RESULTS_PATH.with_name("library.jsonl")
_REPORT_PATH = _RESULTS_PATH.parent / "reports" / "library.md"
_TIMEOUT_SECONDS = 300


def _parse_options(arguments: Sequence[str] | None, on_gpu: bool) -> argparse.Namespace:
    all_jobs = cases.list_candidate_jobs()
    parser = runner.build_parser(__doc__, all_jobs, _RESULTS_PATH)
    default_sections = ["gpu"] if on_gpu else [name for name in cases.SECTIONS if name != "gpu"]
    parser.add_argument("--section", nargs="+", choices=cases.SECTIONS, default=default_sections)
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each candidate")
    parser.add_argument("--budget", type=float, help="start no case after this many seconds")
    parser.add_argument("--report", type=Path, default=_REPORT_PATH, help="the file to write")
    options = runner.parse_options(parser, arguments, all_jobs)
    if not options.seconds > 0:
        parser.error(f"--seconds must be positive, not {options.seconds}")
    if on_gpu and set(options.section) != {"gpu"}:
        parser.error("--section: the other peers run on the CPU, so a GPU supports only `gpu`")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    machine = collect_machine_info()
    machine["versions"] |= read_peer_versions()
    device_name, on_gpu = results.get_device_name(machine), bool(machine["gpu"])
    options = _parse_options(arguments, on_gpu)
    selected = (
        replace(job, seconds=options.seconds)
        for job in cases.list_candidate_jobs()
        if job.section in options.section
    )
    pending = runner.select_pending_jobs(selected, options, device_name)
    runner.run_jobs(
        list(filter(cases.is_applicable, pending)),
        runner.Worker(measure_job, force_cpu=not on_gpu),
        machine,
        options.results,
        lambda _: options.limit or _TIMEOUT_SECONDS,
        options.budget,
    )
    devices = results.read_by_device(options.results)
    options.report.write_text(report.format_report(devices), encoding="utf-8")
    print(f"\n{report.format_target_table(devices.get(device_name, {}), device_name)}")


if __name__ == "__main__":
    main()

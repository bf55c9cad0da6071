"""Reads and writes results files.

A results file has one JSON record per line. Each run appends a `machine` record, and then one
record for each job.
"""

import json
import textwrap
from collections.abc import Mapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from benchmarks.jobs import Job
from optdsl.experiments.timing.harness import Timing

type Record = dict[str, Any]
type CaseKey = tuple[str, str, str, str, bool, str]
"""The values of `KEY_FIELDS`, and a call mode."""
type Cases = Mapping[CaseKey, Record]
type Outcome = list[Timing] | str
"""A job's timings, or the reason that it has none. In a memory section, timings hold bytes."""

RESULTS_PATH = Path(__file__).with_name("results.jsonl")
COMPILED_RESULTS_PATH = Path(__file__).with_name("compiled.jsonl")
CPU = "CPU"
KEY_FIELDS = ("section", "rule", "workload", "dtype", "clip")


def build_record(job: Job, outcome: Outcome, elapsed_seconds: float) -> Record:
    record = {name: getattr(job, name) for name in KEY_FIELDS}
    record |= {"ways": job.call_modes, "took": round(elapsed_seconds, 1)}
    if isinstance(outcome, str):
        return record | {"error": outcome}
    rounded = (
        replace(timing, seconds=timing.seconds and float(f"{timing.seconds:.4g}"))
        for timing in outcome
    )
    return record | {"timings": list(map(astuple, rounded))}


def append_record(path: Path, record: Record) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, separators=(",", ":")) + "\n")


def list_keys(job: Job) -> list[CaseKey]:
    fields = [getattr(job, name) for name in KEY_FIELDS]
    return [(*fields, call_mode) for call_mode in job.call_modes]


def get_device_name(machine: Record) -> str:
    return machine.get("gpu") or CPU


def read_by_device(path: Path) -> dict[str, Cases]:
    """For each device, the latest record of each case and call mode, with its run's `machine`."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    devices, machine = {}, {}
    for index, record in enumerate(map(json.loads, lines)):
        machine, record["index"] = record.setdefault("machine", machine), index
        for call_mode in record.get("ways", ()):
            key = (*(record[name] for name in KEY_FIELDS), call_mode)
            devices.setdefault(get_device_name(machine), {})[key] = record
    return devices


def read_cases(path: Path, device_name: str = CPU) -> Cases:
    return read_by_device(path).get(device_name, {})


def describe_machine(machine: Record) -> str:
    gpu = f"{machine['gpu']}, with " if machine.get("gpu") else ""
    return f"{gpu}{machine['threads']} cores of {machine['processor']}, {machine['system']}"


def describe_environment(record: Record) -> str:
    machine = record["machine"]
    versions = ", ".join(" ".join(pair) for pair in machine["versions"].items())
    return f"{describe_machine(machine)}: {versions}"


def assign_environment_marks(cases: Cases) -> dict[str, str]:
    """A footnote mark for each environment. That of the latest run is empty."""
    latest_first = sorted(cases.values(), key=lambda record: -record["index"])
    environments = dict.fromkeys(map(describe_environment, latest_first))
    return {environment: "†" * index for index, environment in enumerate(environments)}


def format_environments(cases: Cases) -> str:
    sentences = (
        f"Figures with {mark} are from an earlier run, on {environment}."
        if mark
        else f"Measured on {environment}."
        for environment, mark in assign_environment_marks(cases).items()
    )
    return textwrap.fill(" ".join(sentences), 100) + "\n"

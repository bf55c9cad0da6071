"""Measures the targets of the language's batches and histories, and writes `reports/language.md`.

    python -m benchmarks.language [--seconds S] [--report FILE]

The rules are in `language.opt`.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import optdsl
from optdsl.experiments.timing.harness import CandidateSpec, run_benchmarks
from optdsl.experiments.timing.machine import collect_machine_info
from optdsl.experiments.timing.optimizers import build_candidate_specs
from optdsl.experiments.timing.task import CallMode, UpdateTask
from optdsl.experiments.timing.workloads import Workload
from optdsl.ir.types import DType

RULES_PATH = Path(__file__).with_suffix(".opt")
REPORT_PATH = Path(__file__).with_name("reports") / "language.md"
MAX_COMPILE_SECONDS = 2

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    rule: str
    shape: Shape
    arguments: Mapping[str, int] = field(default_factory=dict)
    count: int = 1
    """The number of parameters."""

    def __str__(self) -> str:
        return f"{self.count} × {self.shape}" if self.count > 1 else str(self.shape)

    def build_task(self) -> UpdateTask:
        layout = {f"w{index}": self.shape for index in range(self.count)}
        optimizer = optdsl.load(RULES_PATH)[self.rule](**self.arguments)
        return UpdateTask(optimizer, Workload(str(self), layout, DType.FLOAT32))


BATCH_CASES = (
    (Case("normalized", (3072, 1024), {"parts": 3}), Case("normalized", (1024, 1024), count=3)),
    (Case("normalized", (64, 512, 512)), Case("normalized", (512, 512), count=64)),
    (Case("newton_schulz", (64, 32, 128)), Case("newton_schulz", (32, 128), count=64)),
    (Case("newton_schulz", (16, 512, 256)), Case("newton_schulz", (512, 256), count=16)),
    (
        Case("block_shampoo", (1024, 1024), {"block": 64}),
        Case("block_shampoo", (64, 64), {"block": 64}, count=256),
    ),
)
"""A rule on one tensor, and the same rule on its matrices as separate parameters."""
COMPILE_CASES = (Case("newton_schulz", (8, 14336, 4096)), Case("block_shampoo", (4096, 4096)))
HISTORY_RULES = ("delayed", "conditionally_delayed")
HISTORY_SHAPE = (1024, 1024)
HISTORY_WINDOWS = (2, 100)


def build_spec(case: Case, mode: CallMode = CallMode.COMPILE) -> CandidateSpec:
    (spec,) = build_candidate_specs(case.build_task(), [mode], ())
    return replace(spec, checker=None)


def list_batch_rows(seconds: float) -> Iterator[str]:
    yield "| Rule | Batched | Separate | Batched time | Separate time | Speed-up |"
    yield "|---|---|---|---|---|---|"
    for cases in BATCH_CASES:
        timings = run_benchmarks([build_spec(case) for case in cases], seconds)
        batched, separate = (1e3 * (timing.seconds or float("nan")) for timing in timings)
        times = f"{batched:.1f} ms | {separate:.1f} ms | {separate / batched:.2f}x"
        yield f"| `{cases[0].rule}` | {cases[0]} | {cases[1]} | {times} |"


def list_history_rows(seconds: float) -> Iterator[str]:
    windows = " | ".join(f"Time, {window} rows" for window in HISTORY_WINDOWS)
    yield f"| Rule | Mode | {windows} | Rows read and written, of {HISTORY_WINDOWS[-1]} |"
    yield "|---|---|---|---|---|"
    for rule in HISTORY_RULES:
        cases = [Case(rule, HISTORY_SHAPE, {"window": window}) for window in HISTORY_WINDOWS]
        traffic = cases[-1].build_task().explain_update().bytes_per_element
        for mode in (CallMode.COMPILE, CallMode.UPDATE, CallMode.NUMPY):
            timings = run_benchmarks([build_spec(case, mode) for case in cases], seconds)
            times = " | ".join(f"{1e3 * (t.seconds or float('nan')):.1f} ms" for t in timings)
            yield f"| `{rule}` | {mode} | {times} | {traffic / DType.FLOAT32.itemsize:.0f} |"


def measure_compile_seconds(case: Case, cache_directory: str) -> float:
    """Time everything from a rule's text to its loaded kernels, in a new process."""
    os.environ["OPTDSL_CACHE_DIR"] = cache_directory
    # The parser's tables and the thread pool are built once for each installation.
    optdsl.std.sgd().explain(Workload("", {"w": (2,)}, DType.FLOAT32).build_placeholders())
    start = time.perf_counter()
    case.build_task().explain_update()
    return time.perf_counter() - start


def list_compile_rows() -> Iterator[str]:
    yield f"| Rule | Parameter | Time | Under {MAX_COMPILE_SECONDS} s |"
    yield "|---|---|---|---|"
    context = multiprocessing.get_context("spawn")
    for case in COMPILE_CASES:
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, context) as pool:
            seconds = pool.submit(measure_compile_seconds, case, directory).result()
        outcome = "Met" if seconds < MAX_COMPILE_SECONDS else "Missed"
        yield f"| `{case.rule}` | {case} | {seconds:.2f} s | {outcome} |"


def list_report_lines(seconds: float) -> Iterator[str]:
    machine = collect_machine_info()
    yield from ("# The language's targets", "")
    yield "`python -m benchmarks.language` writes this page, from [these rules](../language.opt)."
    device = machine["gpu"] or f"{machine['processor']}, with {machine['threads']} threads"
    yield f"The device is {device}."
    yield from ("", "## Batches", "")
    yield "A batched rule should be at least as fast as the same rule on separate tensors."
    yield from ("The time is that of one float32 update inside `mx.compile`.", "")
    yield from list_batch_rows(seconds)
    yield from ("", "## Histories", "")
    yield "A step should write one row of a history, so its time should not grow with the history."
    yield from (f"The parameter has shape {HISTORY_SHAPE}. The last column is from `explain`.", "")
    yield from list_history_rows(seconds)
    yield from ("", "## Compilation", "")
    yield from ("The time from a rule's text to its kernels, with none of them cached.", "")
    yield from list_compile_rows()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=3, help="to time each candidate")
    parser.add_argument("--report", type=Path, default=REPORT_PATH)
    options = parser.parse_args()
    lines = []
    for line in list_report_lines(options.seconds):
        print(line, flush=True)
        lines.append(line)
    options.report.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

"""The pages that `benchmarks.report` generates from recorded results."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import report, results
from benchmarks.compiled.targets import format_summary
from benchmarks.jobs import Job
from optdsl.experiments.timing.harness import Timing

ROOT = Path(__file__).parents[2]
MACHINE = {"threads": 2, "processor": "ABC", "system": "Linux", "versions": {"mlx": "1"}}


@pytest.fixture
def generate_pages(tmp_path):
    """Runs the report in `tmp_path`, and returns the text of each page by its stem."""
    shutil.copy(ROOT / "docs" / "performance.md", tmp_path)

    def generate_pages(*arguments):
        report.main([*arguments, f"--docs={tmp_path}", f"--reports={tmp_path}"])
        return {path.stem: path.read_text(encoding="utf-8") for path in tmp_path.glob("*.md")}

    return generate_pages


@pytest.fixture
def eager_results_path(tmp_path):
    """A results file with three updates from one run, and a start-up time from a later one."""
    path = tmp_path / "results.jsonl"
    results.append_record(path, {"machine": MACHINE})
    for rule, fused in (("sgd", None), ("adam", 0.0005), ("adamw", 0.002)):
        timings = [Timing("optdsl", "numpy", 0.001), Timing("torch", "plain", 0.027)]
        timings.append(Timing("torch", "fused", fused, note=None if fused else "it disagrees"))
        job = Job(rule, "gpt", call_modes=("numpy",), section="peers")
        results.append_record(path, results.build_record(job, timings, 1))
    results.append_record(path, {"machine": MACHINE | {"versions": {"mlx": "2"}}})
    timings = [Timing("optdsl", "numpy", 0.125), Timing("imports", "", 0.05)]
    job = Job("adamw", "small", call_modes=("numpy",), section="start")
    results.append_record(path, results.build_record(job, timings, 1))
    return path


@pytest.fixture
def compiled_results_path(tmp_path):
    """A results file with one case on a CPU and four on a GPU."""
    path = tmp_path / "compiled.jsonl"
    job = Job("adamw", "large", "bfloat16", call_modes=("compile",))

    def append_case(job, **baselines):
        timings = [Timing(name, "", seconds) for name, seconds in baselines.items()]
        outcome = [Timing("optdsl", "compile", 1.0, "cuda"), *timings]
        results.append_record(path, results.build_record(job, outcome, 1))

    results.append_record(path, {"machine": MACHINE})
    append_case(replace(job, section="update", workload="lora"), mlx=1.5)
    results.append_record(path, {"machine": MACHINE | {"gpu": "Model 9"}})
    append_case(replace(job, section="large"), mlx=0.6, copy=0.8, traffic=2e12)
    append_case(replace(job, section="large", rule="adamw(state_dtype='bfloat16')"), mlx=0.97)
    append_case(replace(job, section="update", workload="lora", clip=True), mlx=2.5)
    failed_job = replace(job, section="untuned")
    results.append_record(path, results.build_record(failed_job, "it crashed", 1))
    return path


def test_report_compares_worst_case_with_fastest_mode(generate_pages, eager_results_path, tmp_path):
    blocks = (f"<!-- {name} -->\nold\n<!-- /{name} -->\n" for name in ("compiled", "eager"))
    (tmp_path / "performance.md").write_text(f"before\n{''.join(blocks)}after\n")
    pages = generate_pages(f"--results={eager_results_path}", f"--compiled-results={tmp_path}/none")
    summary, targets, tables = pages["performance"], pages["targets"], pages["eager"]
    assert summary.startswith("before\n") and summary.endswith("after\n")
    assert "\nold" not in summary
    assert "| 0.50x † | **missed**, 2 of 3 cases pass | `adam`, gpt, float32, numpy |" in targets
    # The cube root of 27 * 0.5 * 2.
    assert "| 3.00x; 3.00x in float32 † | met |" in targets
    assert "| 3 | 3.00x† | 3.00x† | 0.50x† (`adam`, gpt, float32) |" in summary
    assert "| `adam` | numpy | **0.50x** over fused† |" in tables
    assert " ms | 125 ms | met" in targets and "| 125 ms (`adamw`, small, float32) |" in summary
    legend = (
        "Linux: mlx 2. Figures with † are from an earlier run, on 2 cores of ABC, Linux: mlx 1."
    )
    assert all(legend in " ".join(page.split()) for page in (summary, targets, tables))
    assert "| torch, fused | it disagrees | `sgd` (float32: gpt) |" in tables
    assert (tmp_path / "targets.png").stat().st_size


def test_targets_depend_on_device(compiled_results_path):
    devices = results.read_by_device(compiled_results_path)
    cpu, gpu = (format_summary(cases, name) for name, cases in devices.items())
    assert "at least 2x | 1.50x | **missed**, 0 of 1" in cpu
    assert "at least 2x | 2.50x | met" in gpu and "at least 3x | 2.50x | **missed**" in gpu
    assert "at least 85% | 80% | **missed**" in gpu
    assert "at least 0.95x | 0.97x | met, 1 of 1" in gpu and "| none | 0.60x |" in gpu
    assert "- untuned, `adamw`, large, bfloat16: it crashed" in gpu
    assert "copy bandwidth is 2500 GB/s" in gpu


def test_report_has_compiled_sections_for_every_device(generate_pages, compiled_results_path):
    pages = generate_pages(f"--compiled-results={compiled_results_path}")
    pattern = r"(?s)#### CPU.*1\.50x.*#### Model 9.*0\.60x.*<!-- eager -->"
    assert re.search(pattern, pages["performance"])
    assert re.findall(r"(?m)^## .*: (.*)", pages["targets"]) == ["CPU", "Model 9", "CPU"]
    assert re.findall(r"(?m)^## (.*)", pages["compiled"]) == ["CPU", "Model 9"]
    for value in ("2000 GB/s", "80%", "**0.60x**", "1000 ms"):
        assert f"| `adamw` | compile | {value} |" in pages["compiled"]


def test_committed_pages_match_recorded_results(generate_pages):
    for name, text in generate_pages().items():
        directory = ROOT / "docs" if name == "performance" else ROOT / "benchmarks" / "reports"
        committed = (directory / f"{name}.md").read_text(encoding="utf-8")
        assert committed == text, "run `python -m benchmarks.report`"

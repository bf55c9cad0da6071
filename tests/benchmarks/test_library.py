"""What `benchmarks.library` covers and reports. No test checks a duration or needs a peer."""

from dataclasses import replace

import pytest

from benchmarks import results
from benchmarks.library import cases, matrix_peers, measurements, report
from benchmarks.library.__main__ import main
from optdsl.experiments.timing.harness import Candidate, CandidateSpec, Timing

JOBS = {(job.section, job.name, job.workload): job for job in cases.list_candidate_jobs()}


@pytest.mark.parametrize(
    ("rule", "expected_sections"),
    [
        ("tiger", {"rules"}),
        ("noisy_sgd", {"rules", "stream"}),
        ("sm3", {"stream"}),
        ("demo", set()),
    ],
)
def test_sections_follow_from_the_operations_of_a_rule(rule, expected_sections):
    jobs = [job for job in JOBS.values() if job.name == rule]
    assert {job.section for job in jobs if cases.is_applicable(job)} == expected_sections


def test_gpu_section_runs_on_the_default_device(monkeypatch):
    monkeypatch.setitem(cases.LAYOUTS, "tiny", {"weight": (8, 8), "bias": (8,)})
    monkeypatch.setattr(matrix_peers, "list_gpu_peers", lambda _: [])
    job = replace(JOBS["gpu", "muon", "lora"], workload="tiny", seconds=0.001)
    timings = measurements.measure_job(job)
    assert [(x.implementation, x.note) for x in timings] == [("optdsl", None), ("mlx", None)]


def test_period_candidate_prepares_and_runs_each_step():
    prepared, executed = [], []
    spec = CandidateSpec(
        "peer", "", lambda: Candidate(executed.append, list, prepare_step=prepared.append)
    )
    candidate = measurements._build_period_candidate(spec)
    candidate.prepare_step(1)
    candidate.run_step(1)
    assert prepared == executed and len(executed) == cases.PERIOD


def test_report_names_the_worst_case_against_the_fastest_peer(tmp_path):
    path, report_path = tmp_path / "library.jsonl", tmp_path / "library.md"
    machine = {"system": "Linux", "processor": "CPU", "threads": 2, "versions": {}}
    results.append_record(path, {"machine": machine})
    for workload, peer_seconds in (("lora", 3), ("gpt", 1.5)):
        timings = [
            Timing("optdsl", "compile", 1),
            Timing("torch.Muon", "eager", 9),
            Timing("pytorch_optimizer.Muon", "foreach", peer_seconds),
            Timing(f"torch.Muon{matrix_peers.AS_SHIPPED}", "eager", 0.5),
        ]
        job = JOBS["muon", "muon", workload]
        results.append_record(path, results.build_record(job, timings, 1))
    row = report.format_target_table(results.read_cases(path), results.CPU).splitlines()[2]
    assert "| 1.50x | **missed**, 1 of 2 cases pass | `muon`, gpt," in row

    recorded = path.read_text()
    selection = ["--section", "muon", "--rule", "muon"]
    main([*selection, "--results", str(path), "--report", str(report_path)])
    assert path.read_text() == recorded and row in report_path.read_text()

"""What `benchmarks.matrix` covers, and how it records and resumes a run."""

import inspect

import pytest

from benchmarks import jobs, matrix, operations, results
from benchmarks.library.cases import list_candidate_jobs
from optdsl import Parameters, std
from optdsl.experiments.timing import initializers, optimizers
from optdsl.experiments.timing.workloads import WORKLOADS, Workload
from optdsl.ir.types import DType


def test_jobs_cover_every_rule_call_mode_and_workload():
    rules = {
        name: std[name]
        for name in std
        if std[name].kind != "optimizer" or name in jobs.OPTIMIZER_NAMES.split()
    }
    actual = {
        (job.name, job.workload, job.dtype, call_mode)
        for job in jobs.list_jobs()
        for call_mode in job.call_modes
        if job.section not in ("first", "memory", "scaling")
    }
    # `benchmarks.compiled` measures optimizers inside `mx.compile`.
    call_modes = {
        "optimizer": set(optimizers.CALL_MODES) - {"compile"},
        "initializer": initializers.CALL_MODES,
    }
    expected = {
        (name, workload, dtype, call_mode)
        for name in rules
        for workload in (["conv"] if name == "dirac" else WORKLOADS)
        for dtype in jobs.DTYPES
        for call_mode in call_modes.get(std[name].kind, ())
    }
    assert expected <= actual


def test_library_benchmark_has_the_other_optimizers():
    names = {job.name for job in list_candidate_jobs()}.union(jobs.OPTIMIZER_NAMES.split())
    assert {name for name in std if std[name].kind == "optimizer"} - names == set()


def test_jobs_cover_every_parameters_method():
    methods = {name for name, _ in inspect.getmembers(Parameters, callable) if name[0] != "_"}
    # `first` stops a `filter` at its first match.
    assert methods - {"first"} == set(jobs.OPERATIONS.split())


@pytest.mark.parametrize("name", jobs.OPERATIONS.split())
def test_operation_agrees_with_baselines(name):
    workload = Workload("small", {"layers": [{"w": (40, 30)}, {"w": (50,)}]}, DType.FLOAT32)
    timings = operations.time_operation(name, workload, ("mlx", "numpy", "compile"), 0.001)
    assert all(timing.seconds or "not installed" in timing.note for timing in timings), timings


def test_run_records_timeout_and_resumes(tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    arguments = f"--rule lamb --workload mlp --dtype float32 --way numpy --results {path}".split()
    matrix.main([*arguments, "--limit=0.001"])
    (record,) = results.read_cases(path).values()
    assert record["error"] == "it took more than 0.001 s"
    matrix.main(arguments)
    cases = results.read_cases(path)
    assert [record["timings"][0][:2] for record in cases.values()] == [["optdsl", "numpy"]]
    matrix.main(arguments)
    assert results.read_cases(path) == cases
    assert all("numpy" in record["machine"]["versions"] for record in cases.values())


def test_unknown_rule_is_rejected(capsys):
    with pytest.raises(SystemExit):
        matrix.main(["--rule", "adamx"])
    assert "has no adamx" in capsys.readouterr().err

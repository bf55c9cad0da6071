"""What `benchmarks.compiled` covers and measures. No test checks a duration."""

import sys
from itertools import product

import pytest

from benchmarks import results
from benchmarks.compiled import cases, measurements
from benchmarks.compiled.__main__ import main
from benchmarks.jobs import DTYPES, Job, build_rule
from optdsl.experiments.timing import optimizer_mappings
from optdsl.experiments.timing.workloads import WORKLOADS

WEIGHT_COUNT = 2 * (64 * 64 + 64)


@pytest.fixture
def measure_section(monkeypatch):
    """Measures AdamW on a small workload, and returns each candidate's value by name."""
    layout = {"layers": [{"weight": (64, 64), "bias": (64,)}] * 2}
    monkeypatch.setitem(cases.LAYOUTS, "tiny", layout)

    def measure_section(section, rule="adamw"):
        job = Job(rule, "tiny", "float32", False, ("compile",), ("mlx",), 0.001, section)
        timings = measurements.measure_job(job)
        assert [timing.note for timing in timings if timing.note] == []
        return {timing.implementation: timing.seconds for timing in timings}

    return measure_section


@pytest.mark.parametrize("on_gpu", [False, True])
def test_jobs_cover_every_mlx_optimizer_combination(on_gpu):
    actual = {
        (job.name, job.workload, job.dtype, job.clip, build_rule(job.rule).options.state_dtype)
        for job in cases.list_jobs(on_gpu, exhaustive=True)
        if job.section == "update" and job.dtype == "bfloat16"
    }
    names = set(optimizer_mappings.MLX_OPTIMIZERS)
    combinations = product(names, WORKLOADS, ["bfloat16"], (False, True), ("float32", "int8"))
    missing = {
        (name, workload)
        for name, workload, *options in combinations
        if (name, workload, *options) not in actual and name != "adafactor"
    }
    assert missing == (set() if on_gpu else {("muon", "gpt")})


@pytest.mark.parametrize("on_gpu", [False, True])
def test_quick_subset_has_both_dtypes_clipping_and_int8_state(on_gpu):
    quick = [job for job in cases.list_jobs(on_gpu) if cases.is_quick(job)]
    assert {job.dtype for job in quick} == set(DTYPES)
    assert any(job.clip for job in quick) and any("int8" in job.rule for job in quick)


@pytest.mark.parametrize("section", ["update", "first-step", "training"])
def test_timed_section_has_both_candidates(measure_section, section):
    assert set(measure_section(section)) == {"optdsl", "mlx"}


def test_drop_in_section_has_both_candidates(measure_section):
    assert set(measure_section("drop-in", "AdamW")) == {"optdsl", "mlx"}


@pytest.mark.parametrize("rule", ["adamw", "lion"])
def test_update_with_4_bit_state_agrees_with_mlx(measure_section, rule):
    assert set(measure_section("update", f"{rule}(state_dtype='int4')")) == {"optdsl", "mlx"}


def test_quantized_section_compares_with_float32_state(measure_section):
    values = measure_section("quantized", "adamw(state_dtype='int4')")
    assert set(values) == {"optdsl", "float32 state"}


def test_scaling_section_has_linear_reference(measure_section):
    assert set(measure_section("scaling")) == {"optdsl", "linear"}


def test_large_section_records_traffic_and_copy(measure_section):
    values = measure_section("large")
    assert values["traffic"] == 28 * WEIGHT_COUNT and values["copy"] is not None


def test_peak_memory_includes_weights_gradients_and_state(measure_section):
    values = measure_section("allocator-memory")
    assert values["arrays"] == pytest.approx(16 * WEIGHT_COUNT, rel=0.01)
    assert values["optdsl"] >= 16 * WEIGHT_COUNT


def test_training_memory_includes_weights_and_state(measure_section):
    values = measure_section("training-memory")
    assert min(values["optdsl"], values["mlx"]) >= 12 * WEIGHT_COUNT


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_process_memory_includes_weights_gradients_and_state():
    job = Job("adamw", "conv", call_modes=("compile",), section="process-memory")
    peak, resident = measurements.measure_job(job)
    assert peak.seconds > 0.95 * resident.seconds


def test_run_records_device_resumes_and_prints_targets(tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    arguments = ["--section=update", "--rule=adamw", "--workload=lora", "--dtype=float32"]
    arguments += ["--quick", "--seconds=0.001", f"--results={path}"]
    main([*arguments, "--budget=0"])
    assert "other 2 cases" in capsys.readouterr().out
    main(arguments)
    ((device_name, recorded),) = results.read_by_device(path).items()
    assert [record["device"] for record in recorded.values()] == [device_name] * 2
    capsys.readouterr()
    main(arguments)
    output = capsys.readouterr().out
    assert "Cases to run: {}" in output and "of 2 cases pass" in output

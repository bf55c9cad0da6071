"""What `optdsl bench` runs and reports. No test checks a duration."""

import importlib.util
import json
import subprocess
import sys

import mlx.core as mx
import pytest

from optdsl import std
from optdsl.experiments.timing import optimizer_mappings

SMALL_RUN_OPTIONS = ("--shape=w=48x32", "--shape=v=40x64", "--seconds=0.001")
ADAM_ARGUMENTS = "lr=0.01 beta1=0.6 beta2=0.7 eps=0.1"
# Far enough from the defaults that a baseline that kept them would disagree.
NON_DEFAULT_ARGUMENTS = {
    "sgd": "lr=0.01 momentum=0.5 weight_decay=9 nesterov=true",
    "rmsprop": "lr=0.02 alpha=0.5 eps=0.1",
    "adagrad": "lr=0.02",
    "adadelta": "lr=0.5 rho=0.5 eps=0.01",
    "adam": ADAM_ARGUMENTS,
    "adamw": f"{ADAM_ARGUMENTS} weight_decay=9",
    "lion": "lr=0.01 beta1=0.3 beta2=0.6 weight_decay=9",
    "adafactor": "d=2 beta2_decay=-0.3",
    "muon": "lr=0.02 momentum=0.5 weight_decay=0 ns_steps=3",
    "rprop": "eta_minus=0.2 eta_plus=2",
}


def require_package(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def build_set_options(text):
    return [f"--set={assignment}" for assignment in text.split()]


@pytest.fixture
def run_bench(run_cli):
    """Runs `optdsl bench` briefly on one case, and returns that case from its JSON output."""

    def run_bench(*arguments):
        result = run_cli("bench", *arguments, *SMALL_RUN_OPTIONS, "--json")
        (case,) = json.loads(result.out)["cells"]
        return case

    return run_bench


def get_timings(case, implementation):
    return {timing["mode"]: timing for timing in case["timings"] if timing["who"] == implementation}


def has_all_timings(case, implementation):
    timings = get_timings(case, implementation).values()
    return timings and all(timing["seconds"] and not timing["note"] for timing in timings)


def test_call_modes_are_compared_with_their_baselines(run_bench):
    case = run_bench("adamw", "--peer=mlx", "--peer=stream", "--clip")
    assert has_all_timings(case, "optdsl") and has_all_timings(case, "mlx")
    assert get_timings(case, "optdsl")["numpy"]["backend"] == "native"
    baselines = {mode: set() for mode in ("update", "apply", "compile", "numpy")}
    for comparison in case["comparisons"]:
        baselines[comparison["way"]].add(comparison["peer"].split()[0])
        baseline_timing = get_timings(case, comparison["peer"])[comparison["mode"]]
        optdsl_timing = get_timings(case, "optdsl")[comparison["way"]]
        assert comparison["speedup"] == baseline_timing["seconds"] / optdsl_timing["seconds"]
    expected = dict.fromkeys(baselines, frozenset({"mlx", "stream"})) | {"numpy": {"stream"}}
    assert baselines == expected
    # Three arrays are read and written, and the gradient is read twice.
    assert list(get_timings(case, "stream")) == ["32 bytes"]


def test_call_modes_of_a_random_rule_draw_the_same_samples(run_bench):
    assert has_all_timings(run_bench("sgld", "--peer=stream"), "optdsl")


def test_table_names_device_and_missing_baselines(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = run_cli("bench", "sgd", "--workload=mlp", "--way=numpy", "--seconds=0.001")
    on_cpu = mx.default_device() == mx.cpu
    gpu_name = mx.device_info()["device_name"]
    assert result.get_row("MLX") == ("on the CPU" if on_cpu else f"on the GPU ({gpu_name})")
    assert "mlp, float32: 6 tensors, 118,282 weights" in result.out
    assert "stream (12 bytes)" in result.out
    assert "torch is skipped: it is not installed" in result.out


@pytest.mark.parametrize("rule", optimizer_mappings.MLX_OPTIMIZERS)
def test_mlx_baseline_receives_arguments(run_bench, rule):
    assignments = NON_DEFAULT_ARGUMENTS.get(
        rule, "lr=0.01 beta1=0.6 beta2=0.7 bias_correction=false"
    )
    assert has_all_timings(
        run_bench(rule, "--way=update", "--peer=mlx", *build_set_options(assignments)), "mlx"
    )


@require_package("torch")
@pytest.mark.parametrize("rule", optimizer_mappings.TORCH_OPTIMIZERS)
def test_torch_baseline_receives_arguments(run_bench, rule):
    assignments = NON_DEFAULT_ARGUMENTS.get(
        rule, "lr=0.02 weight_decay=9" if rule == "asgd" else ADAM_ARGUMENTS
    )
    case = run_bench(rule, "--way=numpy", "--peer=torch", "--clip", *build_set_options(assignments))
    assert has_all_timings(case, "torch")
    (comparison,) = case["comparisons"]
    fastest = min(get_timings(case, "torch").values(), key=lambda timing: timing["seconds"])
    assert comparison["mode"] == fastest["mode"]


@require_package("optax")
def test_optax_baseline_receives_arguments():
    # JAX's threads would make the tests that fork warn.
    command = [sys.executable, "-m", "optdsl", "bench", "adamw", "--peer=optax", "--way=numpy"]
    command += [
        *SMALL_RUN_OPTIONS,
        *build_set_options(NON_DEFAULT_ARGUMENTS["adamw"]),
        "--clip",
        "--json",
    ]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert has_all_timings(json.loads(printed)["cells"][0], "optax")


def test_mappings_name_standard_optimizers():
    names = {
        *optimizer_mappings.MLX_OPTIMIZERS,
        *optimizer_mappings.TORCH_OPTIMIZERS,
        *optimizer_mappings.OPTAX_OPTIMIZERS,
    }
    assert {std[name].kind for name in names} == {"optimizer"}


@pytest.mark.parametrize(
    ("rule", "assignments", "reason"),
    [
        ("adamw", "amsgrad=true", "has no `amsgrad`"),
        ("adam", "weight_decay=0.1", "has no `weight_decay`"),
        ("adamax", "", "needs bias_correction=false"),
        ("sgd", "lr=cosine(0.1,9)", "`lr` is a schedule"),
        ("sgd", 'param_groups={"w":{"lr":1}}', "param_groups"),
    ],
)
def test_baseline_is_skipped_for_unsupported_argument(run_bench, rule, assignments, reason):
    case = run_bench(rule, "--way=update", "--peer=mlx", *build_set_options(assignments))
    (timing,) = get_timings(case, "mlx").values()
    assert timing["seconds"] is None and reason in timing["note"] and not case["comparisons"]


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("rule", ["adamw", "lion", "adadelta"])
def test_low_precision_state_is_compared_with_mlx(run_bench, rule, state_dtype):
    case = run_bench(rule, "--way=compile", "--peer=mlx", f"--set=state_dtype={state_dtype}")
    assert has_all_timings(case, "optdsl") and has_all_timings(case, "mlx")


@pytest.mark.parametrize(
    ("option", "beta1"),
    [("--dtype=float32", 0.85), ("--dtype=bfloat16", 0.3), ("--set=state_dtype=int8", 0.3)],
)
def test_baseline_is_skipped_on_result_mismatch(run_bench, monkeypatch, option, beta1):
    convert_arguments = optimizer_mappings.MLX_OPTIMIZERS["adam"].convert_arguments
    mismatched = optimizer_mappings.BaselineOptimizer(
        "Adam", lambda values: convert_arguments(values | {"beta1": beta1})
    )
    monkeypatch.setitem(optimizer_mappings.MLX_OPTIMIZERS, "adam", mismatched)
    (timing,) = get_timings(run_bench("adam", "--way=update", option), "mlx").values()
    assert timing["seconds"] is None and "disagrees" in timing["note"]


def test_user_rule_with_standard_name_has_no_baseline(run_bench, run_cli, write_file):
    path = write_file("optimizer sgd():\n    input loss\n    param -= loss * sign(grad)\n")
    assert {timing["who"].split()[0] for timing in run_bench(path)["timings"]} == {
        "optdsl",
        "stream",
    }
    assert has_all_timings(run_bench(path, "--way=update", "--against=sgd(momentum=0.9)"), "mlx")
    assert "different work" in run_cli(
        "bench", path, "--against=sgd", "--way=update", *SMALL_RUN_OPTIONS
    ).get_row("baselines")


def test_inputs_are_supplied_as_declared(run_bench, write_file):
    lines = ["input a like param", "input b like param", "input hessian"]
    lines += ["param -= 0.01 * hessian * grad / (1 + a + b)"]
    assert has_all_timings(
        run_bench(write_file("\n    ".join(["optimizer custom():", *lines]) + "\n")), "optdsl"
    )


def test_initializer_receives_parameter_names(run_cli, write_file):
    path = write_file('initializer named():\n    require matches("layers.*")\n    return 1\n')
    assert "6 tensors" in run_cli("bench", path, "--workload=mlp", "--seconds=0.001").out


def test_requested_baseline_without_equivalent_warns(run_cli):
    warning = run_cli(
        "bench", "lamb", "--way=update", "--peer=mlx", "--peer=stream", *SMALL_RUN_OPTIONS
    ).err
    assert "`mlx` has no equivalent of `lamb`" in warning and "stream" not in warning
    assert (
        "`lamb`"
        in run_cli("bench", "sgd", "--way=update", "--against=lamb", *SMALL_RUN_OPTIONS).err
    )


def test_underscore_prefixed_parameter_is_timed(run_bench):
    case = run_bench("adamw", "--shape=_hidden=9x9", "--peer=mlx")
    assert has_all_timings(case, "optdsl") and has_all_timings(case, "mlx")


def test_eigendecomposition_is_timed_in_every_call_mode(run_bench):
    assert has_all_timings(run_bench("soap"), "optdsl")


def test_baseline_with_inexact_long_sum_is_timed(run_bench):
    assert has_all_timings(
        run_bench("adafactor", "--shape=50257x384", "--way=update", "--peer=mlx"), "mlx"
    )


def test_non_finite_results_are_noted(run_bench, write_file):
    path = write_file("optimizer grow():\n    param *= 1e30\n")
    assert "finite" in get_timings(run_bench(path, "--way=numpy"), "optdsl")["numpy"]["note"]


def test_linear_algebra_uses_small_workload_without_stream(run_cli):
    out = run_cli("bench", "muon", "--way=numpy", "--peer=stream", "--seconds=0.001").out
    assert "3 tensors, 118,016 weights (its matrices only)" in out
    assert "lora" not in out and "stream" not in out


def test_unavailable_call_mode_is_skipped(run_bench, run_cli):
    case = run_bench("sgd", "--set=backend=numpy", "--way=compile", "--way=numpy", "--peer=stream")
    assert [comparison["way"] for comparison in case["comparisons"]] == ["numpy"]
    run_cli("bench", "sgd", "--set=backend=numpy", "--way=compile", *SMALL_RUN_OPTIONS, status=1)


@pytest.mark.parametrize(
    "rule",
    [
        "random_normal mean=1 std=3",
        "random_uniform a=-3 b=-1",
        "truncated_normal std=2 a=0 b=3",
        "he_uniform mode=fan_out",
        "xavier_normal gain=2",
        "variance_scaling scale=3",
    ],
)
def test_initializer_baselines_match_distribution(run_bench, rule):
    name, _, assignments = rule.partition(" ")
    case = run_bench(name, "--peer=mlx", "--peer=numpy", *build_set_options(assignments))
    assert all(
        has_all_timings(case, implementation) for implementation in ("optdsl", "mlx", "numpy")
    )
    assert len(case["comparisons"]) == 4


def test_baseline_failure_does_not_affect_other_candidates(run_bench):
    case = run_bench("sparse", "--set=sparsity=0.5", "--shape=bias=100", "--peer=mlx")
    assert (
        has_all_timings(case, "optdsl")
        and "it failed" in get_timings(case, "mlx")["compiled"]["note"]
    )


@require_package("torch")
@pytest.mark.parametrize("rule", ["truncated_normal", "orthogonal", "identity", "ones"])
def test_torch_initializer_matches_distribution(run_bench, rule):
    assert has_all_timings(run_bench(rule, "--peer=torch"), "torch")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("cosine", 1, "is a schedule"),
        ("he_normal --clip", 1, "no gradients"),
        ("he_normal --way=compile", 1, "expected one of mlx, numpy"),
        ("sgd --against=he_normal", 1, "standard optimizer"),
        ("muon --shape=5", 1, "Muon is for matrices"),
        ("sgd --seconds=nan", 2, "positive"),
        ("sgd --workload=bert", 2, "'gpt'"),
    ],
)
def test_invalid_arguments_are_rejected(run_cli, arguments, status, message):
    assert message in run_cli("bench", *arguments.split(), status=status).err

import json
import re
from pathlib import Path

import numpy as np
import pytest

from optdsl.experiments.problems.surface_problem import SurfaceProblem

SGD_RULE = "optimizer mine(lr = 0.01):\n    param -= lr * grad\n"


@pytest.fixture
def race_command(run_cli):
    """A function that runs `race` and returns its results, parsed as strict JSON, and stdout."""

    def run_race(*arguments, problem="quadratic", steps=20, status=0):
        options = ["--problem", problem, "--steps", steps, "--json", "out.json"]
        stdout = run_cli("race", *arguments, *options, status=status).out
        saved = json.loads(Path("out.json").read_text(), parse_constant=pytest.fail)
        return saved["results"], stdout

    return run_race


def compute_sgd_loss(lr, steps=20, start=(-4, 1)):
    """The quadratic's loss after SGD, which multiplies each coordinate by 1 - lr * curvature."""
    x, y = np.array(start) * (1 - lr * np.array([1, 50])) ** steps
    return (x**2 + 50 * y**2) / 2


def test_explicit_arguments_override_set_option(race_command, write_file):
    write_file(SGD_RULE, "a (1).opt")
    rates = {"sgd(0.03)": 0.03, "a (1).opt:mine(lr=0.02)": 0.02, "a (1).opt": 0.005}
    rates |= {"a (1).opt:mine": 0.005, "lookahead(sgd(0.001), k=1, alpha=1)": 0.001}
    results, stdout = race_command(*sorted(rates), "--set", "lr=0.005")
    assert [entry["rule"] for entry in results] == list(rates)
    assert [entry["loss"] for entry in results] == pytest.approx(
        list(map(compute_sgd_loss, rates.values()))
    )
    assert re.search(rf"\n1 +sgd\(0.03\) +{compute_sgd_loss(0.03):.3g}\n", stdout)


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_surface_runs_on_other_backends(race_command, backend):
    (result,), _ = race_command("sgd(0.01)", "--set", f"backend={backend}")
    assert result["loss"] == pytest.approx(compute_sgd_loss(0.01), rel=1e-5)


def test_surface_supplies_hessian_and_loss_inputs(race_command, write_file):
    newton = write_file(
        "optimizer newton():\n    input hessian like param\n    param -= grad / hessian"
    )
    (first, second), _ = race_command("polyak", newton)
    assert (first["rule"], first["loss"], first["solved_at"]) == (newton, 0, 1)
    gradient = np.array([-4, 50])
    expected = [-4, 1] - 33 * gradient / (gradient @ gradient)
    assert second["runs"][0]["path"][1] == pytest.approx(expected)


def test_ranking_uses_evaluation_parameters(race_command, write_file):
    (result,), _ = race_command(write_file(SGD_RULE + "    evaluate param / 2\n"))
    assert result["loss"] == pytest.approx(compute_sgd_loss(0.01) / 4)


def test_solved_runs_are_ranked_by_solved_step(race_command, write_file):
    rule = write_file("optimizer jump(at):\n    param *= step < at\n")
    results, _ = race_command(f"{rule}(9)", f"{rule}(4)")
    assert [entry["solved_at"] for entry in results] == [4, 9]


def test_race_continues_after_failed_rules(race_command, write_file):
    nan = write_file("optimizer bad():\n    param -= sqrt(2 - step) * 0\n", "nan.opt")
    unknown_input = write_file(
        "optimizer odd():\n    input heat\n    param -= heat * grad\n", "odd.opt"
    )
    results, stdout = race_command(
        "muon", unknown_input, nan, "sgd(1)", "sgd(0.01)", "--plot", "out.png"
    )
    assert [entry["status"] for entry in results] == [
        "finished",
        *["diverged"] * 2,
        *["refused"] * 2,
    ]
    assert [entry["rank"] for entry in results] == [1, None, None, None, None]
    assert results[1]["runs"][0]["losses"] == [33, 33, 33, None]
    assert re.search(r"nan.opt +diverged +at step 3\n", stdout)
    assert re.search("muon +refused +Muon is for matrices", stdout)
    assert "declares the input `heat`" in stdout


@pytest.mark.parametrize("rule", ["muon", "sgd(1)", "sgd(1e308)"])
def test_race_without_finished_rule_exits_with_status_1(race_command, rule):
    (result,), _ = race_command(rule, "--plot", "out.png", status=1)
    assert result["loss"] is None


def test_noise_has_requested_std_and_is_shared_by_rules(race_command, write_file):
    (first, second), _ = race_command("sgd(0.01)", write_file(SGD_RULE), "--noise", 3, steps=1000)
    path = np.array(first["runs"][0]["path"])
    noise = -np.diff(path, axis=0) / 0.01 - path[:-1] * [1, 50]
    assert noise.std(axis=0) == pytest.approx([3, 3], rel=0.1)
    np.testing.assert_allclose(second["runs"][0]["path"], path, atol=1e-9)
    assert first["loss"] == pytest.approx(np.mean(path[-100:] ** 2 @ [0.5, 25]))


def test_sweep_selects_value_by_median_over_seeds(race_command):
    (result,), stdout = race_command("sgd", "--sweep", "lr=1e-3:1")
    starts = [run["path"][0] for run in result["runs"]]
    assert len({tuple(start) for start in starts}) == 3
    assert [entry["value"] for entry in result["trials"]] == [
        1e-3,
        316e-5,
        0.01,
        0.0316,
        0.1,
        0.316,
        1,
    ]
    assert (result["value"], result["edge"]) == (0.0316, None)
    assert result["loss"] == pytest.approx(
        np.median([compute_sgd_loss(0.0316, 20, start) for start in starts])
    )
    assert "edge" not in stdout


@pytest.mark.parametrize(("bounds", "edge"), [("1e-4:1e-2", "high"), ("0.039:1:3", "low")])
def test_sweep_reports_best_value_at_edge(race_command, bounds, edge):
    (result,), stdout = race_command("sgd", "--sweep", f"lr={bounds}")
    assert result["edge"] == edge
    assert f"best at the {edge} edge" in stdout


def test_sweep_skips_fixed_and_missing_arguments(race_command, write_file):
    write_file("optimizer noop():\n    param *= 1\noptimizer bare(lr):\n    param -= lr * grad\n")
    rules = ["rule.opt:bare", "sgd(lr=0.02)", "rule.opt:noop"]
    results, stdout = race_command(*rules, "--sweep", "lr=0.01:0.03:2", "--seeds", 1)
    assert [entry["value"] for entry in results] == [0.03, None, None]
    assert [entry["loss"] for entry in results] == pytest.approx(
        list(map(compute_sgd_loss, (0.03, 0.02, 0)))
    )
    assert stdout.count("not swept") == 2


def test_sweep_continues_after_rejected_values(race_command):
    (result,), _ = race_command("adam", "--sweep", "beta1=0.5:2:3")
    assert [entry["status"] for entry in result["trials"]] == ["finished", "refused", "refused"]


def test_network_race_matches_train_command(race_command, run_cli):
    rules = ["muon", "sgd(1e30)", "sophia", "adamw(0.01)"]
    results, _ = race_command(*rules, "--seed", 2, "--plot", "out.png", problem="digits")
    assert [entry["rule"] for entry in results] == rules[::-1]
    trained = run_cli("train", "adamw", "--set", "lr=0.01", "--steps", 20, "--seed", 2)
    assert f"{results[0]['loss']:.4g}" == trained.get_row("held-out loss")


def test_text_option_selects_transformer(run_cli, write_file):
    stdout = run_cli("race", "adamw", "--text", write_file("abc" * 20, "text"), "--steps", 2).out
    assert stdout.startswith("A transformer on 60 characters")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("adma", "did you mean"),
        ("sgd(lr=", "neither a file nor a call"),
        ("sgd(lr=1+1)", "cannot parse the arguments"),
        ("sgd(rate=1)", "has no argument `rate`"),
        ("sgd(1,lr=2)", "twice"),
        ("sgd(lr=-1)", "lr >= 0"),
        ("adam --set momentum=0.9", "has no argument `momentum`"),
        ("adam(rate=1) --sweep lr=0.1:1", "has no argument `rate`"),
        ("adam --sweep beta1=2:3", "beta1"),
        ("cosine", "not the schedule `cosine`"),
        ("sgd(nesterov=false) --sweep nesterov=1:2", "is False; expected a number"),
        ("--sweep rate=1:2", "no rule here has an argument `rate`"),
        ("--plot out.jpg", "must end in .png, .svg or .gif"),
        ("--plot missing/out.png", "cannot write `missing/out.png`"),
        ("--json .", "is a directory"),
        ("rule.opt --json rule.opt", "is an input"),
        ("--plot a.png --json ./a.png", "both name"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(
    run_cli, write_file, monkeypatch, arguments, message
):
    monkeypatch.delattr(SurfaceProblem, "run_optimizer")
    write_file(SGD_RULE)
    assert message in run_cli("race", "sgd", *arguments.split(), status=1).err
    assert [path.name for path in Path().iterdir()] == ["rule.opt"]


@pytest.mark.parametrize(
    "options",
    [
        "--problem hill",
        "--problem text",
        "--problem beale --text a",
        "--problem digits --noise 1",
        "--noise nan",
        "--noise -1",
        "--seeds 0",
        "--sweep lr",
        "--sweep lr=0:1",
        "--sweep lr=1:1e300",
        "--sweep lr=1:0.1",
        "--sweep lr=1:2:1",
        "--sweep lr=1:2 --set lr=1",
    ],
)
def test_usage_errors_exit_with_status_2(run_cli, options):
    assert "Usage: optdsl" in run_cli("race", "sgd", *options.split(), status=2).err

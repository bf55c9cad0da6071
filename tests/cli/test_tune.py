"""`optdsl tune`, and `--problem FILE.py:NAME`."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import optdsl
from optdsl.experiments.plots import figures

needs_optuna = pytest.mark.skipif(not find_spec("optuna"), reason="the extra `tune` is missing")

RULE = (
    "optimizer mine(lr, gain = 1):\n    metric peak = amax(grad)\n    param -= lr * gain * grad\n"
)
PROBLEM = """\
import os, signal, time
import numpy as np

class Parabola:
    steps = 3

    def build_model(self, seed):
        return {"w": np.array([1.0 + seed])}

    def compute_loss_and_gradients(self, model, batch):
        return model["w"][0] ** 2, {"w": 2 * model["w"]}

class Logged(Parabola):
    "Appends the process and the final weight of each run to a file."

    def evaluate_model(self, model):
        if model["w"][0] != 1:
            with open("runs.log", "a") as file:
                file.write(f"{os.getpid()} {model['w'][0]}\\n")
            self.handle_run()
        return model["w"][0] ** 2

    def read_runs(self):
        with open("runs.log") as file:
            return [line.split() for line in file]

class Killed(Logged):
    def handle_run(self):
        if len(self.read_runs()) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

class Shared(Logged):
    def handle_run(self):
        for _ in range(6000):
            if len({pid for pid, _ in self.read_runs()}) == 2:
                return
            time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def write_inputs(write_file, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_file(PROBLEM, "model.py")
    write_file(RULE, "my rule.opt")


@pytest.fixture
def saved_figures(monkeypatch):
    saved = []
    monkeypatch.setattr(figures, "encode_figure", lambda figure, _: saved.append(figure) or b"")
    return saved


def read_results(name):
    return json.loads(Path(name).read_text(), parse_constant=pytest.fail)["results"]


def list_tune_arguments(problem_name, *options):
    command = f"tune sgd --problem model.py:{problem_name} --param lr=0.01:0.4 --trials 6"
    return [*command.split(), "--seeds=1", "--set=backend=numpy", *options]


def start_process(arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(optdsl.__file__).parents[1])}
    command = [sys.executable, "-m", "optdsl", *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)


def read_logged_runs():
    return [line.split() for line in Path("runs.log").read_text().splitlines()]


def test_train_plots_metric_of_own_problem(run_cli, saved_figures):
    options = "--set lr=0.25 --set backend=numpy --problem model.py:Parabola --plot out.png"
    result = run_cli("train", "my rule.opt", *options.split())
    assert result.get_row("model") == "Parabola, 1 weight in 1 tensor"
    assert result.get_row("final loss") == f"{0.5**6:.4g}"
    _, metric_axes = saved_figures[0].axes
    assert metric_axes.get_title() == "peak"
    np.testing.assert_allclose(metric_axes.lines[0].get_xydata(), [[1, 2], [2, 1], [3, 0.5]])


def test_sweep_varies_schedule_from_set_option(run_cli, saved_figures):
    options = "--problem model.py:Parabola --set backend=numpy --sweep lr=0.1:0.4:2 --seeds 1"
    arguments = ["--set", "lr=linear(1, 0, 2)", "--json", "out.json", "--plot", "out.png"]
    run_cli("race", "my rule.opt", *options.split(), *arguments)
    expected = [((1 - 2 * lr) * (1 - lr)) ** 2 for lr in (0.1, 0.4)]
    assert [x["loss"] for x in read_results("out.json")[0]["trials"]] == pytest.approx(expected)
    assert saved_figures[0].axes[1].get_title() == "peak"


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("x = 1\nx +\n", "Task", "SyntaxError: invalid syntax\n  bad.py:2: x +"),
        ("import sys\nsys.exit(0)\n", "Task", "SystemExit: 0\n  bad.py:2: sys.exit(0)"),
        ("def create():\n    return {}['a']\n", "create", "KeyError: 'a'\n  bad.py:2: return"),
        (PROBLEM.replace("2 * model", "2 * mdoel"), "Parabola", "not defined\n  bad.py:11: return"),
        (PROBLEM, "Parabol", "does not define `Parabol`; did you mean `Parabola`?"),
        (PROBLEM, "np", "expected a problem with the method `build_model(seed)`"),
    ],
    ids=["syntax", "exit", "factory", "method", "name", "type"],
)
@pytest.mark.parametrize("command", ["train", "race"])
def test_error_in_problem_file_has_location(run_cli, write_file, command, source, name, message):
    path = write_file(source, "bad.py")
    assert message in run_cli(command, "sgd", "--problem", f"{path}:{name}", status=1).err


@needs_optuna
def test_printed_command_reproduces_losses(run_cli, saved_figures):
    rules = ["my rule.opt", "lookahead(adam(lr=cosine(1, 3)), k=2)", "sgd(lr=0.1)"]
    options = "--param lr=0.01:10 --param gain --param inner.beta1 --trials 4 --seeds 2 --seed 5"
    outputs = "--problem model.py:Parabola --set backend=numpy --json tune.json --plot tune.png"
    stdout = run_cli("tune", *rules, *options.split(), *outputs.split()).out
    run_cli(*shlex.split(stdout.splitlines()[-1])[1:], "--json", "race.json")
    tuned, raced = read_results("tune.json"), read_results("race.json")
    assert [(x["call"], x["loss"]) for x in tuned] == [(x["rule"], x["loss"]) for x in raced]
    assert {x["rule"]: len(x["trials"]) for x in tuned} == dict(zip(rules, [4, 4, 1], strict=True))
    assert Path("optdsl-tune.db").exists()
    panels = saved_figures[0].axes
    assert sorted(axes.get_xlabel() for axes in panels) == ["gain", "inner.beta1", "lr", "lr"]
    best = next(result for result in tuned if result["values"])
    assert list(panels[0].lines[2].get_xydata()[0]) == [best["values"]["lr"], best["loss"]]


@needs_optuna
def test_manual_commands_run(run_cli, saved_figures):
    root = Path(__file__).parents[2]
    Path("examples").symlink_to(root / "examples")
    page = (root / "docs" / "tuning.md").read_text(encoding="utf-8")
    commands = re.findall(r"^optdsl (tune .*)", page, re.MULTILINE)
    assert commands
    options = ["--steps=2", "--trials=1", "--seeds=1", "--set=backend=numpy", "--storage=sqlite://"]
    for command in commands:
        assert "best call" in run_cli(*shlex.split(command), *options).out


@needs_optuna
def test_study_resumes_after_sigkill(run_cli):
    arguments = list_tune_arguments("Killed", "--json", "out.json")
    assert start_process(arguments).wait() == -signal.SIGKILL
    assert "resumed after 2 " in run_cli(*arguments).out
    weights = [float(weight) for _, weight in read_logged_runs()]
    assert weights.pop(2) == weights[2]
    losses = [trial["loss"] for trial in read_results("out.json")[0]["trials"]]
    assert len(losses) == 6
    assert losses == pytest.approx(np.square(weights))


@needs_optuna
def test_two_workers_run_exactly_the_budget(run_cli):
    arguments = list_tune_arguments("Shared", "--storage", "sqlite:///shared.db", "--json")
    workers = [start_process([*arguments, name]) for name in ("a.json", "b.json")]
    assert [worker.wait() for worker in workers] == [0, 0]
    run_counts = Counter(pid for pid, _ in read_logged_runs())
    assert (len(run_counts), run_counts.total()) == (2, 6)
    assert read_results("a.json") == read_results("b.json")
    assert len({trial["loss"] for trial in read_results("a.json")[0]["trials"]}) == 6


@needs_optuna
@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--param lr=1", 2, "is not NAME[=LOW:HIGH[:SCALE]]"),
        ("--param lr=1:2:3", 2, "SCALE is one of log, linear, complement"),
        ("--param lr=nan:1", 2, "got low=nan"),
        ("--param momentum=0:1:complement", 2, "expected high < 1"),
        ("--set lr=1", 2, "`lr` is also set by --set"),
        ("--json optdsl-tune.db", 1, "is the storage of this command"),
        ("--problem model.py:Parabola --json model.py", 1, "is an input"),
        ("--problem model.py", 1, "expected `model.py:NAME`; choose from `Parabola`"),
        ("--problem absent.py:Task", 1, "cannot read `absent.py`"),
        ("--storage sqlite:///model.py", 1, "file is not a database"),
        ("--storage sqlite:// --param lr=10:20 --trials 2", 1, "no trial of any rule finished"),
    ],
)
def test_invalid_options_are_rejected(run_cli, options, status, message):
    assert message in run_cli("tune", "sgd", *options.split(), status=status).err
    assert sorted(path.name for path in Path().iterdir()) == ["model.py", "my rule.opt"]
    assert Path("model.py").read_text() == PROBLEM

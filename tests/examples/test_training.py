"""Runs the examples, each in a new process."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
LAUNCH_SCRIPT = "import runpy, sys; {}; runpy.run_path(sys.argv[1], run_name='__main__')"


def run_example(filename, directory, setup_code="pass"):
    script = LAUNCH_SCRIPT.format(setup_code)
    command = [sys.executable, "-c", script, EXAMPLES_DIRECTORY / filename]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("filename", "setup_code"),
    [("train_mlx.py", "pass"), ("train_numpy.py", "sys.modules['mlx'] = None")],
)
def test_example_reaches_target_accuracy(filename, setup_code, tmp_path):
    output = run_example(filename, tmp_path, setup_code)
    assert float(output.rpartition("held-out accuracy")[2]) > 0.95


def test_learned_arguments_lower_the_loss(tmp_path):
    lines = run_example("learn_arguments.py", tmp_path).splitlines()
    first, *_, last = (float(line.rpartition("loss")[2]) for line in lines)
    assert last < first / 100

"""`trace`, `emit --target latex`, highlighting in `show`, and docs/inspecting.md."""

import re
import shlex
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "inspecting.md").read_text(encoding="utf-8")


def get_last_row(result, name):
    line = [line for line in result.out.splitlines() if line.startswith(f"{name}  ")][-1]
    return re.split(r"  +", line)[2:]


def test_trace_defaults_to_quadratic_loss(run_cli):
    result = run_cli("trace", "sgd", "--set", "lr=0.5")
    assert get_last_row(result, "param") == ["[0.5 -1]", "[0.25 -0.5]", "[0.125 -0.25]"]


def test_trace_of_random_rule_is_reproducible(run_cli):
    assert run_cli("trace", "sgld").out == run_cli("trace", "sgld").out
    assert run_cli("trace", "sgld").out != run_cli("trace", "sgld", "--set", "seed=1").out


def test_trace_repeats_last_gradient(run_cli):
    result = run_cli(
        "trace", "sgd", "--set", "lr=1", "--param", "10", "--grad", "1", "--grad", "-.5"
    )
    assert get_last_row(result, "param") == ["9", "9.5", "10"]


def test_trace_reads_input_option(run_cli, write_file):
    name = write_file("optimizer o():\n    input loss\n    input k\n    param -= k * loss\n")
    assert "--input k=" in run_cli("trace", name, status=1).err
    result = run_cli("trace", name, "--param", "4", "--input", "k=0.25", "--steps", "2")
    assert get_last_row(result, "param") == ["2", "1.5"]


def test_trace_reports_source_line_of_nan(run_cli, write_file):
    name = write_file("optimizer o():\n    param -= grad / abs(grad)\n")
    assert "rule.opt:2: param -= grad / abs(grad)" in run_cli("trace", name, "--grad", "0,1").out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("trace sgd --param [[1],[2,3]]", 2, "not a tensor"),
        ("trace sgd --param one", 2, "not a tensor"),
        ("trace sgd --param []", 2, "not a tensor"),
        ("trace sgd --param 1,2 --grad 1,2,3", 1, "shape"),
        ("trace sgd --steps 1 --grad 1 --grad 2", 1, "2 gradients for 1 step"),
        ("trace sgd --input loss=1", 1, "no input"),
        ("trace cosine", 1, "needs an optimizer"),
        ("emit sgd -t latex --shape 3", 1, "--shape"),
        ("emit sgd -t latex --set backend=mlx", 1, "does not affect the equations"),
    ],
)
def test_invalid_arguments_are_rejected(run_cli, arguments, status, message):
    assert message in run_cli(*arguments.split(), status=status).err


def test_latex_needs_no_arguments_and_shows_set_values(run_cli):
    assert run_cli("emit", "accumulate", "-t", "latex").out.startswith(r"\documentclass")
    assert r"\eta = 0.25" in run_cli("emit", "sgd", "-t", "latex", "--set", "lr=0.25").out


def test_show_highlights_keywords_on_terminal(run_cli, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert re.search(r"\x1b\[\d+mstate\x1b\[0m", run_cli("show", "lion").out)


def test_docs_examples_run_as_written(run_cli, capsys):
    for block in re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S):
        for line in block.splitlines():
            run_cli(*shlex.split(line)[1:])
    exec("".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)), {})
    assert re.search(r"^```text\n(.*?)^```", PAGE, re.M | re.S)[1] in capsys.readouterr().out

from pathlib import Path

import pytest

from optdsl import std
from optdsl.cli.commands.emit import TargetChoice
from optdsl.compiler.emit import TARGETS, emit_source
from optdsl.frontend.lowering.request import ParameterSpec

RULES = """
transform halve(g):
    return g / 2
initializer noise():
    return normal()
schedule fall(t, peak = 2):
    return peak / (1 + t)
def double(x):
    return 2 * x
optimizer conditional():
    param -= tanh(grad) if matches("*bias") or ndim == 3 else grad
"""


def test_target_choices_cover_all_targets():
    assert set(TargetChoice) == {*TARGETS, "latex", "torch"}


@pytest.mark.parametrize("target", TARGETS)
def test_stdout_and_file_match_generated_source(run_cli, target):
    resolved = std.adamw(lr=0.25).hyperparameters.resolve_group()
    expected = emit_source(
        target, resolved.invocation, resolved.numeric_values, ParameterSpec("weight", (768, 768))
    )
    arguments = "emit", "adamw", "--target", target, "--set", "lr=0.25"
    assert run_cli(*arguments).out == expected
    assert run_cli(*arguments, "-o", "saved").out == ""
    assert Path("saved").read_bytes() == expected.encode()


@pytest.mark.parametrize("target", TARGETS)
def test_transforms_and_initializers_emit_for_all_targets(run_cli, write_file, target):
    halve, noise = (
        run_cli("emit", f"{write_file(RULES)}:{name}", "-t", target) for name in ("halve", "noise")
    )
    assert "grad" in halve.out
    assert noise.out.count("normal") > halve.out.count("normal")


def test_emitted_schedule_is_executable(run_cli, write_file):
    module = {}
    exec(run_cli("emit", f"{write_file(RULES)}:fall", "-t", "numpy").out, module)
    assert module["apply"]([None], [None], [{}], t=3) == [0.5]


def test_parameter_and_options_change_generated_code(run_cli, write_file):
    def emit_ir(*arguments):
        return run_cli("emit", write_file(RULES), "-t", "ir", *arguments).out

    assert "tanh" not in emit_ir() + emit_ir("--shape", "scalar")
    assert "tanh" in emit_ir("--shape", "2x3x4")
    assert "tanh" in emit_ir("--shape", "head.bias=10")
    assert (
        emit_ir()
        != emit_ir("--dtype", "bfloat16")
        != emit_ir("--dtype=bfloat16", "--set=rounding=nearest")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rule.opt:double -t ir", "only other rules can call"),
        ("rule.opt:fall -t c", "has no kernel"),
        ("sgd -t metal --dtype float64", "`metal` backend has no float64"),
        ("sgd -t cuda --dtype float64", "`cuda` backend has no float64"),
        ("sgd -t c --set backend=mlx", "does not affect the generated code"),
        ("sgd -t c --set lr=-1", "lr >= 0"),
        ("sgd -t c -o nowhere/out.c", "cannot write `nowhere/out.c`"),
        ("sgd -t c -o .", "cannot write `.`"),
        ("rule.opt -t c -o rule.opt", "is an input of this command"),
    ],
)
def test_invalid_arguments_are_rejected(run_cli, write_file, arguments, message):
    write_file(RULES)
    assert message in run_cli("emit", *arguments.split(), status=1).err
    assert Path("rule.opt").read_text() == RULES

import re
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.opt"))
TYPO = "optimizer typo(lr = 1):\n    param -= lr * gard\n"
UNUSED = "optimizer unused(lr = 1, extra = 2):\n    param -= lr * grad\n"
SHAPE_MISMATCH = "optimizer misshapen():\n    param -= grad @ eye(7)\n"
NEEDS_MATRIX = "optimizer gram():\n    param -= grad @ grad.T @ grad\n"


def list_codes(result):
    return re.findall(r"^(?:error|warning)\[(\w+)\]", result.out, re.MULTILINE)


def test_examples_have_no_diagnostics(run_cli):
    assert run_cli("check", *EXAMPLES).out.splitlines() == [f"{path}: ok" for path in EXAMPLES]


def test_warning_exits_with_status_0(run_cli, write_file):
    result = run_cli("check", write_file(UNUSED))
    assert list_codes(result) == ["W002"]
    assert result.out.endswith("rule.opt: 1 warning\n")


def test_error_does_not_hide_other_declarations(run_cli, write_file):
    result = run_cli("check", write_file(TYPO + UNUSED + SHAPE_MISMATCH), status=1)
    assert [code[:2] for code in list_codes(result)] == ["E1", "W0", "E3"]
    assert "did you mean `grad`?" in result.out
    assert result.out.endswith("rule.opt: 2 errors, 1 warning\n")


def test_callers_of_invalid_declaration_add_no_errors(run_cli, write_file):
    callers = "optimizer near():\n    typo()\noptimizer far():\n    near()\n"
    assert list_codes(run_cli("check", write_file(TYPO + callers), status=1)) == ["E101"]


def test_error_in_used_file_is_reported(run_cli, write_file):
    write_file(TYPO, "base.opt")
    result = run_cli("check", write_file('use "base.opt"\n' + UNUSED), status=1)
    assert list_codes(result) == ["E101", "W002"]


def test_all_files_are_checked_after_an_error(run_cli, write_file):
    files = (
        write_file("optimizer (", "a.opt"),
        "missing.opt",
        write_file(b"\xff", "b.opt"),
        write_file(UNUSED),
    )
    result = run_cli("check", *files, status=1)
    assert list_codes(result)[-2:] == ["E006", "W002"]
    assert "cannot read `missing.opt`" in result.err


def test_shape_option_requires_every_shape(run_cli, write_file):
    run_cli("check", write_file(NEEDS_MATRIX))
    run_cli("check", "rule.opt", "--shape", "8x4")
    assert (
        "shape (8,)" in run_cli("check", "rule.opt", "--shape", "8x4", "--shape", 8, status=1).out
    )


@pytest.mark.parametrize(
    ("value", "code"), [("sum(grad[7])", "E310"), ("sum(reshape(grad, 32, -1))", "E309")]
)
def test_sizes_are_checked_only_for_given_shapes(run_cli, write_file, value, code):
    run_cli("check", write_file(f"optimizer rule():\n    param -= {value}\n"))
    assert list_codes(run_cli("check", "rule.opt", "--shape", "4x3", status=1)) == [code]


def test_helper_is_checked_with_caller_arguments(run_cli, write_file):
    helper = "transform times(g, matrix):\n    return g @ matrix.T\n"
    caller = "optimizer caller():\n    param -= times(grad, {})\n"
    run_cli("check", write_file(helper + caller.format("eye(cols(grad))")))
    assert list_codes(run_cli("check", write_file(helper + caller.format("2")), status=1)) == [
        "E303"
    ]

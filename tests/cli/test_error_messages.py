"""The command line reports the error that the user must fix, in the project's own words."""

import textwrap

import pytest

from optdsl.compiler import TARGETS
from tests.diagnostics.test_pasted_source import PLAIN_SOURCE, SOURCE

RANKED_RULE = "optimizer rule({}):\n    require ndim == {}\n    param -= {}\n"


@pytest.mark.parametrize("rank", [0, 1, 3, 4, 5])
@pytest.mark.parametrize("arguments", ["", "_required"])
def test_check_uses_a_shape_that_the_rule_accepts(run_cli, write_file, rank, arguments):
    run_cli("check", write_file(RANKED_RULE.format(arguments, rank, "grad")))
    output = run_cli("check", write_file(RANKED_RULE.format(arguments, rank, "grad.T")), status=1)
    expected_code = "E303" if rank < 2 else "E302"
    assert expected_code in output.out and "E308" not in output.out


def test_check_reports_requirement_that_no_shape_satisfies(run_cli, write_file):
    assert "E308" in run_cli("check", write_file(RANKED_RULE.format("", -1, "grad")), status=1).out
    file = write_file(RANKED_RULE.format("", 3, "grad"))
    assert "E308" in run_cli("check", file, "--shape", "4x3", status=1).out


@pytest.mark.parametrize(
    "arguments",
    [
        ("emit", "adam", "--target", "nonsense"),
        ("emit", "adam", "--dtype", "nonsense"),
        ("bench", "adam", "--workload", "nonsense"),
        ("race", "adam", "--problem", "nonsense"),
    ],
)
def test_invalid_choice_has_no_validator_prefix(run_cli, arguments):
    assert "': 'nonsense' is not one of" in run_cli(*arguments, status=2).err


def test_command_suggests_only_rules_of_the_kind_that_it_takes(run_cli):
    assert "did you mean `cosine`" in run_cli("show", "cosin", status=1).err
    assert "did you mean" not in run_cli("train", "cosin", status=1).err
    assert "did you mean" not in run_cli("explain", "sgd", "--set", "lr=zeroes()", status=1).err


@pytest.mark.parametrize("target", [*TARGETS, "latex"])
def test_pasted_rule_emits_the_source_of_the_plain_rule(run_cli, write_file, target):
    actual, expected = (
        run_cli("emit", write_file(source), "--target", target).out
        for source in (textwrap.indent(SOURCE, "    "), PLAIN_SOURCE)
    )
    # The error message of a `require` quotes its condition as it is written.
    assert actual == expected.replace("`0 <= β1 < 1`", "`0 <= β₁ < 1`")

"""The parser never discards the value of a repeated option."""

import pytest
import typer

from optdsl.cli.main import app
from optdsl.cli.repeated_options import SingleValueCommand


def test_every_command_rejects_repeated_options():
    commands = typer.main.get_command(app).commands
    assert all(isinstance(command, SingleValueCommand) for command in commands.values())


@pytest.mark.parametrize(
    "arguments",
    [
        ("race", "sgd", "--sweep", "lr=0.1:1", "--sweep", "momentum=0.1:0.9"),
        ("race", "sgd", "--steps=1", "--steps", "2"),
        ("emit", "sgd", "--target", "c", "--target", "numpy"),
    ],
)
def test_repeated_option_is_usage_error(run_cli, arguments):
    error_text = run_cli(*arguments, status=2).err
    assert arguments[-2] in error_text
    assert "expected it once, got it 2 times" in error_text


def test_list_options_and_flags_may_be_repeated(run_cli):
    run_cli(
        "explain",
        "sgd",
        "--shape",
        "2",
        "--shape",
        "3",
        "--json",
        "--json",
        "--set",
        "backend=numpy",
    )

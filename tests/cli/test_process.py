"""Exit statuses, pipes, signals and terminals."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from optdsl.cli.commands import show

COMMAND = [sys.executable, "-m", "optdsl"]
TYPO = "optimizer typo():\n    param -= gard\n"
NO_MLX_SCRIPT = """
import shlex, sys
sys.modules["mlx"] = None
from optdsl.cli.main import main
for line in sys.argv[1:]:
    try:
        main(shlex.split(line))
    except SystemExit as exit_error:
        print("status", exit_error.code)
"""


def run_on_terminal(*arguments, **environment):
    master_fd, slave_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=slave_fd, stderr=slave_fd, env=environment
    ):
        os.close(slave_fd)
        output = b""
        # On Linux, reading raises EIO once the child has closed the terminal.
        with suppress(OSError):
            while chunk := os.read(master_fd, 1 << 16):
                output += chunk
    os.close(master_fd)
    return output.decode()


def test_version_option_prints_version(run_cli):
    assert run_cli("--version").out == f"optdsl {version('optdsl')}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "trian sgd",
        "check",
        "check a.opt --shape w=3",
        "emit sgd",
        "emit sgd -t cobol",
        "emit sgd -t c --shape 3x",
        "emit sgd -t c --shape 0",
        "emit sgd -t c --shape 65536x65536",
        "explain sgd --dtype int8",
        "train sgd --set lr",
        "train sgd --steps 0",
        "train sgd --seed -1",
    ],
)
def test_usage_errors_exit_with_status_2(run_cli, arguments):
    assert "Usage: optdsl" in run_cli(*arguments.split(), status=2).err


def test_user_text_is_escaped_and_not_parsed_as_markup(run_cli):
    err = run_cli("show", "[/bold]:smile:\x1b.opt", status=1).err
    assert err.startswith("error: cannot read `[/bold]:smile:\\x1b.opt`")


def test_internal_error_prints_no_traceback(run_cli, monkeypatch):
    monkeypatch.setattr(show, "find_rule", lambda _: 1 / 0)
    assert run_cli("show", "sgd", status=70).err.startswith("error: internal error")


def test_pipe_output_has_no_color(run_cli, write_file, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" not in run_cli("check", write_file(TYPO), status=1).out + run_cli("list").out


def test_terminal_output_has_color_unless_no_color_is_set(write_file, tmp_path):
    path = tmp_path / write_file(TYPO)
    assert "\x1b[1;31merror[E101]" in run_on_terminal("check", path)
    plain = run_on_terminal("check", path, NO_COLOR="1")
    assert "error[E101]" in plain
    assert "\x1b" not in plain


def test_terminal_shows_progress_bar():
    output = run_on_terminal("train", "sgd", "--steps", "12")
    assert "━" in output
    assert "12/12" in output


@pytest.mark.parametrize("arguments", [["list"], ["emit", "adamw", "-t", "c"]])
def test_closed_pipe_prints_no_error(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (1, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has an always-full device")
def test_full_disk_is_reported():
    with Path("/dev/full").open("w") as device:
        process = subprocess.run([*COMMAND, "show", "sgd"], stdout=device, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (
        1,
        b"error: [Errno 28] No space left on device\n",
    )


def test_interrupt_exits_with_status_130():
    with subprocess.Popen(
        [*COMMAND, "train", "sgd", "--steps", "100000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background ignores SIGINT, and the child would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_interrupt_during_import_exits_with_status_130(tmp_path):
    (tmp_path / "typer.py").write_text("raise KeyboardInterrupt")
    process = subprocess.run([*COMMAND, "list"], cwd=tmp_path, capture_output=True)
    assert (process.stderr, process.returncode) == (b"", 130)


def test_only_train_requires_mlx(write_file, tmp_path):
    path = tmp_path / write_file("optimizer plain():\n    param -= grad\n")
    lines = [f"check '{path}'", "emit sgd -t mlx", "emit sgd -t metal", "explain sgd", "list"]
    lines += ["show sgd", "doctor", "bench sgd --shape 9 --seconds 0.001 --peer mlx", "train sgd"]
    process = subprocess.run(
        [sys.executable, "-c", NO_MLX_SCRIPT, *lines], capture_output=True, text=True
    )
    statuses = [line for line in process.stdout.splitlines() if line.startswith("status ")]
    assert statuses == ["status 0"] * 8 + ["status 1"]
    warning, error = process.stderr.splitlines()
    assert warning == "warning: the baseline `mlx` is not installed"
    assert error.startswith("error: this needs MLX")

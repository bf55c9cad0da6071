"""The examples in docs/command-line.md."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

from optdsl.cli.main import app

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(sh|python)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
SHORT_RUN_OPTIONS = {
    "train": {"--steps": 3},
    "race": {"--steps": 3},
    "tune": {"--steps": 3, "--trials": 2},
    "bench": {"--workload": "mlp", "--seconds": 0.001},
}


def shorten_run(arguments):
    """Return `arguments` with the values of `SHORT_RUN_OPTIONS`."""
    for option, value in SHORT_RUN_OPTIONS.get(arguments[0], {}).items():
        index = arguments.index(option) if option in arguments else len(arguments)
        arguments = [*arguments[:index], option, value, *arguments[index + 2 :]]
    return arguments


def test_every_command_has_docs_example():
    documented = set(
        re.findall(r"^optdsl (\w+)", "".join(code for _, code in BLOCKS), re.MULTILINE)
    )
    assert documented == {command.name for command in app.registered_commands}


def test_docs_examples_run_as_written(run_cli, write_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(ROOT / "docs", "docs")
    for language, code in BLOCKS:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            command, _, target = line.partition(" > ")
            program, *arguments = shlex.split(command, comments=True)
            assert program == "optdsl"
            if arguments[0] == "lora" and not find_spec("mlx_lm"):
                continue
            if arguments[0] == "tune" and not find_spec("optuna"):
                continue
            result = run_cli(*shorten_run(arguments))
            if target:
                write_file(result.out, target)

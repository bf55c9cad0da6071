from dataclasses import dataclass
from pathlib import Path

import pytest

from optdsl.cli.main import main


@dataclass(frozen=True)
class CommandResult:
    status: int
    out: str
    err: str

    def get_row(self, label):
        """Return the text of the two-column row that has this label."""
        (line,) = (line for line in self.out.splitlines() if line.startswith(f"{label}  "))
        return line.removeprefix(label).strip()


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in this process, in `tmp_path`, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        result = CommandResult(exit_info.value.code, *capsys.readouterr())
        assert result.status == status, result
        return result

    return run_command


@pytest.fixture
def write_file(tmp_path):
    """A function that writes a file in `tmp_path` and returns its name."""

    def write_content(content, name="rule.opt"):
        Path(tmp_path, name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write_content

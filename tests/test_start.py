"""A new process does little with a warm cache, and never gets a stale result from it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import optdsl
from optdsl.frontend import limits

SCRIPT_PRELUDE = """
import sys, numpy as np, optdsl
def run_step(optimizer):
    param = np.zeros(1, np.float32)
    optimizer.update(param, np.ones(1, np.float32))
    return param[0]
"""
UNEXPECTED_MODULES = {
    *("safetensors", "subprocess", "concurrent.futures", "difflib", "secrets", "json"),
    *("mlx", "ml_dtypes", "optdsl.backends.python.module"),
}
VALID_HELPER = "def scaled(x):\n    y = 1\n    if x > 0:\n        y = 2\n    return y * x\n"
INVALID_HELPER = VALID_HELPER.replace("y = 1", "x = x")
RULE_SOURCE = 'use "helper.opt"\noptimizer mine(lr=1):\n    param -= lr * scaled(grad)\n'


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """The current directory, with an empty cache."""
    monkeypatch.setenv("OPTDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(optdsl.__file__).parent.parent))
    monkeypatch.chdir(tmp_path)
    Path("helper.opt").write_text(VALID_HELPER)
    Path("mine.opt").write_text(RULE_SOURCE)
    return tmp_path


def run_script(code):
    return subprocess.check_output([sys.executable, "-c", SCRIPT_PRELUDE + code], text=True).strip()


def edit_preserving_metadata(path, old, new):
    """Replace text without changing the file's size or modification time."""
    status, text = path.stat(), path.read_text()
    assert old in text and len(old) == len(new)
    path.write_text(text.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("rule", ["optdsl.std.adamw", "optdsl.load('mine.opt').mine"])
def test_warm_step_imports_no_build_tools(rule, working_directory):
    code = f"run_step({rule}(backend='native')); print(*sys.modules)"
    assert "subprocess" in run_script(code).split()
    assert not UNEXPECTED_MODULES & set(run_script(code).split())


def test_changed_file_is_parsed_and_validated_again(working_directory):
    code = "print(run_step(optdsl.load('mine.opt').mine(backend='numpy')))"
    assert run_script(code) == "-2.0"
    edit_preserving_metadata(working_directory / "mine.opt", "lr=1", "lr=3")
    assert run_script(code) == "-6.0"
    edit_preserving_metadata(working_directory / "helper.opt", VALID_HELPER, INVALID_HELPER)
    for _ in range(2):
        with pytest.raises(optdsl.RuleError, match="E201"):
            optdsl.load("mine.opt")


def test_changed_library_or_compiler_takes_effect(working_directory):
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(
        Path(optdsl.__file__).parent, working_directory / "optdsl", ignore=ignored
    )
    (extra := copy / "library" / "extra.opt").write_text(VALID_HELPER)
    Path("mine.opt").write_text(RULE_SOURCE.partition("\n")[2])
    code = """
try:
    print(run_step(optdsl.load("mine.opt").mine(backend="numpy")))
except optdsl.RuleError as error:
    print(error.diagnostics[0].code)
"""
    assert run_script(code) == "-2.0"
    edit_preserving_metadata(extra, "y = 2", "y = 5")
    assert run_script(code) == "-5.0"
    builder = copy / "frontend" / "syntax" / "builder.py"
    builder.write_text(builder.read_text().replace("float(token.text)", "2 * float(token.text)"))
    assert run_script(code) == "-20.0"
    edit_preserving_metadata(extra, "y = 1", "x = x")
    assert run_script(code) == "E201"
    edit_preserving_metadata(extra, "scaled", "scalee")
    assert run_script(code) == "E102"


def test_used_files_count_towards_token_limit(working_directory, monkeypatch):
    optdsl.load("mine.opt")
    monkeypatch.setattr(limits, "MAX_TOKENS", 60)
    Path("other.opt").write_text("def same(x):\n    return x + 0 + 0 + 0 + 0 + 0 + 0\n")
    Path("mine.opt").write_text(RULE_SOURCE + 'use "other.opt"\n')
    for _ in range(2):
        with pytest.raises(optdsl.RuleError, match="more than 60 tokens"):
            optdsl.load("mine.opt")

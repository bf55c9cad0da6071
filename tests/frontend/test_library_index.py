"""Loading a library rule reads only the files that it needs, and a stale index hides nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

import optdsl
from optdsl.diagnostics.source import Source
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import Invocation, ParameterSpec
from optdsl.frontend.semantic.library_index import LibraryIndex
from optdsl.frontend.semantic.modules import LIBRARY_INDEX, Module
from optdsl.frontend.syntax.parser import parse_source

COUNTING_SCRIPT = """
import os, pathlib, sys, numpy as np, optdsl
from optdsl.frontend.semantic import modules
from optdsl.frontend.semantic.library_index import LibraryIndex

def record_access(event, arguments):
    if event == "open" and str(modules.LIBRARY_DIRECTORY) in str(arguments[0]):
        print(os.path.basename(arguments[0]))

modules.LIBRARY_INDEX = LibraryIndex(modules.LIBRARY_DIRECTORY, is_checkout={is_checkout})
modules.LIBRARY_INDEX.path = pathlib.Path(sys.argv[1])
sys.addaudithook(record_access)
{rule}(backend="numpy").update(np.zeros(2), np.ones(2))
"""
WRAPPING_RULE = "optimizer mine(lr=1):\n    clipped(sign_sgd(sqrt(lr)))\n"


@pytest.mark.parametrize(
    ("is_checkout", "rule", "expected_file"),
    [
        (True, "optdsl.std.adamw", "adam.opt"),
        (False, f"optdsl.loads({WRAPPING_RULE!r}).mine", "clipped.opt"),
    ],
)
def test_first_step_opens_only_needed_files(is_checkout, rule, expected_file, tmp_path):
    index_path = tmp_path / "index.txt"
    index_path.write_text(LIBRARY_INDEX.render_text())
    script = COUNTING_SCRIPT.format(is_checkout=is_checkout, rule=rule)
    command = [sys.executable, "-c", script, index_path]
    accessed = set(subprocess.check_output(command, text=True).split())
    assert expected_file in accessed
    assert len(accessed) <= 8


@pytest.fixture
def directory(tmp_path: Path) -> Path:
    (tmp_path / "family").mkdir()
    for name in ("kept", "moved", "deleted", "renamed"):
        (tmp_path / "family" / f"{name}.opt").write_text(f"def {name}():\n    return 1\n")
    index = LibraryIndex(tmp_path, is_checkout=True)
    index.path.write_text(index.render_text())
    return tmp_path


def test_stale_index_hides_nothing_in_checkout(directory):
    (directory / "family/moved.opt").rename(directory / "other.opt")
    (directory / "family/deleted.opt").unlink()
    (directory / "family/renamed.opt").write_text("def updated():\n    return 1\n")
    expected = {"kept": "family/kept.opt", "moved": "other.opt", "updated": "family/renamed.opt"}
    for name in (*expected, "deleted", "renamed"):
        assert LibraryIndex(directory, is_checkout=True).find_file(name) == expected.get(name)
    assert LibraryIndex(directory, is_checkout=True).list_names() == list(expected)


def test_installed_index_reads_only_added_files(directory):
    for path in directory.rglob("*.opt"):
        path.write_bytes(b"\xff")
    (directory / "extra.opt").write_text("def added():\n    return 1\n")
    index = LibraryIndex(directory, is_checkout=False)
    assert index.find_file("kept") == "family/kept.opt"
    assert index.find_file("unknown") is None
    assert index.list_names() == ["added", "deleted", "kept", "moved", "renamed"]


def test_unknown_name_in_unchecked_file_is_reported_as_unknown():
    source = Source("library.opt", "optimizer descend():\n    param -= rate * grad\n")
    definition = Module(source, parse_source(source).declarations).definitions["descend"]
    with pytest.raises(optdsl.Error, match=r"E101\]: unknown name `rate`"):
        lower_rule(Invocation(definition, ()), {}, ParameterSpec("weight", (2,)))

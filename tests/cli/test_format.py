"""`optdsl format`."""

import io
import os
from pathlib import Path

import pytest

CLEAN = 'optimizer o(β₁ = 0.9):\n    """One.\n    Two."""\n    param -= β₁ * grad  # μ\n'
UNFORMATTED = CLEAN.replace(" * ", "*")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("    ", "\t"),
        CLEAN.rstrip(),
        CLEAN.replace("-=", "−=").replace("*", "×"),
        "  " + CLEAN.replace("\n", "\n  "),
    ],
)
def test_saved_variants_give_clean_file(run_cli, write_file, text):
    path = Path(write_file(text))
    assert run_cli("format", "--check", path, status=1).out == "rule.opt: is not formatted\n"
    assert path.read_bytes() == text.encode()
    assert run_cli("format", path).out == "rule.opt: formatted\n"
    assert path.read_bytes() == CLEAN.encode()
    inode = path.stat().st_ino
    assert run_cli("format", path).out == run_cli("format", "--check", path).out == ""
    assert path.stat().st_ino == inode


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"def f(x):\n  return (x", "never closed"),
        (b"# \xff\n", "not UTF-8"),
        pytest.param(b"#" * (1 << 21), "larger than", id="large"),
    ],
)
def test_invalid_file_is_untouched_and_others_are_formatted(run_cli, write_file, content, message):
    result = run_cli(
        "format", write_file(content), "absent.opt", write_file(UNFORMATTED, "b.opt"), status=1
    )
    assert message in result.err and "cannot read `absent.opt`" in result.err
    assert Path("rule.opt").read_bytes() == content
    assert Path("b.opt").read_text() == CLEAN


def test_directory_is_searched_recursively(run_cli, write_file):
    for name in ("a/b/one.opt", "a/.venv/two.opt", "a/three.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_file(UNFORMATTED, name)
    assert run_cli("format", "a").out == "a/b/one.opt: formatted\n"


def test_standard_input(run_cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(UNFORMATTED.encode())))
    assert run_cli("format", "-").out == CLEAN


def test_link_and_permissions_are_kept(run_cli, write_file):
    target, link = Path(write_file(UNFORMATTED)), Path("link.opt")
    target.chmod(0o640)
    link.symlink_to(target)
    run_cli("format", link)
    assert link.is_symlink() and target.read_text() == CLEAN
    assert target.stat().st_mode & 0o777 == 0o640


def test_failed_write_keeps_original(run_cli, write_file, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    assert "no space left" in run_cli("format", write_file(UNFORMATTED), status=1).err
    assert [path.read_text() for path in Path().iterdir()] == [UNFORMATTED]

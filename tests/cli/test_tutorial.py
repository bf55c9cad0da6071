"""docs/tutorial.md runs in an empty directory and prints the output that it shows."""

import re
from pathlib import Path

from docs.scripts.generate_images import TUTORIAL_PATH, read_code_blocks, split_commands


def normalize_output(text):
    """Remove alignment and the numeric suffixes of generated variable names."""
    return " ".join(re.sub(r"_\d+", "", text).split())


def run_tutorial_command(run_cli, command):
    """Return the output, or None for a network: its run is shortened and machine-dependent."""
    program, *arguments = command
    assert program == "optdsl"
    is_network = arguments[0] in ("train", "tune") or "digits" in arguments
    if "--trials" in arguments:
        arguments[arguments.index("--trials") + 1] = "2"
    result = run_cli(*arguments, *["--steps=3"] * is_network)
    assert "warning" not in result.err or is_network
    if "-o" in arguments:
        return Path(arguments[-1]).read_text(encoding="utf-8")
    return None if is_network else result.out


def test_tutorial_runs_and_prints_documented_output(run_cli, write_file):
    for name, language, text in read_code_blocks():
        if name and language in ("opt", "python"):
            write_file(text, name)
        elif language == "sh":
            *_, printed = (
                run_tutorial_command(run_cli, command) for command in split_commands(text)
            )
        elif language == "python":
            exec(text, {})
        elif language != "console" and printed is not None:
            lines = (normalize_output(line) for line in text.splitlines() if line.strip() != "...")
            assert [line for line in lines if line not in normalize_output(printed)] == []
    linked_images = set(
        re.findall(r"\]\(images/(.*?)\)", TUTORIAL_PATH.read_text(encoding="utf-8"))
    )
    assert linked_images == {path.name for path in Path().glob("*.png")}
    assert linked_images <= {path.name for path in TUTORIAL_PATH.with_name("images").iterdir()}

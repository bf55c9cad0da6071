"""`optdsl format`."""

__lazy_modules__ = ["optdsl.editor.formatter.files", "optdsl.editor.rule_files"]

import sys
from pathlib import Path
from typing import Annotated

import typer

from optdsl.cli import output
from optdsl.cli.output_files import replace_file
from optdsl.diagnostics.errors import Error
from optdsl.editor.formatter.files import format_source
from optdsl.editor.rule_files import find_rule_files, read_rule_file
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.syntax.source_files import decode_source

_STDIN = "-"


def run_format(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="Rule files, directories to search for *.opt, or - for standard input.",
        ),
    ],
    is_check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and fail if a file would change.")
    ] = False,
) -> None:
    """Rewrite rule files in the standard layout."""
    has_failed = False
    for argument in arguments:
        is_directory = argument != _STDIN and Path(argument).is_dir()
        for name in map(str, find_rule_files(Path(argument))) if is_directory else [argument]:
            try:
                is_changed = _format_file(name, is_check)
            except Error as error:
                output.print_error(error)
                has_failed = True
                continue
            has_failed |= is_changed and is_check
            if is_changed and (is_check or name != _STDIN):
                output.print_line(f"{name}: {'is not formatted' if is_check else 'formatted'}")
    raise typer.Exit(int(has_failed))


def _format_file(name: str, is_check: bool) -> bool:
    """Return whether the formatted content differs."""
    if name == _STDIN:
        content = sys.stdin.buffer.read(limits.MAX_SOURCE_BYTES + 1)
    else:
        content = read_rule_file(Path(name))
    collector = DiagnosticCollector()
    collector.add_source_bytes(len(content), name)
    source = decode_source("<stdin>" if name == _STDIN else name, content, collector)
    collector.raise_errors()
    assert source
    text = format_source(source)
    is_changed = text.encode() != content
    if name == _STDIN and not is_check:
        output.write_text(text)
    elif is_changed and not is_check:
        replace_file(Path(name), text.encode())
    return is_changed

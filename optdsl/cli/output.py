"""Terminal output. All commands print through this module, so no text is parsed as markup."""

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TextIO

from pygments.lexer import Lexer
from rich.cells import cell_len
from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.errors import Error, RuleError
from optdsl.diagnostics.render import escape_unprintable, render_diagnostics

# A pipe has no width, and its reader expects one line per row.
_PIPE_WIDTH = 10_000
_MIN_COLUMN_WIDTH = 10


def supports_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def create_console(stream: TextIO | None = None) -> Console:
    stream = stream or sys.stdout
    return Console(
        file=stream,
        force_terminal=stream.isatty(),
        color_system="standard" if supports_color(stream) else None,
        width=None if stream.isatty() else _PIPE_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def escape_control_characters(text: str) -> str:
    """Escape everything that a terminal would interpret, except newlines."""
    return "\n".join(map(escape_unprintable, text.split("\n")))


def print_line(*parts: str | tuple[str, str], stream: TextIO | None = None) -> None:
    """Print plain strings and (text, style) pairs as one line."""
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    line = Text.assemble(*((escape_control_characters(text), style) for text, style in pairs))
    create_console(stream).print(line, soft_wrap=True)


def print_columns(rows: Iterable[tuple[str, str | Text]], style: str = "bold") -> None:
    """Print (label, text) rows in two columns. The text wraps, and the labels have `style`."""
    console = create_console()
    escaped_rows = [(escape_control_characters(label), text) for label, text in rows]
    indent = 2 + max((cell_len(label) for label, _ in escaped_rows), default=0)
    width = max(console.width - indent, _MIN_COLUMN_WIDTH)
    for label, text in escaped_rows:
        cell = text if isinstance(text, Text) else Text(escape_control_characters(text))
        prefix = Text.assemble((label, style), " " * (indent - cell_len(label)))
        # Wrapping is slow, and most rows fit.
        fits = cell.cell_len <= width and "\n" not in cell.plain
        for part in [cell] if fits else cell.wrap(console, width, overflow="fold"):
            line = prefix + part
            line.rstrip()
            console.print(line, soft_wrap=True)
            prefix = Text(" " * indent)


def print_table(
    rows: Sequence[Sequence[str]], right_aligned: Collection[int] = (), indent: str = ""
) -> None:
    """Print rows without wrapping. The first is the header; `right_aligned` has column indices."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for index, text in enumerate(row):
            padding = " " * (widths[index] - cell_len(text))
            cells.append(padding + text if index in right_aligned else text + padding)
        print_line((indent + "  ".join(cells).rstrip(), "bold" if row is rows[0] else ""))


def write_text(text: str, language: str | Lexer | None = None) -> None:
    """Write the exact UTF-8 bytes to a pipe or file; highlight or escape `text` on a terminal."""
    if language and supports_color(sys.stdout):
        highlighted = Syntax(text, language, theme="ansi_dark").highlight(text)
        create_console().print(highlighted, soft_wrap=True, end="")
    elif sys.stdout.isatty():
        sys.stdout.write(escape_control_characters(text))
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def print_diagnostics(diagnostics: Iterable[Diagnostic], stream: TextIO) -> None:
    if text := render_diagnostics(diagnostics, supports_color(stream)):
        print(text, end="\n\n", file=stream, flush=True)


def print_warning(message: str) -> None:
    print_line(("warning", "bold yellow"), f": {message}", stream=sys.stderr)


def print_error(error: Error) -> None:
    if isinstance(error, RuleError):
        print_diagnostics(error.diagnostics, sys.stderr)
    else:
        print_line(("error", "bold red"), f": {error}", stream=sys.stderr)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

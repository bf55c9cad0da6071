"""Renders diagnostics as text, with source snippets and optional ANSI colours."""

import unicodedata
from collections.abc import Iterable

from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.source import Span

_MAX_LINE_CHARACTERS = 120
_CONTEXT_CHARACTERS = 40
_MAX_SPAN_LINES = 4
_ANSI_STYLES = {"error": "1;31", "warning": "1;33", "note": "1;36", "frame": "1;34", "message": "1"}


def render_diagnostics(diagnostics: Iterable[Diagnostic], colour: bool = False) -> str:
    """Render each diagnostic with its snippet, fix and notes, separated by blank lines."""
    return "\n\n".join(
        _DiagnosticRenderer(diagnostic, colour).render_text() for diagnostic in diagnostics
    )


def escape_unprintable(text: str) -> str:
    """Escape control and invisible characters, which a terminal would interpret or hide."""
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character == "\t":
        return "    "
    if character.isprintable():
        return character
    return " " if unicodedata.category(character) == "Zs" else ascii(character)[1:-1]


def _measure_display_width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in escape_unprintable(text)
        if unicodedata.category(character) not in ("Mn", "Me")
    )


class _DiagnosticRenderer:
    def __init__(self, diagnostic: Diagnostic, colour: bool) -> None:
        self.diagnostic = diagnostic
        self.colour = colour
        spans = [diagnostic.span, *(note.span for note in diagnostic.notes)]
        self.gutter_width = len(str(max(span.line + span.text.count("\n") for span in spans)))

    def render_text(self) -> str:
        diagnostic = self.diagnostic
        severity = "error" if diagnostic.is_error else "warning"
        title = self._apply_style(f"{severity}[{diagnostic.code}]", severity)
        lines = [
            title + self._apply_style(f": {escape_unprintable(diagnostic.message)}", "message")
        ]
        lines += self._render_snippet(diagnostic.span, "^", severity)
        if diagnostic.fix:
            lines.append(
                f"{self._apply_style('help', 'note')}: {escape_unprintable(diagnostic.fix)}"
            )
        for note in diagnostic.notes:
            lines.append(f"{self._apply_style('note', 'note')}: {escape_unprintable(note.message)}")
            lines += self._render_snippet(note.span, "-", "note")
        return "\n".join(lines)

    def _apply_style(self, text: str, style: str) -> str:
        return f"\x1b[{_ANSI_STYLES[style]}m{text}\x1b[0m" if self.colour else text

    def _render_gutter(self, label: object = "") -> str:
        return self._apply_style(f"{label:>{self.gutter_width}} |", "frame")

    def _render_snippet(self, span: Span, marker: str, style: str) -> list[str]:
        arrow = self._apply_style("-->", "frame")
        lines = [" " * self.gutter_width + f"{arrow} {escape_unprintable(str(span))}"]
        if not span.source.text:
            return lines
        lines.append(self._render_gutter())
        parts, first_line = _split_span_by_line(span), span.line
        for index, part in enumerate(parts):
            if len(parts) > _MAX_SPAN_LINES and 1 < index < len(parts) - 1:
                if index == 2:
                    lines.append(self._apply_style("...", "frame"))
                continue
            before, marked, after = _truncate_line(*part)
            carets = self._apply_style(marker * max(_measure_display_width(marked), 1), style)
            escaped_line = escape_unprintable(before + marked + after)
            lines.append(f"{self._render_gutter(first_line + index)} {escaped_line}".rstrip())
            if marked or len(parts) == 1:
                lines.append(
                    f"{self._render_gutter()} {' ' * _measure_display_width(before)}{carets}"
                )
        return lines


def _split_span_by_line(span: Span) -> list[tuple[str, str, str]]:
    """Return the text before, inside and after `span` for each line that it covers."""
    text, marked = span.source.text, span.text.rstrip("\n")
    first_line, *other_lines = marked.split("\n")
    parts = [(text[span.start - span.column + 1 : span.start], first_line, "")]
    parts += [(line[: len(line) - len(line.lstrip())], line.lstrip(), "") for line in other_lines]
    parts[-1] = (*parts[-1][:2], text[span.start + len(marked) :].partition("\n")[0])
    return parts


def _truncate_line(before: str, marked: str, after: str) -> tuple[str, str, str]:
    """Truncate a long line to the context around the marked text."""
    if len(before) + len(marked) + len(after) <= _MAX_LINE_CHARACTERS:
        return before, marked, after
    if len(before) > _CONTEXT_CHARACTERS:
        before = "..." + before[-_CONTEXT_CHARACTERS:]
    remaining_width = _MAX_LINE_CHARACTERS - len(before)
    if len(marked) > remaining_width:
        return before, marked[:remaining_width], "..."
    remaining_width -= len(marked)
    return before, marked, after[:remaining_width] + ("..." if len(after) > remaining_width else "")

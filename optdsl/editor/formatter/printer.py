"""Prints a layout tree. Each line takes as many of a sequence's parts as fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rich.cells import cell_len

from optdsl.frontend.syntax.comments import Comment

LINE_WIDTH = 100
INDENT_WIDTH = 4
_FORCED_BREAK_WIDTH = LINE_WIDTH + 1
"""The width of a comment, so that no node which contains one fits on a line."""


@dataclass(frozen=True)
class Text:
    text: str

    @property
    def width(self) -> int:
        return cell_len(self.text.partition("\n")[0])


@dataclass(frozen=True)
class Break:
    """A position where a line may end. It must end there if there are `comments`."""

    comments: Sequence[Comment] = ()

    @property
    def width(self) -> int:
        return _FORCED_BREAK_WIDTH if self.comments else 1


@dataclass(frozen=True)
class Concatenation:
    parts: Sequence[Node]

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts)


@dataclass(frozen=True)
class Fill:
    """Parts whose continuation lines align with the first. The first `Break` is not printed."""

    parts: Sequence[tuple[Break, Node]]

    @cached_property
    def width(self) -> int:
        return sum(separator.width + part.width for separator, part in self.parts) - 1


@dataclass(frozen=True)
class Brackets:
    opener: str
    content: Node
    closer: str
    leading_comments: Sequence[Comment] = ()
    trailing_comments: Sequence[Comment] = ()

    @property
    def has_comments(self) -> bool:
        return bool(self.leading_comments or self.trailing_comments)

    @cached_property
    def width(self) -> int:
        return 2 + self.content.width + _FORCED_BREAK_WIDTH * self.has_comments


type Node = Text | Concatenation | Fill | Brackets


def print_best_layout(candidates: Sequence[Node], indent: int) -> str:
    """Print the first of `candidates` with the least overflow and then the fewest lines."""
    printers = []
    for uses_hanging_indent in (False, True):
        for candidate in candidates:
            printer = _Printer(indent, uses_hanging_indent)
            printer.print_node(candidate, 0)
            if printer.cost == (0, 1):
                return printer.text
            printers.append(printer)
    return min(printers, key=lambda printer: printer.cost).text


class _Printer:
    """With `uses_hanging_indent`, the content of long brackets starts on a new line."""

    def __init__(self, indent: int, uses_hanging_indent: bool) -> None:
        self.uses_hanging_indent = uses_hanging_indent
        self.parts = [" " * indent]
        self.indent = self.column = indent
        self.overflow = 0
        self.line_count = 1

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def cost(self) -> tuple[int, int]:
        return self.overflow + max(self.column - LINE_WIDTH, 0), self.line_count

    def print_node(self, node: Node, suffix_width: int) -> None:
        """`suffix_width` is that of the text between `node` and the next possible line break."""
        match node:
            case Text():
                self._write_text(node.text)
            case Concatenation():
                remaining_width = node.width + suffix_width
                for part in node.parts:
                    remaining_width -= part.width
                    # A suffix that is longer than a line cannot fit, however `part` is wrapped.
                    self.print_node(part, remaining_width * (remaining_width < LINE_WIDTH))
            case Fill():
                self._print_fill(node, suffix_width)
            case Brackets():
                self._print_brackets(node, suffix_width)

    def _print_fill(self, node: Fill, suffix_width: int) -> None:
        start_column, previous_line = self.column, self.line_count
        for index, (separator, part) in enumerate(node.parts):
            part_suffix_width = suffix_width if index == len(node.parts) - 1 else 0
            fits = self.column + separator.width + part.width + part_suffix_width <= LINE_WIDTH
            if index and fits and previous_line == self.line_count:
                self._write_text(" ")
            elif index:
                self._start_line(start_column, separator.comments)
            previous_line = self.line_count
            self.print_node(part, part_suffix_width)

    def _print_brackets(self, node: Brackets, suffix_width: int) -> None:
        fits = not node.content.width or self.column + node.width + suffix_width <= LINE_WIDTH
        self._write_text(node.opener)
        if node.has_comments or (self.uses_hanging_indent and not fits):
            indent = self.indent
            if node.content.width:
                self._start_line(indent + INDENT_WIDTH, node.leading_comments)
                self.print_node(node.content, 0)
            self._start_line(indent, node.trailing_comments, INDENT_WIDTH)
        else:
            self.print_node(node.content, suffix_width + 1)
        self._write_text(node.closer)

    def _write_text(self, text: str) -> None:
        self.parts.append(text)
        _, newline, last_line = text.rpartition("\n")
        self.column = cell_len(last_line) + (0 if newline else self.column)

    def _start_line(
        self, indent: int, comments: Sequence[Comment], extra_comment_indent: int = 0
    ) -> None:
        for index, comment in enumerate(comments):
            is_trailing = comment.is_trailing and index == 0
            prefix = "  " if is_trailing else "\n" + " " * (indent + extra_comment_indent)
            self.parts.append(prefix + comment.text)
        self.overflow, _ = self.cost
        self.parts.append("\n" + " " * indent)
        self.indent = self.column = indent
        self.line_count += 1

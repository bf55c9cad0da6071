"""Formats a rule file: its indentation, blank lines, comments and docstrings."""

import functools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optdsl.diagnostics.source import Source, Span
from optdsl.editor.formatter.printer import INDENT_WIDTH
from optdsl.editor.formatter.statements import Element, format_statement, nest_tokens
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.comments import Comment, attach_comments, find_comments
from optdsl.frontend.syntax.indentation import LogicalLine, split_logical_lines
from optdsl.frontend.syntax.parser import list_tokens, parse_source
from optdsl.frontend.syntax.syntax_errors import ASCII_OPERATORS
from optdsl.frontend.syntax.walk import strip_spans

_OPERATOR_TRANSLATION = str.maketrans(ASCII_OPERATORS)


class _Entry(NamedTuple):
    """A formatted statement, block header or comment line."""

    text: str
    depth: int
    follows_blank_line: bool
    first_word: str
    opens_block: bool = False


def format_source(*parts: Source) -> str:
    """Return the formatted text, which has the same syntax tree. Raises `RuleError`.

    A file may be split into `parts` at the lines that start a `use` or a declaration. The result is
    the same, and that of each part is cached.
    """
    entries: list[_Entry] = []
    follows_blank_line = False
    for part in parts:
        if part_entries := _format_part(part):
            first, *rest = part_entries
            entries += [first._replace(follows_blank_line=follows_blank_line), *rest]
        follows_blank_line = _follows_blank_line(Span(part, len(part.text), len(part.text)))
    return _join_entries(entries)


@functools.lru_cache(maxsize=256)
def _format_part(source: Source) -> Sequence[_Entry]:
    source = _replace_unicode_operators(source)
    file = parse_source(source)
    entries = list(_format_entries(source))
    formatted = Source(source.name, _join_entries(entries))
    is_unchanged = formatted.text == source.text.rstrip("\n") + "\n"
    if not is_unchanged and _strip_layout(parse_source(formatted)) != _strip_layout(file):
        raise AssertionError(f"formatting would change the syntax tree of {source.name}")
    return entries


def _join_entries(entries: Sequence[_Entry]) -> str:
    return "".join(
        "\n" * (index > 0 and _needs_blank_line(entries[index - 1], entry)) + f"{entry.text}\n"
        for index, entry in enumerate(entries)
    )


def _replace_unicode_operators(source: Source) -> Source:
    """Replace operators such as `≤`, which are syntax errors, outside strings and comments."""
    if source.text.translate(_OPERATOR_TRANSLATION) == source.text:
        return source
    parts, offset = [], 0
    for token in list_tokens(source, DiagnosticCollector()):
        if token.type == "INVALID":
            parts.append(source.text[offset : token.span.start])
            parts.append(token.text.translate(_OPERATOR_TRANSLATION))
            offset = token.span.end
    return Source(source.name, "".join(parts) + source.text[offset:])


def _strip_layout(file: syntax.File) -> object:
    return strip_spans(file), [(declaration.doc or "").split() for declaration in file.declarations]


def _needs_blank_line(previous: _Entry, entry: _Entry) -> bool:
    if entry.depth == 0 and previous.depth > 0:
        return True
    if previous.first_word == "use" and entry.first_word in syntax.DECLARATION_KINDS:
        return True
    return entry.follows_blank_line and not previous.opens_block


def _format_entries(source: Source) -> Iterator[_Entry]:
    collector = DiagnosticCollector()
    lines, _ = split_logical_lines(list_tokens(source, collector), collector)
    block_columns: list[int] = []
    offset = 0
    for line in lines:
        depth = max(len(block_columns) - 1, 0)
        depth += sum(1 if token.type == "INDENT" else -1 for token in line.indent_tokens)
        gap = Span(source, offset, line.tokens[0].span.start)
        yield from _format_comments(find_comments(gap), block_columns, depth)
        yield from _format_line(line, depth)
        block_columns[depth:] = [len(line.indent.expandtabs())]
        offset = line.tokens[-1].span.end
    gap = Span(source, offset, len(source.text))
    yield from _format_comments(find_comments(gap), block_columns, 0)


def _format_comments(
    comments: Sequence[Comment], block_columns: Sequence[int], next_depth: int
) -> Iterator[_Entry]:
    """Indent each comment like the next statement, unless it is aligned with a block that ends."""
    depth = len(block_columns) - 1
    for comment in comments:
        span = comment.span
        column = len(span.source.text[span.start - span.column + 1 : span.start].expandtabs())
        while depth > next_depth and column < block_columns[depth]:
            depth -= 1
        depth = max(depth, next_depth)
        text = " " * (INDENT_WIDTH * depth) + comment.text
        yield _Entry(text, depth, _follows_blank_line(span), "#")


def _follows_blank_line(span: Span) -> bool:
    text, previous_end = span.source.text, span.start - span.column
    return previous_end >= 0 and not (
        text[text.rfind("\n", 0, previous_end) + 1 : previous_end].strip()
    )


def _format_line(line: LogicalLine, depth: int) -> Iterator[_Entry]:
    """Yield the line's statement. A block on the line of its header gets a line of its own."""
    *tokens, (comments, _) = attach_comments(line.tokens)
    suffix = "".join(f"  {comment.text}" for comment in comments)
    elements, follows_blank_line = nest_tokens(tokens), _follows_blank_line(line.tokens[0].span)
    colon_index = next((index for index, x in enumerate(elements[:-1]) if x.text == ":"), None)
    if colon_index is not None:
        header = format_statement(elements[: colon_index + 1], INDENT_WIDTH * depth)
        yield _Entry(header, depth, follows_blank_line, line.first_word, opens_block=True)
        elements, depth = elements[colon_index + 1 :], depth + 1
    format_elements = _format_docstring if elements[0].type == "STRING" else format_statement
    text = format_elements(elements, INDENT_WIDTH * depth) + suffix
    yield _Entry(text, depth, follows_blank_line, elements[0].text, line.opens_block)


def _format_docstring(elements: list[Element], indent: int) -> str:
    text, margin = elements[0].text, " " * indent
    first_line, newline, rest = text.partition("\n")
    # With these escapes, the lines of the value differ from those of the source.
    if not newline or re.search(r"\\[nt\n]", text):
        return margin + text
    # `textwrap.indent` would also indent after a form feed or U+2028.
    content = re.sub(r"(?m)^(?=.)", margin, textwrap.dedent(rest[:-3].expandtabs()))
    closing_margin = "" if content.rpartition("\n")[2] else margin
    return f"{margin}{first_line}\n{content}{closing_margin}{rest[-3:]}"

"""Finds the comments of a source, which the tokenizer and the syntax tree omit."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optdsl.diagnostics.source import Span
from optdsl.frontend.syntax.tokenizer import Token

_COMMENT = re.compile(r"#[^\n]*")


class Comment(NamedTuple):
    span: Span
    is_trailing: bool
    """Whether a token precedes it on its line."""

    @property
    def text(self) -> str:
        """Includes the `#`."""
        return self.span.text.rstrip()


def attach_comments(tokens: Sequence[Token]) -> Iterator[tuple[list[Comment], Token]]:
    """Pair each of the consecutive `tokens` with the comments between it and the previous one."""
    offset = tokens[0].span.start
    for token in tokens:
        yield find_comments(Span(token.span.source, offset, token.span.start)), token
        offset = token.span.end


def find_comments(gap: Span) -> list[Comment]:
    """Return the comments in `gap`, which starts at offset 0 or at the end of a token."""
    text, comments = gap.source.text, []
    for match in _COMMENT.finditer(text, gap.start, gap.end):
        line_start = text.rfind("\n", 0, match.start()) + 1
        comments.append(Comment(Span(gap.source, *match.span()), line_start < gap.start))
    return comments

"""Attaches the comments of a rule's source, which the parser drops, to its statements."""

import bisect
import functools
from itertools import pairwise

from optdsl.diagnostics.source import Source, Span
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.frontend.syntax.comments import find_comments
from optdsl.frontend.syntax.tokenizer import tokenize_source
from optdsl.inspection.torch_export.code import escape_text


def assign_comments(declaration: syntax.Declaration) -> dict[int, list[str]]:
    """Return the comments above and beside each statement and `declaration`, by its offset."""
    source = declaration.span.source
    offsets, comments = _list_comments(source)
    statements = (x for x in walk.iter_nodes(declaration) if isinstance(x, syntax.Statement))
    # Only the comment lines directly above a declaration belong to it.
    start = source.text.rfind("\n", 0, declaration.span.start) + 1
    while start and source.text[(above := source.text.rfind("\n", 0, start - 1) + 1)] == "#":
        start = above
    attached = {}
    for node in (declaration, *statements):
        end = source.text.find("\n", node.span.end) % (len(source.text) + 1)
        first, last = bisect.bisect_left(offsets, start), bisect.bisect_left(offsets, end)
        attached[node.span.start], start = comments[first:last], end
    return attached


@functools.lru_cache(maxsize=16)
def _list_comments(source: Source) -> tuple[list[int], list[str]]:
    """Return the offset and the text of each comment."""
    spans = [
        Span(source, 0, 0),
        *(x.span for x in tokenize_source(source, {}, DiagnosticCollector())),
    ]
    gaps = (Span(source, before.end, after.start) for before, after in pairwise(spans))
    comments = [comment for gap in gaps for comment in find_comments(gap)]
    return [x.span.start for x in comments], [escape_text(x.text) for x in comments]

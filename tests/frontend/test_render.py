"""Caret alignment, truncation and colours of rendered diagnostics."""

import re

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic, Note
from optdsl.diagnostics.render import render_diagnostics
from optdsl.diagnostics.source import Source, Span
from tests.golden import GoldenCheck


def make_marked_span(text: str) -> Span:
    """Return the span between the markers « and »."""
    source = Source("rule.opt", text.replace("«", "").replace("»", ""))
    return Span(source, text.index("«"), text.index("»") - 1)


DIAGNOSTICS = [
    *(
        Diagnostic(Code.SYNTAX, message, make_marked_span(text))
        for message, text in {
            "tabs": "\tx =\t«here»",
            "wide and combining characters": "学习率 = m\u0302 + «名前» + 1",
            "control characters \x1b[2J": "\x1b[31m\u202e «here»\x07",
            "the end of the text": "x =«»",
            "a long line": "a + " * 200 + "«here»" + " + b" * 200,
            "a long span": "x = «" + "a + " * 200 + "b»",
            "two lines": "x = «f(a,\n      b)» + 1\n",
            "many lines": "\n" * 6 + "x = «f(\n" + "    a,\n" * 9 + ")»\n",
        }.items()
    ),
    Diagnostic(
        Code.UNUSED_VALUE,
        "a fix and a note",
        make_marked_span("«x»"),
        "a fix",
        (Note("a note", make_marked_span("«y»")),),
    ),
]


def test_snippets_match_snapshot(golden: GoldenCheck) -> None:
    golden("diagnostics/snippets.txt", render_diagnostics(DIAGNOSTICS) + "\n")


def test_colour_only_adds_escapes() -> None:
    coloured = render_diagnostics(DIAGNOSTICS, colour=True)
    assert coloured.startswith("\x1b[1;31merror[E001]")
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured) == render_diagnostics(DIAGNOSTICS)

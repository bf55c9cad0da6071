"""Splits rule source into tokens.

Unrecognized text becomes an INVALID token, which `syntax_errors` turns into a diagnostic.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from optdsl.diagnostics.source import Source, Span
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector

SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_SUBSCRIPT_DIGITS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
# Text pasted from papers and web pages contains no-break and thin spaces; treat them as spaces.
SPACES = " \t\f\xa0\u2002\u2003\u2009\u200a\u202f\u3000"

_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
# The quantifiers are possessive, so no input causes backtracking.
_TOKEN = re.compile(
    rf"""
    [{SPACES}]*+ (?:\#[^\n]*+)?
    (?: (?P<NEWLINE> \n | \Z )
      | (?P<NUMBER> (?: {_DIGITS} (?:\.(?!T)(?:{_DIGITS})?)? | \.{_DIGITS} )
                    (?:[eE][-+]?{_DIGITS})? )
      | (?P<STRING> (?P<long>"{{3}}|'{{3}}) (?:\\.|(?!(?P=long)).)*+ (?P=long)
                  | (?!"{{3}}) "(?:\\[^\n]|[^"\\\n])*+" | (?!'{{3}}) '(?:\\[^\n]|[^'\\\n])*+' )
      | (?P<INVALID> (?:"{{3}}|'{{3}}).* | ["'][^\n]* | && | \|\| | // | \*\*= | [%@^]= )
      | (?P<symbol> \|> | \*\* | [-+*/<>=!]= | \.T\b | \.\.\. | (?![A-Za-z_])[\x00-\x7f] )
      | (?P<word> (?:\w|[^\x00-\x7f\s])++ | . )
    )""",
    re.VERBOSE | re.DOTALL,
)
PYTHON_MODULES = ("np", "numpy", "mx", "torch", "jnp", "math", "std")
SHAPE_ATTRIBUTES = ("shape", "size", "ndim", "numel", "dim")
_CONTEXTUAL_KEYWORDS = {"for": "NAME", "metric": "NAME", "global": "STATE"}
"""Each is a keyword only at the start of a statement, before a token of the given type."""


class Token(NamedTuple):
    type: str
    """The grammar's name for the terminal, or INVALID."""
    text: str
    span: Span


def tokenize_source(
    source: Source, terminals: Mapping[str, str], collector: DiagnosticCollector
) -> Iterator[Token]:
    """Yield the tokens of each non-blank line, followed by a NEWLINE.

    `terminals` maps the text of each keyword and operator to its name in the grammar.
    """
    tokens = list(_scan_tokens(source, terminals, collector))
    for index, token in enumerate(tokens):
        if next_type := _CONTEXTUAL_KEYWORDS.get(token.text):
            # At index 0, the preceding token wraps around to the final NEWLINE.
            starts_statement = tokens[index - 1].type in ("NEWLINE", "COLON")
            if not starts_statement or tokens[index + 1].type != next_type:
                token = token._replace(type="NAME")
        elif token.text == "." and not _is_argument_access(tokens, index):
            token = token._replace(type="INVALID")
        yield token


def _is_argument_access(tokens: list[Token], index: int) -> bool:
    """Whether the dot at `index` can be that of `inner.lr`. Other dots get specific diagnostics."""
    owner, name = tokens[index - 1], tokens[index + 1]
    return (
        all(word.type == "NAME" or word.text in _CONTEXTUAL_KEYWORDS for word in (owner, name))
        and owner.text not in ("self", "param", "grad", *PYTHON_MODULES)
        and name.text not in SHAPE_ATTRIBUTES
        and tokens[index + 2].text not in ("(", ".")
    )


def _scan_tokens(
    source: Source, terminals: Mapping[str, str], collector: DiagnosticCollector
) -> Iterator[Token]:
    is_line_blank = True
    for match in _TOKEN.finditer(source.text):
        group = match.lastgroup or "INVALID"
        if is_line_blank and group == "NEWLINE":
            continue
        is_line_blank = group == "NEWLINE"
        text, span = match[group], Span(source, *match.span(group))
        collector.add_tokens(1, span)
        if group == "word":
            yield _make_word_token(text, span, terminals, collector)
        elif group == "symbol":
            yield Token(terminals.get(text, "INVALID"), text, span)
        else:
            yield Token(group, text, span)


def is_valid_name(text: str) -> bool:
    """Whether `text` is a Python identifier, in which digits may also be subscripts."""
    # Validate before normalizing, as Python does: NFKC would turn `g²` into the name `g2`.
    return text.translate(_SUBSCRIPT_DIGITS).isidentifier() and "ᵀ" not in text


def _make_word_token(
    text: str, span: Span, terminals: Mapping[str, str], collector: DiagnosticCollector
) -> Token:
    if len(text) > limits.MAX_NAME_LENGTH:
        collector.raise_limit_error(
            f"this name is longer than {limits.MAX_NAME_LENGTH} characters", span
        )
    if not is_valid_name(text):
        return Token("INVALID", text, span)
    text = unicodedata.normalize("NFKC", text)
    return Token(terminals.get(text, "NAME"), text, span)

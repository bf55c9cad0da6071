"""A Pygments lexer for `.opt` files."""

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text

from optdsl.frontend.semantic import builtins
from optdsl.frontend.syntax.ast import DECLARATION_KINDS

STATEMENT_KEYWORDS = (
    "use",
    "state",
    "require",
    "input",
    "evaluate",
    "return",
    "if",
    "elif",
    "else",
    "repeat",
)
OPERATOR_KEYWORDS = ("and", "or", "not", "in")
BOOLEAN_KEYWORDS = ("true", "false")

# A name may contain combining marks, such as the circumflex of `x̂`, which `\w` does not match.
_NAME_CHARACTER = r"[\w\u0300-\u036f]"
_NAME = rf"[^\W\d]{_NAME_CHARACTER}*"
_NAME_END = rf"(?!{_NAME_CHARACTER})"
CONTEXTUAL_KEYWORDS = {
    "for": rf"{_NAME}[ \t]*(?:,|\bin\b)",
    "global": rf"state{_NAME_END}",
    "metric": rf"{_NAME}[ \t]*=(?!=)",
}
"""Each is a keyword only before text that matches its pattern."""


class OptdslLexer(RegexLexer):
    name = "optdsl"
    aliases = ["optdsl"]  # noqa: RUF012
    filenames = ["*.opt"]  # noqa: RUF012

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"\s+", Text.Whitespace),
            (r"#.*", Comment.Single),
            (r"(\"\"\"|''')(?:\\[\s\S]|[^\\])*?\1", String.Doc),
            (r"([\"'])(?:\\.|[^\\\n])*?\1", String),
            *((rf"(?<=\b{kind} ){_NAME}", Name.Function) for kind in DECLARATION_KINDS),
            (words(DECLARATION_KINDS + STATEMENT_KEYWORDS, suffix=_NAME_END), Keyword),
            (rf"like(?=[ \t]+param{_NAME_END})", Keyword),
            *((rf"{word}(?=[ \t]+{text})", Keyword) for word, text in CONTEXTUAL_KEYWORDS.items()),
            (words(OPERATOR_KEYWORDS, suffix=_NAME_END), Operator.Word),
            (words(BOOLEAN_KEYWORDS, suffix=_NAME_END), Keyword.Constant),
            (words(builtins.RESERVED, suffix=_NAME_END), Name.Builtin.Pseudo),
            (
                words(builtins.PARAMETER_ATTRIBUTES + builtins.CONSTANTS, suffix=_NAME_END),
                Name.Constant,
            ),
            (words(tuple(builtins.FUNCTIONS), suffix=r"(?=[ \t]*\()"), Name.Builtin),
            (_NAME, Name),
            (r"(?:\d[\d_]*(?:\.(?!T)[\d_]*)?|\.\d[\d_]*)(?:[eE][-+]?\d[\d_]*)?", Number),
            (r"\|>|\*\*|[-+*/<>=!]=|\.T\b|\.\.\.|[-+*/%@^<>=.]", Operator),
            (r"[()\[\],:]", Punctuation),
        ]
    }

import json
import re
from pathlib import Path

import pytest
from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, Error, Keyword, Name, Number, Operator, String

import optdsl
from optdsl.editor.pygments_lexer import (
    BOOLEAN_KEYWORDS,
    CONTEXTUAL_KEYWORDS,
    OPERATOR_KEYWORDS,
    STATEMENT_KEYWORDS,
    OptdslLexer,
)
from optdsl.frontend.semantic import builtins
from optdsl.frontend.syntax.ast import DECLARATION_KINDS

PACKAGE_DIRECTORY = Path(optdsl.__file__).parent
LARK_GRAMMAR = re.sub("//.*", "", (PACKAGE_DIRECTORY / "grammar" / "optdsl.lark").read_text())
KEYWORDS = set(re.findall(r'"([a-z]+)"', LARK_GRAMMAR))
TEXTMATE_GRAMMAR = json.loads(
    (PACKAGE_DIRECTORY.parent / "editors" / "vscode" / "optdsl.tmLanguage.json").read_text()
)


def lex_tokens(text):
    return [(kind, part) for kind, part in OptdslLexer().get_tokens(text) if part.strip()]


def get_textmate_words(*scopes):
    patterns = [
        pattern
        for pattern in TEXTMATE_GRAMMAR["patterns"]
        if pattern.get("name", "").startswith(scopes)
    ]
    alternations = (re.match(r"\\b\(\?:([\w|]+)\)", pattern["match"])[1] for pattern in patterns)
    return {word for words in alternations for word in words.split("|")}


def test_highlighter_keywords_match_grammar():
    scopes = ("storage.type", "keyword.control", "keyword.operator.word", "constant.language")
    assert get_textmate_words(*scopes) == KEYWORDS
    assert {
        *DECLARATION_KINDS,
        *STATEMENT_KEYWORDS,
        *CONTEXTUAL_KEYWORDS,
        *OPERATOR_KEYWORDS,
        *BOOLEAN_KEYWORDS,
    } == KEYWORDS


def test_highlighter_builtins_match_frontend():
    assert get_textmate_words("support.function") == set(builtins.FUNCTIONS)
    assert get_textmate_words("support.constant") == {
        *builtins.PARAMETER_ATTRIBUTES,
        *builtins.CONSTANTS,
    }
    assert get_textmate_words("variable.language") == set(builtins.RESERVED)
    assert {lex_tokens(f"{name}(x)")[0][0] for name in builtins.FUNCTIONS} == {Name.Builtin}


def test_grammar_operators_lex_as_single_tokens():
    pattern = next(
        entry["match"]
        for entry in TEXTMATE_GRAMMAR["patterns"]
        if entry.get("name") == "keyword.operator.optdsl"
    )
    for symbol in set(re.findall(r'"([^a-z"\s]+)"', LARK_GRAMMAR)) - set("()[],:"):
        assert lex_tokens(symbol) == [(Operator, symbol)]
        assert re.match(pattern, symbol)[0] == symbol


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("state", Keyword),
        ("stately", Name),
        ("floor", Name),
        ("x̂", Name),
        ("1_000.5e-3", Number),
        ('"a \\" # b"', String),
        ('"""a\n"b"\n"""', String.Doc),
        ("# if", Comment.Single),
    ],
)
def test_lexer_classifies_token(text, kind):
    assert lex_tokens(text) == [(kind, text)]


@pytest.mark.parametrize(
    ("text", "is_keyword"),
    [
        ("for x in values:", True),
        ("for a, b in pairs:", True),
        ("global state rate = lr", True),
        ("metric size = 1", True),
        ("for = 1", False),
        ("global + 1", False),
        ("metric if a == b else 0", False),
    ],
)
def test_contextual_keyword_depends_on_following_text(text, is_keyword):
    assert (lex_tokens(text)[0][0] is Keyword) == is_keyword
    patterns = [
        entry["match"]
        for entry in TEXTMATE_GRAMMAR["patterns"]
        if entry.get("name", "").startswith("keyword.control")
    ]
    assert any(re.match(pattern, text) for pattern in patterns) == is_keyword


def test_declared_name_lexes_as_function():
    assert lex_tokens("def sign(x)")[:2] == [(Keyword, "def"), (Name.Function, "sign")]


def test_library_lexes_without_errors():
    text = "".join(path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.rglob("*.opt"))
    assert [part for kind, part in lex_tokens(text) if kind is Error] == []


def test_pygments_finds_the_lexer():
    assert isinstance(get_lexer_for_filename("rule.opt"), OptdslLexer)

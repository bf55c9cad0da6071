"""Turns invalid and unexpected tokens into diagnostics with suggested fixes."""

import unicodedata
from collections.abc import Sequence, Set

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.source import Span
from optdsl.diagnostics.suggestions import suggest_idiom, suggest_multiplication, suggest_name
from optdsl.frontend.syntax.tokenizer import (
    PYTHON_MODULES,
    SHAPE_ATTRIBUTES,
    SUPERSCRIPTS,
    Token,
    is_valid_name,
)

LINE_CONTINUATION_FIX = "put the expression in parentheses: lines continue inside brackets"

ASCII_OPERATORS = {
    **dict.fromkeys("−–—‐‑", "-"),
    **dict.fromkeys("×·⋅∗⊙", "*"),
    **{"÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "←": "=", "ᵀ": ".T"},
}
_CONFUSABLE_CHARACTERS = {
    **ASCII_OPERATORS,
    **dict.fromkeys("“”„‘’", '"'),
    **{"∞": "inf", "√": "sqrt(...)"},
}
_OPERATOR_HINTS = {
    **dict.fromkeys(("&&", "&"), "write `and`"),
    **dict.fromkeys(("||", "|"), "write `or`"),
    **dict.fromkeys(("!", "~"), "write `not`"),
    **dict.fromkeys("{}", "a block starts with `:` and is indented"),
    **{f"{op}=": f"write `x = x {op} ...`" for op in ("%", "@", "^", "**")},
    "//": "write `floor(a / b)` to divide, or `#` to start a comment",
    ";": "put each statement on its own line",
    "?": "write `a if condition else b`",
    "\\": LINE_CONTINUATION_FIX,
}
_STATEMENT_HINTS = {
    "while": "the loops are `repeat N:` and `for x in values:`",
    "global": "write `global state name = value`",
    **dict.fromkeys(("assert", "raise"), 'write `require condition, "message"`'),
    **dict.fromkeys(("let", "var", "const"), "write `name = value`"),
    "pass": "remove it, or write `return` to end an update",
}
_STATEMENT_KEYWORDS = ("state", "require", "input", "evaluate", "return", "repeat", "elif", "else")
_PYTHON_SUBMODULES = ("linalg", "random")
_REDUCTION_METHODS = {"max": "amax", "min": "amin"}
_ASSIGNMENT_OPERATORS = ("=", "+=", "-=", "*=", "/=")
_OPERATORS = {*"+-*/%@^<>", "**", "<=", ">=", "==", "!=", ".T", "and", "or", "not", "in", "if"}


def diagnose_invalid_token(line: Sequence[Token], index: int) -> Diagnostic:
    """Build the diagnostic for the INVALID token `line[index]`."""
    text, span = line[index].text, line[index].span
    if text[0] in "\"'":
        quote = text[:3] if text[:3] == text[0] * 3 else text[0]
        return Diagnostic(
            Code.UNCLOSED, "this string is never closed", span, f"end it with {quote}"
        )
    if text == ".":
        return _diagnose_dot(line, index)
    if fix := _OPERATOR_HINTS.get(text):
        return Diagnostic(Code.SYNTAX, f"`{text}` is not part of the language", span, fix)
    return _diagnose_character(line[index])


def _diagnose_dot(line: Sequence[Token], index: int) -> Diagnostic:
    previous_token, next_token, fix = line[index - 1], line[index + 1], None
    if previous_token.text == "self":
        fix = f"write `{next_token.text}`, as an argument or a `state`"
    elif next_token.text in SHAPE_ATTRIBUTES:
        fix = "use `ndim`, `size`, `rows(x)` or `cols(x)`"
    elif next_token.text in _PYTHON_SUBMODULES:
        fix = f"call the function without `{previous_token.text}.{next_token.text}.`"
    elif idiom := suggest_idiom(next_token.text):
        fix = idiom
    elif next_token.type == "NAME" and previous_token.text in PYTHON_MODULES:
        fix = f"write `{next_token.text}` without `{previous_token.text}.`"
    elif next_token.type == "NAME":
        operand = previous_token.text if previous_token.type == "NAME" else "x"
        function = _REDUCTION_METHODS.get(next_token.text, next_token.text)
        fix = f"call it as a function: `{function}({operand})`"
    return Diagnostic(
        Code.SYNTAX, "`.` is only used in `.T` and in `inner.argument`", line[index].span, fix
    )


def _diagnose_character(token: Token) -> Diagnostic:
    text, span = token.text, token.span
    offset = next(index for index in range(len(text)) if not is_valid_name(text[: index + 1]))
    character = text[offset]
    name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
    fix = None
    if character in SUPERSCRIPTS:
        power = text[offset : len(text) - len(text[offset:].lstrip(SUPERSCRIPTS))]
        fix = f"write `{text[:offset]}^{unicodedata.normalize('NFKC', power).replace('−', '-')}`"
    elif character in _CONFUSABLE_CHARACTERS:
        fix = f"write `{_CONFUSABLE_CHARACTERS[character]}`"
    elif not character.isprintable():
        fix = "delete it"
    elif (
        normalized := unicodedata.normalize("NFKC", character)
    ) != character and normalized.isascii():
        fix = f"write `{normalized}`"
    description = f"`{character}` ({name})" if character.isprintable() else name
    character_span = Span(span.source, span.start + offset, span.start + offset + 1)
    return Diagnostic(
        Code.BAD_CHARACTER, f"unexpected character {description}", character_span, fix
    )


def diagnose_unexpected_token(line: Sequence[Token], index: int, expected: Set[str]) -> Diagnostic:
    """Build the diagnostic for `line[index]`. `expected` holds literals and token types."""
    token = line[index]
    if pipe_error := _diagnose_pipe(line, index, expected):
        return pipe_error
    if keyword := _find_keyword_used_as_name(line, index, expected):
        message = f"`{keyword.text}` is a keyword, so it cannot be a name"
        return Diagnostic(Code.RESERVED_NAME, message, keyword.span, "choose another name")
    first = line[0]
    if index == 1 and first.type == "NAME":
        fix = _STATEMENT_HINTS.get(first.text)
        if token.text not in _OPERATORS:
            fix = fix or suggest_name(first.text, _STATEMENT_KEYWORDS)
        if fix:
            return Diagnostic(Code.SYNTAX, f"`{first.text}` is not a statement", first.span, fix)
    actual = "the end of the line" if token.type == "NEWLINE" else f"`{token.text[:40]}`"
    message = f"expected {_describe_expected(expected, index)}, found {actual}"
    return Diagnostic(Code.SYNTAX, message, token.span, _suggest_fix(line, index, expected))


def _diagnose_pipe(line: Sequence[Token], index: int, expected: Set[str]) -> Diagnostic | None:
    token = line[index]
    if "|>" in (line[index - 1].text, line[index - 2].text) and expected <= {"NAME", "("}:
        name = line[index - 1].text if "(" in expected else "f"
        fix = f"write `|> {name}()`"
        return Diagnostic(Code.SYNTAX, "the right of `|>` must be a call", token.span, fix)
    if token.text == "|>" and "+" in expected and "NUMBER" not in expected:
        message = "the left of `|>` must be a name, a call or in parentheses"
        fix = "parenthesize the piped value: `(a * b) |> f()` or `a * (b |> f())`"
    elif token.text in _OPERATORS and _is_after_pipe(line, index):
        message = f"a pipe cannot be mixed with `{token.text}`"
        fix = "put the pipe in parentheses, as in `(a |> f()) * b`"
    else:
        return None
    return Diagnostic(Code.MIXED_PIPE, message, token.span, fix)


def _is_after_pipe(line: Sequence[Token], index: int) -> bool:
    depth = 0
    for earlier_index in range(index - 1, 1, -1):
        depth += (line[earlier_index].text == ")") - (line[earlier_index].text == "(")
        if depth == 0:
            return line[earlier_index].text == "(" and line[earlier_index - 2].text == "|>"
    return False


def _find_keyword_used_as_name(
    line: Sequence[Token], index: int, expected: Set[str]
) -> Token | None:
    def is_keyword(token: Token) -> bool:
        return token.type != "NAME" and token.text.isidentifier()

    token = line[index]
    if index == 1 and is_keyword(line[0]) and token.text in _ASSIGNMENT_OPERATORS:
        return line[0]
    if is_keyword(token) and "NAME" in expected:
        is_operator = token.text in ("if", "else", "and", "or", "not", "in")
        if not is_operator or line[index + 1].text in (*_ASSIGNMENT_OPERATORS, ",", ")"):
            return token
    return None


def _describe_expected(expected: Set[str], index: int) -> str:
    if index == 0:
        return "a statement"
    if "NUMBER" in expected:
        return "a value"
    if "+=" in expected:
        return "an assignment or a call"
    names = {"NAME": "a name", "STRING": "a string", "NEWLINE": "the end of the line"}
    if "+" in expected:
        terminators = [
            terminator for terminator in (":", "else", ")", "]") if terminator in expected
        ]
        return "an operator" + "".join(f" or `{terminator}`" for terminator in terminators[:1])
    if "return" in expected:
        return "a statement or the end of the line"
    return " or ".join(sorted(names.get(kind, f"`{kind}`") for kind in expected))


def _suggest_fix(line: Sequence[Token], index: int, expected: Set[str]) -> str | None:
    word, previous, token = line[0].text, line[index - 1], line[index]
    if previous.type == "NAME" and (fix := suggest_multiplication(previous.text)):
        return fix
    if token.type == "NEWLINE" and ":" in expected:
        return "add `:` at the end of the line"
    if token.text == "=" and previous.text in ("<", ">", "=="):
        return "the comparisons are `<`, `<=`, `>`, `>=`, `==` and `!=`"
    if token.text == "=" and "==" in expected:
        return "write `==` to compare; an assignment is a statement of its own"
    if word == "else" and token.text == "if":
        return "write `elif`"
    if word == "state" and index == 2:
        return f"give each state its own line and an initial value: `state {previous.text} = 0`"
    if token.text == "," and ")" in expected:
        return "write a list in square brackets: `[a, b]`"
    if token.text == "for" and "]" in expected:
        return "build the list in a `for` statement, with `values += [x]`"
    if word == "for" and "in" in expected:
        return "write `for x in values:`, or `for i in range(n):`"
    if word == "use":
        return 'write `use "other.opt"`'
    if index == 2 and expected == {"("}:
        return f"write `{previous.text}()` if it has no arguments"
    if token.text == ":" and ")" in expected and "+" not in expected:
        return "arguments have no types: write `name` or `name = default`"
    if token.type == "NEWLINE" and "NUMBER" in expected:
        return "to continue on the next line, put the expression in parentheses"
    if "+" in expected and (token.type in ("NAME", "NUMBER") or token.text == "("):
        is_in_brackets = "," in expected and "NEWLINE" not in expected
        return "add a `,` or an operator" if is_in_brackets else "write `*` to multiply"
    return None

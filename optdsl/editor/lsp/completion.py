"""Lists the names that can be typed at a position, also in a line that does not parse yet."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Source, Span
from optdsl.editor import pygments_lexer
from optdsl.editor.lsp.symbols import find_bindings, find_definition_at
from optdsl.editor.lsp.workspace import Analysis
from optdsl.editor.rule_files import RULE_SUFFIX
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic.builtins import CONSTANTS, FUNCTIONS
from optdsl.frontend.semantic.declaration_rules import DECLARATION_RULES
from optdsl.frontend.semantic.modules import Module, list_library_names
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.comments import find_comments
from optdsl.frontend.syntax.parser import list_tokens
from optdsl.frontend.syntax.tokenizer import Token

_USE_PATH = re.compile(r"""\s*use\s*["']([^"']*/)?([^"'/]*)""")
_BODY_KEYWORDS = (
    *(keyword for keyword in pygments_lexer.STATEMENT_KEYWORDS if keyword != "use"),
    *pygments_lexer.CONTEXTUAL_KEYWORDS,
    *pygments_lexer.OPERATOR_KEYWORDS,
    *pygments_lexer.BOOLEAN_KEYWORDS,
)


class Completion(NamedTuple):
    text: str
    kind: Literal["Property", "Variable", "Constant", "Function", "Keyword", "File", "Folder"]
    """A member of the protocol's `CompletionItemKind`."""
    detail: str | None = None
    replaced_length: int | None = None
    """The number of characters to replace before the cursor, if that is not the current word."""


def list_completions(analysis: Analysis, offset: int) -> list[Completion]:
    """Return the most specific completions first. The client filters them by the typed prefix."""
    if not (found := analysis.document.find_section(offset)):
        return []
    section, local_offset = found
    source = Source("", section.source.text[:local_offset])
    line = source.text.rpartition("\n")[2]
    if match := _USE_PATH.fullmatch(line):
        return _list_paths(analysis.document.path, match[1] or "", len(match[2]))
    try:
        tokens = [x for x in list_tokens(source, DiagnosticCollector()) if x.type != "NEWLINE"]
    except RuleError:
        return []
    gap = Span(source, tokens[-1].span.end if tokens else 0, local_offset)
    is_in_comment = any(comment.span.end == local_offset for comment in find_comments(gap))
    if is_in_comment or (tokens and not gap.text and tokens[-1].text[0] in "\"'"):
        return []
    if tokens and not gap.text and tokens[-1].text[0].isidentifier():
        tokens.pop()
    if not tokens or re.fullmatch(r"\w*", line.removeprefix(_get_margin(tokens[0])), re.ASCII):
        return [Completion(keyword, "Keyword") for keyword in (*syntax.DECLARATION_KINDS, "use")]
    if tokens[-1].text in (".", ".T"):
        return [Completion("T", "Property", "transpose")]
    definition, _ = find_definition_at(analysis, offset)
    declaration = definition.declaration if definition else None
    return [
        *_list_keyword_arguments(analysis.module, tokens),
        *_list_scope(analysis.module, declaration, local_offset),
    ]


def _get_margin(first_token: Token) -> str:
    span = first_token.span
    return span.source.text[span.start - span.column + 1 : span.start]


def _list_paths(document_path: Path, directory: str, prefix_length: int) -> list[Completion]:
    completions = []
    with suppress(OSError, ValueError):
        for path in sorted((document_path.parent / directory).iterdir()):
            if path.name.startswith(".") or path.resolve() == document_path:
                continue
            if path.is_dir():
                completions.append(Completion(f"{path.name}/", "Folder", None, prefix_length))
            elif path.suffix == RULE_SUFFIX:
                completions.append(Completion(path.name, "File", None, prefix_length))
    return completions


def _list_keyword_arguments(module: Module, tokens: Sequence[Token]) -> Iterator[Completion]:
    """At the start of an argument, yield the callee's arguments that the call has not bound."""
    calls: list[tuple[int, list[str | None]]] = []
    for index, token in enumerate(tokens):
        if token.text in ("(", "["):
            calls.append((index, [None] * (index > 1 and tokens[index - 2].text == "|>")))
        elif calls and token.text in (")", "]"):
            calls.pop()
        elif calls and token.text == ",":
            calls[-1][1].append(None)
        elif calls and token.text == "=":
            calls[-1][1].append(tokens[index - 1].text)
    if not calls or tokens[-1].text not in ("(", ","):
        return
    index, arguments = calls[-1]
    if index < 3 or tokens[index].text != "(":
        return
    keywords, name = set(filter(None, arguments)), tokens[index - 1].text
    positional_count = arguments.count(None) - len(keywords)
    if callee := module.resolve_name(name):
        parameters = callee.declaration.parameters[positional_count:]
        defaults = {x.name.text: x.default.span.text if x.default else None for x in parameters}
    elif (signature := FUNCTIONS.get(name)) and not signature.is_positional_only:
        names = (signature.required + signature.optional)[positional_count:]
        defaults = dict.fromkeys(names + signature.keywords)
    else:
        return
    for keyword, default in defaults.items():
        if keyword not in keywords:
            yield Completion(f"{keyword} = ", "Property", default)


def _list_scope(
    module: Module, declaration: syntax.Declaration | None, offset: int
) -> Iterator[Completion]:
    rules = DECLARATION_RULES[declaration.kind if declaration else "optimizer"]
    bindings = find_bindings(declaration) if declaration else {}
    for binding in reversed(bindings.values()):
        if binding.span.end < offset:
            yield Completion(binding.name.text, "Variable", binding.role)
    for name in (*rules.visible_names, *CONSTANTS):
        if name not in bindings:
            yield Completion(name, "Constant", "built-in")
    for name, definition in module.definitions.items():
        callee = definition.declaration
        if callee is not declaration and callee.kind in rules.callable_kinds:
            yield Completion(name, "Function", callee.kind)
    yield from (Completion(keyword, "Keyword") for keyword in _BODY_KEYWORDS)
    for detail, names in (("built-in", list(FUNCTIONS)), ("library", list_library_names())):
        yield from (Completion(x, "Function", detail) for x in names if x not in module.definitions)

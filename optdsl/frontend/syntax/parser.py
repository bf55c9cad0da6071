"""Parses rule source into a syntax tree, reporting at most one syntax error per line."""

import functools
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import cast

import lark
from lark.parsers.lalr_interactive_parser import InteractiveParser

from optdsl.cache import create_cache_directory, get_cache_directory
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.source import Source
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.builder import AstBuilder, AstBuildError
from optdsl.frontend.syntax.indentation import LogicalLine, split_logical_lines
from optdsl.frontend.syntax.syntax_errors import diagnose_unexpected_token
from optdsl.frontend.syntax.tokenizer import Token, tokenize_source
from optdsl.frontend.syntax.walk import find_node_deeper_than
from optdsl.grammar import GRAMMAR_PATH

_END_TOKEN = lark.Token("$END", "")


def parse_source(source: Source) -> syntax.File:
    """Return the syntax tree. Raises `RuleError` with one error for each invalid line."""
    collector = DiagnosticCollector()
    file = try_parse_source(collector, source)
    collector.raise_errors()
    assert file is not None
    return file


def try_parse_source(collector: DiagnosticCollector, source: Source) -> syntax.File | None:
    """Return the syntax tree, or None after adding the syntax errors to `collector`."""
    previous_error_count = len(collector.errors)
    lines, dedents = split_logical_lines(list_tokens(source, collector), collector)
    remaining_lines = iter(lines)
    if len(collector.errors) == previous_error_count:
        parser = _get_parser().parse_interactive(start="file")
        for line in remaining_lines:
            if error := _feed_line(parser, [*line.indent_tokens, *line.tokens], line):
                collector.add_diagnostic(error)
                break
        else:
            _feed_tokens(parser, dedents)
            return _check_nesting_depth(parser.feed_token(_END_TOKEN), collector)
    for line in remaining_lines:
        parser = _get_parser().parse_interactive(start="line")
        if not line.has_error and (error := _feed_line(parser, line.tokens, line)):
            collector.add_diagnostic(error)
    return None


def list_tokens(source: Source, collector: DiagnosticCollector) -> list[Token]:
    return list(tokenize_source(source, _get_terminals(), collector))


def _feed_tokens(parser: InteractiveParser, tokens: Iterable[Token]) -> None:
    for token in tokens:
        # The parser reads only a token's `type`, and passes the token to the builder unchanged.
        parser.feed_token(cast(lark.Token, token))


def _feed_line(
    parser: InteractiveParser, tokens: list[Token], line: LogicalLine
) -> Diagnostic | None:
    try:
        _feed_tokens(parser, tokens)
    except AstBuildError as error:
        return error.diagnostic
    except lark.UnexpectedToken as error:
        return _diagnose_line(line, cast(Token, error.token))
    return None


def _diagnose_line(line: LogicalLine, unexpected_token: Token) -> Diagnostic:
    index = next((index for index, token in enumerate(line.tokens) if token is unexpected_token), 0)
    return diagnose_unexpected_token(
        line.tokens, index, _compute_expected_tokens(line.tokens[:index])
    )


def _compute_expected_tokens(prefix: list[Token]) -> set[str]:
    """Return the literals and token types that can follow `prefix`, the start of a line.

    LALR merges states and reduces before it fails, so the set in its exception is inexact.
    """
    parser = _get_parser().parse_interactive(start="line")
    parser.parser_state.parse_conf.callbacks = {}
    _feed_tokens(parser, prefix)
    literals = {name: literal for literal, name in _get_terminals().items()}
    return {literals.get(name, name) for name in parser.accepts()}  # type: ignore[no-untyped-call]


def _check_nesting_depth(file: syntax.File, collector: DiagnosticCollector) -> syntax.File:
    for declaration in file.declarations:
        if node := find_node_deeper_than(declaration, limits.MAX_NESTING_DEPTH):
            message = f"blocks and expressions nest more than {limits.MAX_NESTING_DEPTH} deep"
            collector.raise_limit_error(
                message, node.span, "assign a subexpression to a name on an earlier line"
            )
    return file


@functools.cache
def _get_terminals() -> dict[str, str]:
    return {terminal.pattern.value: terminal.name for terminal in _get_parser().terminals}


@functools.cache
def _get_parser() -> lark.Lark:
    cache_path = get_cache_directory() / "grammar" / "tables"
    with suppress(OSError):
        create_cache_directory(cache_path.parent)
    # Lark recovers from a corrupt or read-only cache, but would log a traceback.
    lark.logger.setLevel(logging.CRITICAL)
    return lark.Lark(
        GRAMMAR_PATH.read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        start=["file", "line"],
        keep_all_tokens=True,
        transformer=AstBuilder(),
        cache=str(cache_path),
    )

"""Groups tokens into logical lines, each with its preceding INDENT or DEDENT tokens.

Bracket and indentation errors are reported here, so that the parser can check each line
independently.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Note
from optdsl.diagnostics.source import Span
from optdsl.diagnostics.suggestions import suggest_name
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.syntax.ast import DECLARATION_KINDS
from optdsl.frontend.syntax.syntax_errors import LINE_CONTINUATION_FIX, diagnose_invalid_token
from optdsl.frontend.syntax.tokenizer import SPACES, Token

_BLOCK_KEYWORDS = (*DECLARATION_KINDS, "if", "elif", "else", "repeat", "for")
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
_INFIX_OPERATORS = ("+", "-", "*", "/", "@", "^", "|>", "=", "and", "or")
_ALIGNMENT_FIX = "align it with the other statements of its block"
_SPACE_TRANSLATION = str.maketrans(dict.fromkeys(SPACES.replace("\t", ""), " "))


@dataclass
class LogicalLine:
    tokens: list[Token]
    """Ends with a NEWLINE."""
    indent: str
    has_error: bool = False
    """An error was reported for this line, which suppresses further ones."""
    indent_tokens: list[Token] = field(default_factory=list)

    @property
    def first_word(self) -> str:
        return self.tokens[0].text

    @property
    def opens_block(self) -> bool:
        return self.tokens[-2].text == ":"

    @property
    def can_open_block(self) -> bool:
        """Whether indented lines may follow without causing another error."""
        lacks_colon = self.first_word in _BLOCK_KEYWORDS and all(
            token.text != ":" for token in self.tokens
        )
        return self.opens_block or self.has_error or lacks_colon


def split_logical_lines(
    tokens: list[Token], collector: DiagnosticCollector
) -> tuple[list[LogicalLine], list[Token]]:
    """Return the lines, and the DEDENT tokens that close the blocks open at the end of the file."""
    lines = list(_join_lines(tokens, _match_brackets(tokens, collector), collector))
    for line in lines:
        invalid_index = next(
            (index for index, token in enumerate(line.tokens) if token.type == "INVALID"), None
        )
        if invalid_index is not None:
            collector.add_diagnostic(diagnose_invalid_token(line.tokens, invalid_index))
            line.has_error = True
    blocks = _BlockStack(collector, lines[0].indent if lines else "")
    for line in lines:
        blocks.add_line(line)
    return lines, blocks.close_blocks()


def _match_brackets(tokens: list[Token], collector: DiagnosticCollector) -> set[int]:
    """Report unmatched brackets, and return their offsets."""
    open_brackets: list[Token] = []
    unmatched = set()
    for token in tokens:
        if token.text in _CLOSING_BRACKETS:
            open_brackets.append(token)
        elif token.text in _CLOSING_BRACKETS.values():
            if not open_brackets:
                collector.add_error(Code.UNCLOSED, f"unmatched `{token.text}`", token.span)
                unmatched.add(token.span.start)
            elif _CLOSING_BRACKETS[(opener := open_brackets.pop()).text] != token.text:
                message = f"expected `{_CLOSING_BRACKETS[opener.text]}`, found `{token.text}`"
                note = Note("the bracket opens here", opener.span)
                collector.add_error(Code.UNCLOSED, message, token.span, None, note)
                unmatched |= {opener.span.start, token.span.start}
    # An unclosed string consumes the closing brackets after it, so only the string is reported.
    in_string = _find_offsets_before_unclosed_string(tokens)
    for token in open_brackets:
        if token.span.start not in in_string:
            fix = f"add the missing `{_CLOSING_BRACKETS[token.text]}`"
            collector.add_error(
                Code.UNCLOSED, f"this `{token.text}` is never closed", token.span, fix
            )
        unmatched.add(token.span.start)
    return unmatched


def _find_offsets_before_unclosed_string(tokens: list[Token]) -> set[int]:
    offsets: set[int] = set()
    line_offsets: list[int] = []
    for token in tokens:
        line_offsets.append(token.span.start)
        if token.type == "INVALID" and token.text[0] in "\"'":
            offsets.update(line_offsets)
        elif token.type == "NEWLINE":
            line_offsets.clear()
    return offsets


def _join_lines(
    tokens: list[Token], unmatched: set[int], collector: DiagnosticCollector
) -> Iterator[LogicalLine]:
    line, depth = None, 0
    for index, token in enumerate(tokens):
        line = line or LogicalLine([], _get_indent(token))
        if token.span.start in unmatched:
            line.has_error = True
        elif token.text in _CLOSING_BRACKETS:
            depth += 1
            if depth > limits.MAX_NESTING_DEPTH:
                collector.raise_limit_error(
                    f"brackets nest more than {limits.MAX_NESTING_DEPTH} deep", token.span
                )
        elif token.text in _CLOSING_BRACKETS.values():
            depth -= 1
        elif token.type == "NEWLINE" and index + 1 < len(tokens):
            # After an unclosed bracket, further-indented lines are probably continuation lines.
            is_continuation = line.has_error and len(_get_indent(tokens[index + 1])) > len(
                line.indent
            )
            if depth or is_continuation or line.tokens[-1].text == "\\":
                continue
        line.tokens.append(token)
        if token.type == "NEWLINE":
            yield line
            line = None


def _get_indent(first_token: Token) -> str:
    span = first_token.span
    return span.source.text[span.start - span.column + 1 : span.start].translate(_SPACE_TRANSLATION)


@dataclass
class _OpenBlock:
    indent: str
    header: LogicalLine | None
    last_line: LogicalLine | None = None


class _BlockStack:
    """The blocks that are open at the current line."""

    def __init__(self, collector: DiagnosticCollector, margin: str) -> None:
        self.collector = collector
        self.margin = margin
        """The indentation of the top level, which is not empty in a wholly indented paste."""
        self.open_blocks = [_OpenBlock(margin, None)]
        self.previous_line: LogicalLine | None = None
        self.is_recovering = False
        """After an indentation error, the nesting is unknown until the next declaration."""

    def add_line(self, line: LogicalLine) -> None:
        is_declaration = line.indent == self.margin and line.first_word in DECLARATION_KINDS
        if self.is_recovering and is_declaration:
            self.open_blocks = [_OpenBlock(self.margin, None)]
            self.previous_line, self.is_recovering = None, False
        if not self.is_recovering:
            self._apply_indent(line)
        if not self.is_recovering and not line.has_error:
            self._check_line_allowed(line, self.open_blocks[-1])
        self.previous_line = self.open_blocks[-1].last_line = line

    def close_blocks(self) -> list[Token]:
        if self.previous_line is None or self.is_recovering:
            return []
        self._check_not_empty()
        return [Token("DEDENT", "", self.previous_line.tokens[-1].span)] * (
            len(self.open_blocks) - 1
        )

    def _apply_indent(self, line: LogicalLine) -> None:
        span = line.tokens[0].span
        current_indent = self.open_blocks[-1].indent
        previous = self.previous_line
        if not (line.indent.startswith(current_indent) or current_indent.startswith(line.indent)):
            self._report_indentation_error(
                "this line mixes tabs and spaces with its block", span, "use only one kind"
            )
        elif len(line.indent) <= len(current_indent):
            self._check_not_empty()
            while max(len(line.indent), len(self.margin)) < len(self.open_blocks[-1].indent):
                self.open_blocks.pop()
                line.indent_tokens.append(Token("DEDENT", "", span))
            if line.indent != self.open_blocks[-1].indent and not self.is_recovering:
                self._report_indentation_error(
                    "this line's indentation matches no block above it", span, _ALIGNMENT_FIX
                )
        elif previous and previous.can_open_block:
            if len(self.open_blocks) > limits.MAX_NESTING_DEPTH:
                self.collector.raise_limit_error(
                    f"blocks nest more than {limits.MAX_NESTING_DEPTH} deep", span
                )
            self.open_blocks.append(_OpenBlock(line.indent, previous))
            line.indent_tokens.append(Token("INDENT", "", span))
        elif previous and (
            line.first_word in _INFIX_OPERATORS or previous.tokens[-2].text in _INFIX_OPERATORS
        ):
            self._report_indentation_error(
                "a statement cannot continue on the next line", span, LINE_CONTINUATION_FIX
            )
            line.has_error = previous.has_error = True
        else:
            self._report_indentation_error(
                "this line is indented, but no block starts above it", span, _ALIGNMENT_FIX
            )

    def _check_not_empty(self) -> None:
        header = self.previous_line
        if (
            header
            and header.opens_block
            and header.first_word in _BLOCK_KEYWORDS
            and not header.has_error
        ):
            message = f"expected an indented block after this `{header.first_word}`"
            self._report_indentation_error(
                message, header.tokens[0].span, "indent the lines that belong to it"
            )

    def _report_indentation_error(self, message: str, span: Span, fix: str) -> None:
        self.collector.add_error(Code.INDENTATION, message, span, fix)
        self.is_recovering = True

    def _check_line_allowed(self, line: LogicalLine, block: _OpenBlock) -> None:
        if error := _find_placement_error(line, block, len(self.open_blocks) - 1):
            self.collector.add_error(Code.SYNTAX, error[0], line.tokens[0].span, error[1])
            line.has_error = True


def _find_placement_error(
    line: LogicalLine, block: _OpenBlock, depth: int
) -> tuple[str, str] | None:
    """Return the message and the fix if this kind of line is not allowed in `block`."""
    word, (first, second) = line.first_word, line.tokens[:2]
    is_top_level_statement = word in DECLARATION_KINDS or word == "use"
    if depth == 0 and not is_top_level_statement:
        fix = "start with `optimizer`, `transform`, `def`, `initializer`, `schedule` or `use`"
        if word in ("import", "from"):
            fix = 'the standard library is always in scope; for a file, write `use "other.opt"`'
        elif first.type == "STRING":
            fix = "start a comment with `#`"
        elif first.type == second.type == "NAME":
            fix = suggest_name(word, DECLARATION_KINDS) or fix
        return "expected a declaration", fix
    if depth > 0 and is_top_level_statement and second.type in ("NAME", "STRING"):
        return f"`{word}` is not allowed inside a declaration", "move it to the top level"
    follows_if = block.last_line and (
        block.last_line.first_word in ("if", "elif") or block.last_line.has_error
    )
    if word in ("elif", "else") and not follows_if:
        return f"this `{word}` has no matching `if`", "align it with its `if`, before any `else`"
    is_docstring = depth == 1 and block.last_line is None
    if first.type == "STRING" and second.type == "NEWLINE" and not is_docstring:
        return "only the first line of a declaration may be a string", "start a comment with `#`"
    return None

"""Lays out the tokens of one statement or block header."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from optdsl.editor.formatter import printer
from optdsl.frontend.syntax.comments import Comment
from optdsl.frontend.syntax.tokenizer import Token

_PRECEDENCE_LEVELS = ("|>", "if else", "or", "and", "< <= > >= == != in not", "+ -", "* / % @")
_PRECEDENCE = {
    operator: level
    for level, operators in enumerate(_PRECEDENCE_LEVELS)
    for operator in operators.split()
}
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=")
_EXPRESSION_KEYWORDS = ("IF", "ELIF", "REPEAT", "REQUIRE", "EVALUATE", "RETURN")
_OPERAND_TYPES = ("NAME", "NUMBER", "STRING", "TRUE", "FALSE")


@dataclass
class Element:
    """A token, or a pair of brackets with its content."""

    type: str
    text: str
    """For brackets, the opening one."""
    comments: list[Comment] = field(default_factory=list)
    """The comments before it."""
    children: list["Element"] | None = None
    closing_comments: list[Comment] = field(default_factory=list)

    @property
    def ends_operand(self) -> bool:
        return self.type in _OPERAND_TYPES or self.children is not None or self.text == ".T"

    @property
    def contains_comments(self) -> bool:
        return bool(self.closing_comments) or any(
            child.comments or child.contains_comments for child in self.children or ()
        )


def nest_tokens(tokens: Sequence[tuple[list[Comment], Token]]) -> list[Element]:
    """Nest the tokens by their brackets. Parentheses that are not a call's get the type GROUP."""
    stack: list[list[Element]] = [[]]
    for comments, token in tokens:
        siblings = stack[-1]
        if token.text in (")", "]"):
            if siblings and siblings[-1].text == ",":
                comments = siblings.pop().comments + comments
            stack.pop()
            stack[-1][-1].closing_comments = comments
            continue
        element = Element(token.type, _normalize_token(token), comments)
        if token.text == "(" and not (siblings and siblings[-1].type == "NAME"):
            element.type = "GROUP"
        if token.text in ("(", "["):
            element.children = []
            stack.append(element.children)
        siblings.append(element)
    return stack[0]


def _normalize_token(token: Token) -> str:
    if token.type == "NAME":
        return token.span.text
    if token.type == "STRING" and not any(character in token.text for character in '"\\'):
        quote_length = 3 if token.text.startswith("'''") else 1
        return '"' * quote_length + token.text[quote_length:-quote_length] + '"' * quote_length
    return "^" if token.text == "**" else token.text


def format_statement(elements: list[Element], indent: int) -> str:
    """Wrap the statement inside its own brackets, or in new parentheses if that is shorter."""
    bare_parts: list[printer.Node] = []
    grouped_parts: list[printer.Node] = []
    for prefix, expression in _split_statement(elements):
        expression = _remove_redundant_groups(expression)
        bare = grouped = _build_concatenation(expression)
        if _find_break_indices(expression):
            grouped = printer.Brackets("(", _build_expression(expression), ")")
        bare_parts += [printer.Text(prefix), bare]
        grouped_parts += [printer.Text(prefix), grouped]
    bare = printer.Concatenation(bare_parts)
    candidates = [printer.Concatenation(grouped_parts), bare]
    fits = indent + bare.width <= printer.LINE_WIDTH
    return printer.print_best_layout([bare] if fits else candidates, indent)


def _split_statement(elements: list[Element]) -> Iterator[tuple[str, list[Element]]]:
    """Yield each top-level expression or target, with the keyword or punctuation before it."""
    prefix, start = "", 0
    if elements[0].type in _EXPRESSION_KEYWORDS:
        prefix, start = elements[0].text + " " * (len(elements) > 1), 1
    separators = {",": ", ", ":": ":"} | {text: f" {text} " for text in _ASSIGNMENTS}
    if elements[0].type == "FOR":
        separators["in"] = " in "
    for index, element in enumerate(elements):
        if separator := separators.get(element.text):
            yield prefix, elements[start:index]
            prefix, start = separator, index + 1
            if element.text == "in":
                del separators["in"]
    yield prefix, elements[start:]


def _remove_redundant_groups(elements: list[Element]) -> list[Element]:
    """Remove parentheses around a whole expression, a name, a constant or other parentheses."""
    result: list[Element] = []
    for index, element in enumerate(elements):
        if element.children is not None:
            element.children = _remove_redundant_groups(element.children)
        if element.type != "GROUP" or not element.children or element.contains_comments:
            result.append(element)
            continue
        before = elements[index - 1].text if index else ","
        after = elements[index + 1].text if index + 1 < len(elements) else ","
        first = element.children[0]
        is_whole = before in (",", "=") and after == ","
        # The grammar has no subscript or pipe of a bare constant.
        is_atom = len(element.children) == 1 and (first.type == "NAME" or after not in ("[", "|>"))
        if is_whole or is_atom:
            first.comments = element.comments
            result += element.children
        else:
            result.append(element)
    return result


def _is_binary_operator(elements: Sequence[Element], index: int) -> bool:
    return index > 0 and elements[index].text in _PRECEDENCE and elements[index - 1].ends_operand


def _find_break_indices(elements: Sequence[Element]) -> list[int]:
    """Return the indices after the commas or, without any, of the loosest binary operators."""
    if indices := [index + 1 for index, item in enumerate(elements[:-1]) if item.text == ","]:
        return indices
    levels = {
        index: _PRECEDENCE[element.text]
        for index, element in enumerate(elements)
        if _is_binary_operator(elements, index)
    }
    lowest_level = min(levels.values(), default=0)
    return [index for index, level in levels.items() if level == lowest_level]


def _move_comments_to_breaks(brackets: Element) -> None:
    """Move each comment of the direct children to the nearest position where a line can end."""
    elements, pending = brackets.children or [], list[Comment]()
    for index in range(1, len(elements)):
        element = elements[index]
        if _is_binary_operator(elements, index - 1):
            elements[index - 1].comments += element.comments
            element.comments = []
        elif _is_binary_operator(elements, index) or elements[index - 1].text == ",":
            element.comments, pending = pending + element.comments, []
        else:
            pending, element.comments = pending + element.comments, []
        # Comments stay in their order, so they cannot pass those inside nested brackets.
        if pending and element.contains_comments:
            if element.children:
                element.children[0].comments[:0] = pending
            else:
                element.closing_comments[:0] = pending
            pending = []
    brackets.closing_comments[:0] = pending


def _build_expression(elements: Sequence[Element]) -> printer.Node:
    """Build a part of the content of brackets. It may start with a binary operator."""
    if not (indices := _find_break_indices(elements)):
        return _build_concatenation(elements)
    parts = []
    for start, stop in pairwise([0, *indices, len(elements)]):
        part = elements[start:stop]
        prefix_length = 0
        if _is_binary_operator(elements, start):
            prefix_length = 2 if part[0].text == "not" else 1
        elif len(part) > 2 and part[1].text == "=":
            prefix_length = 2
        has_comma = part[-1].text == ","
        prefix = printer.Text("".join(f"{element.text} " for element in part[:prefix_length]))
        operand = _build_expression(part[prefix_length : len(part) - has_comma])
        node = printer.Concatenation([prefix, operand, printer.Text("," * has_comma)])
        parts.append((printer.Break(part[0].comments if start else ()), node))
    return printer.Fill(parts)


def _build_concatenation(elements: Sequence[Element]) -> printer.Node:
    parts: list[printer.Node] = []
    for index, element in enumerate(elements):
        if index and _needs_space(elements, index):
            parts.append(printer.Text(" "))
        if element.children is None:
            parts.append(printer.Text(element.text))
            continue
        _move_comments_to_breaks(element)
        parts.append(
            printer.Brackets(
                element.text,
                _build_expression(element.children),
                "]" if element.text == "[" else ")",
                element.children[0].comments if element.children else (),
                element.closing_comments,
            )
        )
    return printer.Concatenation(parts)


def _needs_space(elements: Sequence[Element], index: int) -> bool:
    previous, element = elements[index - 1], elements[index]
    if previous.text in ("^", ".", ":") or element.text in ("^", ".", ":", ".T"):
        return False
    if previous.text in ("+", "-"):
        return _is_binary_operator(elements, index - 1)
    return element.children is None or not previous.ends_operand

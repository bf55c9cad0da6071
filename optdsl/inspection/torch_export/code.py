"""Python expressions as text, and literals that keep a user's text from becoming code."""

import math
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from optdsl.inspection.torch_export.values import Value

LINE_LENGTH = 100
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14}|[0-9]*(\.[0-9]*|\.?[0-9]*[eE][-+]?[0-9]+))")


class Precedence(IntEnum):
    YIELD = auto()
    CONDITIONAL = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    BITWISE_OR = auto()
    BITWISE_AND = auto()
    SUM = auto()
    PRODUCT = auto()
    UNARY = auto()
    POWER = auto()
    ATOM = auto()


@dataclass(frozen=True)
class Code:
    text: str
    value: Value
    precedence: Precedence = Precedence.ATOM

    def format_operand(self, precedence: int = Precedence.ATOM) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def __str__(self) -> str:
        """Return the text as an argument of a call."""
        return self.format_operand(Precedence.CONDITIONAL)


class ListDisplay(Code):
    """A list that is written in brackets."""


def unpack_list(code: Code) -> str:
    """Return the elements of a list, as a part of another."""
    return code.text[1:-1] if isinstance(code, ListDisplay) else f"*{code.format_operand()}"


def format_call(function: str, *arguments: object) -> str:
    return f"{function}({join_items(arguments)})"


def join_items(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def format_tuple(items: Iterable[object]) -> str:
    items = list(items)
    return f"({join_items(items)}{',' * (len(items) == 1)})"


def escape_text(text: str) -> str:
    """Replace the characters that could end a line or hide code by escape sequences."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def escape_string(text: str) -> str:
    return escape_text(text.replace("\\", "\\\\")).replace('"', '\\"')


def format_literal(literal: object, source: str | None = None) -> str:
    """Format a number, a string or a nested tuple. A number keeps its spelling in `source`."""
    if isinstance(literal, tuple):
        return format_tuple(map(format_literal, literal))
    if isinstance(literal, str):
        return f'"{escape_string(literal)}"'
    if not isinstance(literal, float):
        return repr(literal)
    if source and _NUMBER.fullmatch(source) and float(source) == literal:
        return source
    if not math.isfinite(literal):
        return repr(literal).replace("inf", "math.inf").replace("nan", "math.nan")
    return repr(literal).removesuffix(".0") if literal else repr(literal).replace("0.0", "0", 1)


def format_docstring(text: str, indent: str) -> list[str]:
    """Keep the lines of `text`, unless one of them is too long."""
    text = "\n".join(escape_text(x.replace("\\", "\\\\")).rstrip() for x in text.split("\n"))
    lines = ('"""' + re.sub(r'"(?="|\Z)', r'\\"', text) + '"""').split("\n")
    if max(map(len, lines)) > (width := LINE_LENGTH - len(indent)):
        paragraphs = "\n".join(lines).split("\n\n")
        lines = "\n\n".join("\n".join(wrap_words(x, width)) for x in paragraphs).split("\n")
    return [line and indent + line for line in lines]


def wrap_words(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, max(width, 20), break_long_words=False, break_on_hyphens=False)

"""Breaks the long lines of generated Python inside brackets."""

import re
from collections.abc import Iterator

from optdsl.inspection.torch_export.code import LINE_LENGTH, wrap_words

INDENT = "    "
_TOKEN = re.compile(
    r'f?"(?:\\.|[^"\\])*+"|[()\[\]{}]|, |(?<= )(?:if|else|for|or|and|[-+*/@&|=]|[<>=!]=?) '
)
_BREAKS = (", ", "for if else ", "or ", "and ", "< <= > >= == != ", "| ", "& ", "+ - ", "* / @ ")
"""The tokens at which a line can break, from the best to the worst."""
_HEADER = re.compile(r"(?:return|if|elif|for [\w, ]+ in) ")


def format_statement(text: str, depth: int) -> list[str]:
    """Return the lines of a simple statement, a block's header or a comment."""
    indent = INDENT * depth
    if len(indent + text) <= LINE_LENGTH:
        return [indent + text if text else ""]
    if text.startswith("#"):
        return [
            f"{indent}# {x}" for x in wrap_words(text[1:].strip(), LINE_LENGTH - len(indent) - 2)
        ]
    starts = [match.end() for match in _scan_top_level(text) if match[0] == "= "]
    start = header.end() if (header := _HEADER.match(text)) else max(starts, default=0)
    end = len(text.removesuffix(":"))
    if start and any(match[0][-1] == " " for match in _scan_top_level(text[start:end])):
        inner_lines = _break_expression(text[start:end], indent + INDENT)
        return [f"{indent}{text[:start]}(", *inner_lines, f"{indent}){text[end:]}"]
    return _break_brackets(text, indent)


def _scan_top_level(text: str) -> Iterator[re.Match[str]]:
    """Yield the tokens that no bracket encloses."""
    depth = 0
    for match in _TOKEN.finditer(text):
        depth -= match[0] in ")]}"
        if depth == 0:
            yield match
        depth += match[0] in "([{"


def _break_expression(text: str, indent: str) -> list[str]:
    """Break `text`, which is inside brackets, at its weakest operators, and fill the lines."""
    if len(indent + text) <= LINE_LENGTH:
        return [indent + text]
    tokens = [match for match in _scan_top_level(text) if match.start() and match[0][-1] == " "]
    for breaks in _BREAKS:
        matches = [match for match in tokens if match[0].strip() in breaks.split()]
        if offsets := [match.end() if match[0] == ", " else match.start() for match in matches]:
            break
    else:
        return _break_brackets(text, indent)
    chunks = [""]
    for start, end in zip([0, *offsets], [*offsets, len(text)], strict=True):
        if chunks[-1] and len(indent + chunks[-1] + text[start:end].rstrip()) > LINE_LENGTH:
            chunks.append("")
        chunks[-1] += text[start:end]
    return [line for chunk in chunks for line in _break_expression(chunk.rstrip(), indent)]


def _break_brackets(text: str, indent: str) -> list[str]:
    """Put the contents of the longest pair of brackets on lines of their own."""
    brackets = [match.start() for match in _scan_top_level(text) if match[0] in "()[]{}"]
    if len(indent) > LINE_LENGTH // 2 or not brackets:
        return [indent + part for part in _split_string(text, LINE_LENGTH - len(indent))]
    pairs = zip(brackets[::2], brackets[1::2], strict=True)
    start, end = max(pairs, key=lambda pair: pair[1] - pair[0])
    inner_lines = _break_expression(text[start + 1 : end], indent + INDENT)
    return [indent + text[: start + 1], *inner_lines, indent + text[end:]]


def _split_string(text: str, width: int) -> list[str]:
    """Split a string literal at its spaces into adjacent literals. Other text stays whole."""
    if not (match := re.fullmatch(r'(f?)"((?:\\.|[^"\\])*+)"', text)):
        return [text]
    parts = [""]
    for word in re.split(r"(?= )", match[2]):
        if parts[-1] and len(parts[-1] + word) + 3 > width:
            parts.append("")
        parts[-1] += word
    return [f'{match[1]}"{part}"' for part in parts]

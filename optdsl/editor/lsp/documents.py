"""Parses a file one declaration at a time, so that an edit or an error affects only its own."""

import re
from bisect import bisect
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Source
from optdsl.editor.formatter.files import format_source
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.parser import try_parse_source
from optdsl.frontend.syntax.source_files import make_source

_KEYWORDS = "|".join((*syntax.DECLARATION_KINDS, "use"))
_CODE_LINE = re.compile(r"(?m)^([^\S\n]*+)([^\s#].*)")
_BLOCK_HEADER = re.compile(r"[^#]*:\s*(#.*)?")
_LONG_QUOTES = ('"""', "'''")
_MAX_RECOVERY_ATTEMPTS = 4
_EMPTY_FILE = syntax.File((), ())


@dataclass(frozen=True, eq=False)
class Section:
    """The lines from one `use` or declaration to the next. Its spans count from its own start."""

    source: Source
    file: syntax.File
    """After a syntax error, the tree of the preceding lines, with a source of its own."""
    errors: tuple[Diagnostic, ...]
    is_truncated: bool
    """Whether `file` lacks a part of the declaration."""
    token_count: int

    @property
    def declared_name(self) -> str | None:
        """Also known if the signature is invalid."""
        match = re.search(rf"(?m)^\s*(?:{_KEYWORDS})\s+(\w+)", self.source.text)
        return match and match[1]


class Document:
    """One version of a file. It shares the sections that are unchanged since `previous`."""

    def __init__(self, path: Path, raw_text: str, previous: "Document | None" = None) -> None:
        self.path = path
        self.raw_text = raw_text
        self.source = make_source(str(path), raw_text)
        self.byte_count = len(raw_text.encode(errors="replace"))
        self._reusable_sections: dict[str, list[Section]] = {}
        for section in previous.sections if previous else ():
            self._reusable_sections.setdefault(section.source.text, []).append(section)
        is_too_large = self.byte_count > limits.MAX_SOURCE_BYTES
        self.sections: list[Section] = [] if is_too_large else self._parse_sections()
        self._reusable_sections.clear()
        self.file = syntax.File(
            tuple(use for section in self.sections for use in section.file.uses),
            tuple(node for section in self.sections for node in section.file.declarations),
        )
        self.start_offsets = {self.source: 0}
        """For the source of each span in the document, its offset in `source`."""
        offset = 0
        for section in self.sections:
            self.start_offsets[section.source] = offset
            nodes: list[syntax.Use | syntax.Declaration]
            nodes = [*section.file.uses, *section.file.declarations]
            for node in nodes:
                self.start_offsets[node.span.source] = offset
            offset += len(section.source.text)

    def find_section(self, offset: int) -> tuple[Section, int] | None:
        """Return the section that contains `offset`, and the offset in it."""
        index = bisect(self.sections, offset, key=lambda x: self.start_offsets[x.source]) - 1
        if index < 0:
            return None
        return self.sections[index], offset - self.start_offsets[self.sections[index].source]

    def format_text(self) -> str | None:
        """Return None if the document has a syntax error or exceeds a limit."""
        sources = [section.source for section in self.sections]
        if sum(len(source.text) for source in sources) < len(self.source.text):
            return None
        try:
            return format_source(*sources)
        except RuleError:
            return None

    def _parse_sections(self) -> list[Section]:
        text = self.source.text
        margin = match[1] if (match := _CODE_LINE.search(text)) else ""
        starts = [match.start() for match in re.finditer(rf"(?m)^{margin}(?:{_KEYWORDS})\b", text)]
        offsets = [*dict.fromkeys([0, *starts]), len(text)]
        sections: list[Section] = []
        parsed_length = token_count = 0
        for start, stop in pairwise(offsets):
            if start < parsed_length or token_count > limits.MAX_TOKENS:
                continue
            section = self._parse_section(text[start:stop])
            # A line of a docstring can look like the start of a declaration.
            if (quote := _find_open_quote(section)) and (end := text.find(quote, stop)) >= 0:
                merged = self._parse_section(text[start : offsets[bisect(offsets, end)]])
                section = section if merged.errors else merged
            sections.append(section)
            parsed_length = start + len(section.source.text)
            token_count += section.token_count
        return sections

    def _parse_section(self, text: str) -> Section:
        if reusable := self._reusable_sections.get(text):
            return reusable.pop(0)
        source = Source(self.source.name, text)
        file, errors, token_count = _try_parse(source)
        if file and not errors:
            return Section(source, file, (), False, token_count)
        return Section(source, *_parse_valid_prefix(source, errors), token_count)


def _find_open_quote(section: Section) -> str | None:
    starts = (section.source.text[error.span.start :][:3] for error in section.errors)
    return next((start for start in starts if start in _LONG_QUOTES), None)


def _try_parse(source: Source) -> tuple[syntax.File | None, tuple[Diagnostic, ...], int]:
    collector = DiagnosticCollector()
    try:
        file = try_parse_source(collector, source)
        collector.raise_errors()
    except RuleError as error:
        return None, error.diagnostics, collector.token_count
    return file, (), collector.token_count


def _parse_valid_prefix(
    source: Source, errors: tuple[Diagnostic, ...]
) -> tuple[syntax.File, tuple[Diagnostic, ...], bool]:
    """Return the tree of the lines before the first error, `errors`, and `is_truncated`."""
    text, error = source.text, errors[0]
    for _ in range(_MAX_RECOVERY_ATTEMPTS):
        text = text[: error.span.start - error.span.column + 1]
        if not (lines := _CODE_LINE.findall(text)):
            break
        indent, last_line = lines[-1]
        placeholder = f"{indent} _ = 0\n" if _BLOCK_HEADER.fullmatch(last_line) else ""
        file, prefix_errors, _ = _try_parse(Source(source.name, text + placeholder))
        if file:
            omitted_lines = _CODE_LINE.findall(source.text, len(text))
            is_outside = all(len(margin) <= len(lines[0][0]) for margin, _ in omitted_lines[:1])
            return file, errors, bool(placeholder) or not is_outside
        error = prefix_errors[0]
    return _EMPTY_FILE, errors, True

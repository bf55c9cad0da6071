"""The data model of errors and warnings about rule source."""

from dataclasses import dataclass

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span


@dataclass(frozen=True)
class Note:
    """A related source location, such as the call site of inlined code."""

    message: str
    span: Span


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    span: Span
    fix: str | None = None
    notes: tuple[Note, ...] = ()

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int:
        return self.span.column

    @property
    def is_error(self) -> bool:
        return self.code.startswith("E")

"""Collects the errors of one load, and aborts the load when a limit is exceeded."""

from typing import NoReturn

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic, Note
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Source, Span
from optdsl.frontend import limits


class DiagnosticCollector:
    """The errors and the total size of a file and the files that it imports."""

    def __init__(self) -> None:
        self.errors: list[Diagnostic] = []
        self.token_count = 0
        self.byte_count = 0

    def add_source_bytes(self, size: int, name: str) -> None:
        self.byte_count += size
        if self.byte_count > limits.MAX_SOURCE_BYTES:
            message = f"the rules are larger than {limits.MAX_SOURCE_BYTES:,} bytes"
            self.raise_limit_error(message, Span(Source(name, ""), 0, 0))

    def add_tokens(self, count: int, span: Span) -> None:
        self.token_count += count
        if self.token_count > limits.MAX_TOKENS:
            self.raise_limit_error(f"the rules have more than {limits.MAX_TOKENS:,} tokens", span)

    def add_diagnostic(self, error: Diagnostic) -> None:
        if len(self.errors) == limits.MAX_DIAGNOSTICS:
            self.raise_limit_error(
                f"stopped here after {limits.MAX_DIAGNOSTICS} errors", error.span
            )
        self.errors.append(error)

    def add_error(
        self, code: Code, message: str, span: Span, fix: str | None = None, *notes: Note
    ) -> None:
        self.add_diagnostic(Diagnostic(code, message, span, fix, notes))

    def raise_limit_error(self, message: str, span: Span, fix: str | None = None) -> NoReturn:
        """Raise `RuleError` with the errors collected so far and an E090 diagnostic."""
        raise RuleError([*self._sort_errors(), Diagnostic(Code.LIMIT, message, span, fix)])

    def raise_errors(self) -> None:
        if self.errors:
            raise RuleError(self._sort_errors())

    def _sort_errors(self) -> list[Diagnostic]:
        sources = list(dict.fromkeys(error.span.source for error in self.errors))
        return sorted(
            self.errors, key=lambda error: (sources.index(error.span.source), error.span.start)
        )

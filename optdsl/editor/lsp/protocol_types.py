"""Converts offsets, spans and diagnostics to and from the types of the protocol."""

from pathlib import Path

from lsprotocol import types
from pygls.workspace import PositionCodec

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.source import Span
from optdsl.editor.lsp.documents import Document
from optdsl.editor.lsp.workspace import Analysis
from optdsl.frontend.semantic.modules import LIBRARY_DIRECTORY, LIBRARY_SOURCE_PREFIX

_BOM = "\ufeff"
_UNUSED_CODES = (Code.UNUSED_ARGUMENT, Code.UNUSED_VALUE)


class ProtocolConverter:
    """pygls also splits lines at form feeds and U+2028, so only its column units are used."""

    def __init__(self, codec: PositionCodec, uris: dict[Path, str]) -> None:
        self.codec = codec
        self.uris = uris
        """The client's URI for each open document."""

    def get_uri(self, path: Path) -> str:
        return self.uris.get(path) or path.as_uri()

    def convert_to_offset(self, document: Document, position: types.Position) -> int:
        prefix = _BOM * document.raw_text.startswith(_BOM)
        lines = (prefix + document.source.text).split("\n")
        if position.line >= len(lines):
            return len(document.source.text)
        line = lines[position.line]
        column = self.codec.position_from_client_units(
            [line + "\n"], types.Position(0, position.character)
        ).character
        line_start = sum(map(len, lines[: position.line])) + position.line
        return max(line_start + min(column, len(line)) - len(prefix), 0)

    def convert_to_range(self, document: Document | None, span: Span) -> types.Range:
        """`document` is None for a span in the library."""
        text, shift = span.source.text, 0
        if document:
            prefix = _BOM * document.raw_text.startswith(_BOM)
            text = prefix + document.source.text
            shift = len(prefix) + document.start_offsets[span.source]

        def convert_offset(offset: int) -> types.Position:
            line_prefix = text[text.rfind("\n", 0, offset) + 1 : offset]
            line = text.count("\n", 0, offset)
            return types.Position(line, self.codec.client_num_units(line_prefix))

        return types.Range(convert_offset(shift + span.start), convert_offset(shift + span.end))

    def convert_to_location(self, analysis: Analysis, span: Span) -> types.Location:
        document = next((x for x in analysis.documents if span.source in x.start_offsets), None)
        # The name of any other source is an absolute path, which replaces the directory.
        path = LIBRARY_DIRECTORY / span.source.name.removeprefix(LIBRARY_SOURCE_PREFIX)
        return types.Location(self.get_uri(path), self.convert_to_range(document, span))

    def convert_diagnostic(self, analysis: Analysis, diagnostic: Diagnostic) -> types.Diagnostic:
        diagnostic, severities = analysis.relocate_diagnostic(diagnostic), types.DiagnosticSeverity
        return types.Diagnostic(
            self.convert_to_range(analysis.document, diagnostic.span),
            "\n".join(filter(None, (diagnostic.message, diagnostic.fix))),
            severities.Error if diagnostic.is_error else severities.Warning,
            code=str(diagnostic.code),
            source="optdsl",
            tags=[types.DiagnosticTag.Unnecessary] if diagnostic.code in _UNUSED_CODES else None,
            related_information=[
                types.DiagnosticRelatedInformation(
                    self.convert_to_location(analysis, note.span), note.message
                )
                for note in diagnostic.notes
            ],
        )

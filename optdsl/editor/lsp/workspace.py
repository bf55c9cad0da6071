"""Loads and checks documents, with the editor's unsaved buffers in place of their files."""

import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from optdsl.compiler.validate import remove_helper_transforms
from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic, Note
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Source, Span
from optdsl.editor.lsp.documents import Document
from optdsl.editor.lsp.inference import RuleKey
from optdsl.frontend.semantic.modules import Definition, Module, ModuleLoader
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.source_files import UnreadableFileError, get_file_id, read_source_bytes


@dataclass(frozen=True, eq=False)
class Analysis:
    """A document after the checks that need no lowering."""

    document: Document
    module: Module
    documents: tuple[Document, ...]
    """The document and those that it imports."""
    is_complete: bool
    """False if a `use` has failed or a limit is exceeded."""
    diagnostics: list[Diagnostic]
    invalid_sources: frozenset[Source]
    """The sources of the declarations that have errors."""

    def make_rule_key(self, definition: Definition) -> RuleKey | None:
        """Return None if an error prevents lowering `definition`."""
        key = RuleKey.from_definition(definition)
        is_valid = all(node.span.source not in self.invalid_sources for node in key.declarations)
        return key if is_valid and self.is_complete else None

    @cached_property
    def rule_keys(self) -> list[RuleKey]:
        """The document's rules that can be lowered without a caller."""
        definitions = remove_helper_transforms(self.module).local_definitions
        rules = (definition for definition in definitions if definition.declaration.kind != "def")
        return list(filter(None, map(self.make_rule_key, rules)))

    def relocate_diagnostic(self, diagnostic: Diagnostic) -> Diagnostic:
        """Move a diagnostic in another file to its first note in this document, such as a call."""
        spans = (diagnostic.span, *(note.span for note in diagnostic.notes))
        local_spans = (span for span in spans if span.source in self.document.start_offsets)
        return _move_diagnostic(diagnostic, next(local_spans, Span(self.document.source, 0, 0)))


def _move_diagnostic(diagnostic: Diagnostic, span: Span) -> Diagnostic:
    if span == diagnostic.span:
        return diagnostic
    message = f"in `{Path(diagnostic.span.source.name).name}`: {diagnostic.message}"
    notes = (Note("the error is here", diagnostic.span), *diagnostic.notes)
    return replace(diagnostic, message=message, span=span, notes=notes)


def resolve_path(path: Path | str) -> Path:
    try:
        return Path(os.path.realpath(path))
    except ValueError:
        raise UnreadableFileError("it is not a valid path") from None


class Workspace:
    """All paths are resolved."""

    def __init__(self) -> None:
        self.buffers: dict[Path, str] = {}
        self._documents: dict[Path, Document] = {}
        self._analyses: dict[Path, Analysis] = {}

    def copy_with_buffers(self, buffers: Mapping[Path, str]) -> "Workspace":
        copy = Workspace()
        copy.buffers, copy._documents = {**self.buffers, **buffers}, dict(self._documents)
        return copy

    def read_text(self, path: Path) -> str:
        """Raises `UnreadableFileError`."""
        if path in self.buffers:
            return self.buffers[path]
        get_file_id(path)
        try:
            return read_source_bytes(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UnreadableFileError("it is not UTF-8 text") from None

    def load_document(self, path: Path) -> Document:
        text, document = self.read_text(path), self._documents.get(path)
        if document is None or document.raw_text != text:
            document = self._documents[path] = Document(path, text, document)
        return document

    def analyze_file(self, path: Path) -> Analysis:
        analysis = self._analyses.get(path)
        if analysis is None or not self._is_current(analysis):
            analysis = self._analyses[path] = _BufferLoader(self).analyze_file(path)
        return analysis

    def _is_current(self, analysis: Analysis) -> bool:
        try:
            is_unchanged = all(self.load_document(x.path) is x for x in analysis.documents)
        except UnreadableFileError:
            return False
        return is_unchanged and analysis.is_complete


class _BufferLoader(ModuleLoader):
    """Unlike its base class, it returns the module of a file that has syntax errors."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.documents: list[Document] = []
        self.modules: dict[Document, Module] = {}
        self.use_spans: dict[Diagnostic, Span] = {}
        """For each error in an imported file, the outermost `use` that leads to it."""

    def identify_file(self, path: Path) -> Hashable:
        return resolve_path(path)

    def load_file(self, path: Path) -> Module | None:
        path = resolve_path(path)
        document = self.workspace.load_document(path)
        self.documents.append(document)
        self.collector.add_source_bytes(document.byte_count, str(path))
        for section in document.sections:
            self.collector.add_tokens(section.token_count, Span(section.source, 0, 0))
            for error in section.errors:
                self.collector.add_diagnostic(error)
        self.loading[path] = path
        module, is_complete = self.link_module(document.source, document.file, path.parent)
        self.modules[document] = module
        self.check_module(module, is_complete)
        del self.loading[path]
        self.loaded[path] = module if is_complete else None
        return self.loaded[path]

    def load_used_file(self, use: syntax.Use, directory: Path) -> Module | None:
        error_count = len(self.collector.errors)
        module = super().load_used_file(use, directory)
        self.use_spans |= dict.fromkeys(self.collector.errors[error_count:], use.span)
        return module

    def analyze_file(self, path: Path) -> Analysis:
        try:
            is_complete, errors = self.load_file(path) is not None, self.collector.errors
        except RuleError as error:
            is_complete, errors = False, list(error.diagnostics)
        document = self.documents[0]
        module = self.modules.get(document) or Module(document.source, document.file.declarations)
        truncated_sources = frozenset(self._list_truncated_sources())
        invalid_sources = truncated_sources.union(error.span.source for error in errors)
        names = {x.declared_name for file in self.documents for x in file.sections if x.errors}
        diagnostics = [
            _move_diagnostic(error, self.use_spans.get(error, error.span))
            for error in errors
            if error.span.source not in truncated_sources
            and not (error.code is Code.UNKNOWN_FUNCTION and error.span.text in names)
        ]
        diagnostics += [x for x in module.warnings if x.span.source not in invalid_sources]
        documents = tuple(self.documents)
        return Analysis(document, module, documents, is_complete, diagnostics, invalid_sources)

    def _list_truncated_sources(self) -> Iterator[Source]:
        for document in self.documents:
            for section in document.sections:
                if section.is_truncated:
                    yield from (node.span.source for node in section.file.declarations)

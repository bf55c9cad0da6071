"""The handlers of the protocol's notifications and requests."""

import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException

from optdsl.diagnostics.errors import Error
from optdsl.diagnostics.source import Span
from optdsl.editor.lsp import completion, hover, rename, symbols
from optdsl.editor.lsp.inference import RuleKey, RuleProfile, profile_rule
from optdsl.editor.lsp.server import RuleServer, wait_for_job
from optdsl.editor.lsp.workspace import Analysis, resolve_path
from optdsl.frontend.semantic.modules import list_library_names, load_text

_HOVER_TIMEOUT_SECONDS = 0.05
_THREAD_SWITCH_SECONDS = 0.0005
_START = types.Position(0, 0)

type _PositionParams = (
    types.HoverParams
    | types.CompletionParams
    | types.DefinitionParams
    | types.PrepareRenameParams
    | types.RenameParams
)


def serve_stdio() -> int:
    """Serve until the client exits, and return the exit status that the protocol specifies."""
    server = _create_server()
    # Build the parser and the library's index before the first keystroke.
    load_text("")
    list_library_names()
    # A full collection of the imported modules' objects would delay a response.
    gc.freeze()
    # Each read and write of a request waits this long for a worker thread to release the GIL.
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    # Any other output, also that of C code, goes to standard error.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as protocol_output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        server.start_io(stdout=protocol_output)
    return int(not server.is_shut_down)


def _create_server() -> RuleServer:
    server = RuleServer()
    completion_options = types.CompletionOptions(['"', "/", "."], resolve_provider=True)
    server.feature(types.TEXT_DOCUMENT_COMPLETION, completion_options)(list_completions)
    handlers: dict[str, Any] = {
        types.SHUTDOWN: record_shutdown,
        types.TEXT_DOCUMENT_DID_OPEN: open_document,
        types.TEXT_DOCUMENT_DID_CHANGE: change_document,
        types.TEXT_DOCUMENT_DID_CLOSE: close_document,
        types.WORKSPACE_DID_CHANGE_WATCHED_FILES: refresh_documents,
        types.TEXT_DOCUMENT_HOVER: describe_symbol,
        types.COMPLETION_ITEM_RESOLVE: resolve_completion,
        types.TEXT_DOCUMENT_DEFINITION: find_definition,
        types.TEXT_DOCUMENT_PREPARE_RENAME: prepare_rename,
        types.TEXT_DOCUMENT_RENAME: rename_symbol,
        types.TEXT_DOCUMENT_FORMATTING: format_document,
    }
    for method, handler in handlers.items():
        server.feature(method)(handler)
    return server


def record_shutdown(server: RuleServer, params: None) -> None:
    server.is_shut_down = True


def open_document(server: RuleServer, params: types.DidOpenTextDocumentParams) -> None:
    server.update_buffer(params.text_document.uri)


def change_document(server: RuleServer, params: types.DidChangeTextDocumentParams) -> None:
    server.update_buffer(params.text_document.uri)


def close_document(server: RuleServer, params: types.DidCloseTextDocumentParams) -> None:
    server.close_buffer(params.text_document.uri)


def refresh_documents(server: RuleServer, params: types.DidChangeWatchedFilesParams) -> None:
    server.schedule_refresh()


def _locate_request(server: RuleServer, params: _PositionParams) -> tuple[Analysis, int]:
    analysis = server.analyze_uri(params.text_document.uri)
    return analysis, server.converter.convert_to_offset(analysis.document, params.position)


async def describe_symbol(server: RuleServer, params: types.HoverParams) -> types.Hover | None:
    deadline = time.monotonic() + _HOVER_TIMEOUT_SECONDS

    async def load_profile(key: RuleKey, is_exhaustive: bool) -> RuleProfile:
        job = server.submit_cached(profile_rule, key, is_exhaustive)
        await wait_for_job(job, deadline - time.monotonic())
        profile: RuleProfile = job.result(timeout=0)
        return profile

    analysis, offset = _locate_request(server, params)
    found = symbols.find_occurrence_at(analysis, offset)
    if not found or not (text := await hover.describe_occurrence(analysis, *found, load_profile)):
        return None
    return types.Hover(
        types.MarkupContent(types.MarkupKind.Markdown, text),
        server.converter.convert_to_range(analysis.document, found[1].span),
    )


def list_completions(server: RuleServer, params: types.CompletionParams) -> types.CompletionList:
    analysis, offset = _locate_request(server, params)
    server.completion_uri = params.text_document.uri
    document, items = analysis.document, []
    is_triggered = params.context is not None and params.context.trigger_character == "/"
    for index, entry in enumerate(completion.list_completions(analysis, offset)):
        kind = types.CompletionItemKind[entry.kind]
        item = types.CompletionItem(
            entry.text, kind=kind, detail=entry.detail, sort_text=f"{index:04}"
        )
        if entry.replaced_length is not None:
            span = Span(document.source, offset - entry.replaced_length, offset)
            edit_range = server.converter.convert_to_range(document, span)
            item.text_edit = types.TextEdit(edit_range, entry.text)
        elif is_triggered:  # This `/` is a division, not a part of a path.
            break
        items.append(item)
    return types.CompletionList(is_incomplete=False, items=items)


def resolve_completion(server: RuleServer, params: types.CompletionItem) -> types.CompletionItem:
    if params.kind == types.CompletionItemKind.Function:
        module = server.analyze_uri(server.completion_uri).module
        if text := hover.describe_function(module, params.label):
            params.documentation = types.MarkupContent(types.MarkupKind.Markdown, text)
    return params


def find_definition(server: RuleServer, params: types.DefinitionParams) -> types.Location | None:
    analysis, offset = _locate_request(server, params)
    document = analysis.document
    for use in document.file.uses:
        if use.span.start <= offset - document.start_offsets[use.span.source] <= use.span.end:
            path = resolve_path(document.path.parent / use.path)
            if any(used.path == path for used in analysis.documents):
                return types.Location(server.converter.get_uri(path), types.Range(_START, _START))
    found = symbols.find_occurrence_at(analysis, offset)
    if found and (span := symbols.find_declaration_span(found[1].symbol)):
        return server.converter.convert_to_location(analysis, span)
    return None


@contextmanager
def _report_refusal() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise JsonRpcException(str(error), types.LSPErrorCodes.RequestFailed.value) from None


def prepare_rename(server: RuleServer, params: types.PrepareRenameParams) -> types.Range | None:
    analysis, offset = _locate_request(server, params)
    if not (found := symbols.find_occurrence_at(analysis, offset)):
        return None
    with _report_refusal():
        rename.get_renamable_owner(found[1].symbol)
    return server.converter.convert_to_range(analysis.document, found[1].span)


def rename_symbol(server: RuleServer, params: types.RenameParams) -> types.WorkspaceEdit | None:
    if not (found := symbols.find_occurrence_at(*_locate_request(server, params))):
        return None
    converter, roots = server.converter, server.list_root_paths()
    with _report_refusal():
        edits = rename.plan_rename(server.files, roots, found[1].symbol, params.new_name)
    return types.WorkspaceEdit(
        {
            converter.get_uri(document.path): [
                types.TextEdit(converter.convert_to_range(document, span), params.new_name)
                for span in spans
            ]
            for document, spans in edits.items()
        }
    )


def format_document(
    server: RuleServer, params: types.DocumentFormattingParams
) -> list[types.TextEdit] | None:
    """Return None for a file with syntax errors, which its diagnostics already show."""
    document = server.files.load_document(server.get_path(params.text_document.uri))
    source = document.source
    if (text := document.format_text()) is None:
        return None
    whole_range = server.converter.convert_to_range(document, Span(source, 0, len(source.text)))
    return [] if text == source.text else [types.TextEdit(whole_range, text)]

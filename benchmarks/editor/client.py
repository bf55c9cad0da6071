"""A blocking client of `optdsl lsp`, on pygls's client. The server's tests use it too."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.lsp.client import LanguageClient

_TIMEOUT_SECONDS = 120


class EditorClient:
    def __init__(self, root: Path, python_arguments: Sequence[str] = ("-m", "optdsl")) -> None:
        self.root = root
        self.texts: dict[str, str] = {}
        self.diagnostics: dict[str, types.PublishDiagnosticsParams] = {}
        self.error_messages: list[str] = []
        self._version = 0
        self._runner = asyncio.Runner()
        self._published = asyncio.Event()
        self._client = LanguageClient("optdsl-client", "1")

        @self._client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def record_diagnostics(params: types.PublishDiagnosticsParams) -> None:
            self.diagnostics[params.uri] = params
            self._published.set()

        @self._client.feature(types.WINDOW_SHOW_MESSAGE)
        def record_message(params: types.ShowMessageParams) -> None:
            self.error_messages.append(params.message)

        self._runner.run(self._client.start_io(sys.executable, *python_arguments, "lsp"))
        self.process = self._client._server
        # An unread pipe would block the server when it is full.
        self._stderr_task = self._runner.get_loop().create_task(self.process.stderr.read())
        parameters = types.InitializeParams(types.ClientCapabilities(), root_uri=root.as_uri())
        self.send_request(types.INITIALIZE, parameters)
        self.send_notification(types.INITIALIZED, types.InitializedParams())

    def stop_server(self) -> str:
        """Return the server's standard error."""

        async def wait_for_exit() -> bytes:
            await self._client.stop()
            return await self._stderr_task

        self.send_request(types.SHUTDOWN, None)
        self.send_notification(types.EXIT, None)
        with self._runner:
            return self._runner.run(asyncio.wait_for(wait_for_exit(), _TIMEOUT_SECONDS)).decode()

    def send_request(self, method: str, parameters: Any) -> Any:
        async def send() -> Any:
            response = self._client.protocol.send_request_async(method, parameters)
            return await asyncio.wait_for(response, _TIMEOUT_SECONDS)

        return self._runner.run(send())

    def send_notification(self, method: str, parameters: Any) -> None:
        async def send() -> None:
            self._client.protocol.notify(method, parameters)

        self._runner.run(send())

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Process messages until `condition` holds after a publication of diagnostics."""

        async def wait() -> None:
            while not condition():
                self._published.clear()
                await self._published.wait()

        self._runner.run(asyncio.wait_for(wait(), _TIMEOUT_SECONDS))

    def set_text(self, uri: str, text: str) -> Sequence[types.Diagnostic]:
        """Open or change a document, and return the first diagnostics of the new version."""
        self._version += 1
        if uri in self.texts:
            identifier = types.VersionedTextDocumentIdentifier(uri=uri, version=self._version)
            changes = [types.TextDocumentContentChangeWholeDocument(text)]
            parameters = types.DidChangeTextDocumentParams(identifier, changes)
            self.send_notification(types.TEXT_DOCUMENT_DID_CHANGE, parameters)
        else:
            item = types.TextDocumentItem(uri, "optdsl", self._version, text)
            self.send_notification(
                types.TEXT_DOCUMENT_DID_OPEN, types.DidOpenTextDocumentParams(item)
            )
        self.texts[uri] = text
        self.wait_until(lambda: getattr(self.diagnostics.get(uri), "version", 0) == self._version)
        return self.diagnostics[uri].diagnostics

    def close_document(self, uri: str) -> None:
        del self.texts[uri]
        parameters = types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri))
        self.send_notification(types.TEXT_DOCUMENT_DID_CLOSE, parameters)

    def request_at(self, method: str, uri: str, marker: str, **fields: Any) -> Any:
        """Send a request at the `|` of `marker`, whose other characters occur in the document."""
        text = self.texts[uri]
        *lines, line = text[: text.index(marker.replace("|", "", 1)) + marker.index("|")].split(
            "\n"
        )
        position = types.Position(len(lines), len(line.encode("utf-16-le")) // 2)
        parameters = types.METHOD_TO_TYPES[method][2](
            text_document=types.TextDocumentIdentifier(uri), position=position, **fields
        )
        return self.send_request(method, parameters)

    def request_formatting(self, uri: str) -> Any:
        parameters = types.DocumentFormattingParams(
            types.TextDocumentIdentifier(uri), types.FormattingOptions(4, insert_spaces=True)
        )
        return self.send_request(types.TEXT_DOCUMENT_FORMATTING, parameters)

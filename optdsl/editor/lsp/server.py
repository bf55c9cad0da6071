"""Holds the open documents, publishes their diagnostics, and schedules the slow analyses."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from optdsl.editor.lsp.inference import RuleKey, find_lowering_errors, profile_rule
from optdsl.editor.lsp.protocol_types import ProtocolConverter
from optdsl.editor.lsp.workspace import Analysis, Workspace, resolve_path

_DEBOUNCE_SECONDS = 0.05
_JOB_CACHE_SIZE = 1024


class RuleServer(LanguageServer):
    def __init__(self) -> None:
        super().__init__("optdsl", version("optdsl"), types.TextDocumentSyncKind.Full)
        self.files = Workspace()
        self.uris: dict[Path, str] = {}
        self.is_shut_down = False
        self.completion_uri = ""
        """The document of the latest completion request."""
        # One thread checks the rules in order, and the other is free for a hover.
        self.executor = ThreadPoolExecutor(2)
        self.submit_cached = lru_cache(_JOB_CACHE_SIZE)(self._submit_job)
        self._lowering_errors: dict[Path, dict[RuleKey, Future[Any]]] = {}
        self._published: dict[Path, list[types.Diagnostic]] = {}
        self._refresh_task: asyncio.Task[None] | None = None

    @property
    def converter(self) -> ProtocolConverter:
        return ProtocolConverter(self.workspace.position_codec, self.uris)

    def list_root_paths(self) -> list[Path]:
        uris = [*self.workspace.folders, self.workspace.root_uri]
        return [Path(path) for uri in dict.fromkeys(uris) if uri and (path := to_fs_path(uri))]

    def get_path(self, uri: str) -> Path:
        """A buffer without a file gets a path in the first root directory."""
        directory = next(iter(self.list_root_paths()), Path())
        return resolve_path(to_fs_path(uri) or directory / quote(uri, safe=""))

    def analyze_uri(self, uri: str) -> Analysis:
        return self.files.analyze_file(self.get_path(uri))

    def update_buffer(self, uri: str) -> None:
        path = self.get_path(uri)
        self.uris[path] = uri
        self.files.buffers[path] = self.workspace.get_text_document(uri).source
        self._published.pop(path, None)
        self._publish_diagnostics(path)
        self.schedule_refresh()

    def close_buffer(self, uri: str) -> None:
        path = self.get_path(uri)
        for entries in (self.uris, self.files.buffers, self._published, self._lowering_errors):
            entries.pop(path, None)
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
        self.schedule_refresh()

    def schedule_refresh(self) -> None:
        if self._refresh_task:
            self._refresh_task.cancel()
        self._refresh_task = asyncio.create_task(self._refresh_documents())

    def _submit_job(self, function: Callable[..., Any], *arguments: Hashable) -> Future[Any]:
        return self.executor.submit(function, *arguments)

    async def _refresh_documents(self) -> None:
        """Fill the cache of formatting, lower the rules that have changed, and prepare hovers."""
        await asyncio.sleep(_DEBOUNCE_SECONDS)
        for path in list(self.uris):
            await wait_for_job(self.executor.submit(self.files.load_document(path).format_text))
        keys: list[RuleKey] = []
        for path in list(self.uris):
            previous_jobs = self._lowering_errors.setdefault(path, {})
            self._publish_diagnostics(path)
            path_keys = self.files.analyze_file(path).rule_keys
            jobs = {key: previous_jobs[key] for key in path_keys if key in previous_jobs}
            self._lowering_errors[path] = jobs
            for key in path_keys:
                if key not in jobs:
                    jobs[key] = self.executor.submit(find_lowering_errors, key)
                await wait_for_job(jobs[key])
            self._publish_diagnostics(path)
            keys += path_keys
            await asyncio.sleep(0)
        for key in keys[: _JOB_CACHE_SIZE // 2]:
            await wait_for_job(self.submit_cached(profile_rule, key, False))

    def _publish_diagnostics(self, path: Path) -> None:
        analysis, jobs = self.files.analyze_file(path), self._lowering_errors.get(path, {})
        # An error in a helper is found through each of its callers.
        lowering_errors = {
            (error.code, analysis.relocate_diagnostic(error).span): error
            for job in map(jobs.get, analysis.rule_keys if jobs else ())
            if job and job.done() and not job.exception()
            for error in job.result()
        }
        diagnostics = [
            self.converter.convert_diagnostic(analysis, diagnostic)
            for diagnostic in (*analysis.diagnostics, *lowering_errors.values())
        ]
        if diagnostics != self._published.get(path):
            self._published[path], uri = diagnostics, self.uris[path]
            document_version = self.workspace.get_text_document(uri).version
            self.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(uri, diagnostics, document_version)
            )


async def wait_for_job(job: Future[Any], timeout: float | None = None) -> None:
    """Neither the timeout nor a cancellation of the caller cancels `job`."""
    if not job.done():
        await asyncio.wait([asyncio.wrap_future(job)], timeout=timeout)

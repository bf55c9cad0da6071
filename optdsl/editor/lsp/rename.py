"""Renames a symbol in all the files that can see it, unless that could change a rule's meaning."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from optdsl.diagnostics.errors import Error
from optdsl.diagnostics.source import Source, Span
from optdsl.editor.lsp.documents import Document
from optdsl.editor.lsp.symbols import BUILTIN_VALUES, Symbol, find_bindings, list_occurrences
from optdsl.editor.lsp.workspace import Analysis, Workspace, resolve_path
from optdsl.editor.rule_files import find_rule_files
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic import modules
from optdsl.frontend.semantic.builtins import FUNCTIONS, RESERVED
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.frontend.syntax.parser import list_tokens
from optdsl.frontend.syntax.source_files import UnreadableFileError
from optdsl.frontend.syntax.tokenizer import is_valid_name

_USE_STATEMENT = re.compile(r"""(?m)^[^\S\n]*+use\s*["']""")


def get_renamable_owner(symbol: Symbol) -> syntax.Declaration:
    """Raise `Error` unless one of the user's declarations owns `symbol`."""
    if symbol.owner is None:
        raise Error(f"cannot rename `{symbol.name}`: it is built-in or undefined")
    source_name = symbol.owner.span.source.name
    is_library_file = Path(source_name).is_relative_to(resolve_path(modules.LIBRARY_DIRECTORY))
    if is_library_file or source_name.startswith(modules.LIBRARY_SOURCE_PREFIX):
        raise Error(f"cannot rename `{symbol.name}`: it belongs to the standard library")
    return symbol.owner


def plan_rename(
    workspace: Workspace, roots: Iterable[Path], symbol: Symbol, new_text: str
) -> dict[Document, list[Span]]:
    """Return the spans to replace with `new_text`, or raise `Error` with the reason to refuse."""
    owner, new_name = get_renamable_owner(symbol), _normalize_name(new_text)
    is_argument = symbol.namespace == "value" and (
        find_bindings(owner)[symbol.name].role == "argument"
    )
    is_shared = is_argument or symbol.namespace == "function"
    analyses = [workspace.analyze_file(Path(owner.span.source.name))]
    if is_shared:
        analyses = _add_importers(workspace, roots, analyses[0])
    for analysis in analyses:
        _check_syntax(analysis.document, symbol.name, None if is_shared else owner)
    if new_name != symbol.name:
        if symbol.namespace == "function":
            _check_function_name(analyses, new_name)
        else:
            _check_value_name(owner, symbol.name, new_name)
        if is_argument:
            _check_wrappers(analyses, owner, {symbol.name, new_name})
    edits = {analysis.document: _find_spans(analysis, symbol) for analysis in analyses}
    _check_result(workspace, analyses, edits, new_text)
    return {document: spans for document, spans in edits.items() if spans}


def _normalize_name(text: str) -> str:
    if is_valid_name(text) and len(text) <= limits.MAX_NAME_LENGTH:
        token = list_tokens(Source("", text), DiagnosticCollector())[0]
        if token.type == "NAME" and token.text not in (*RESERVED, "_"):
            return token.text
    raise Error(f"`{text}` is not a valid name; expected an identifier that is not reserved")


def _add_importers(workspace: Workspace, roots: Iterable[Path], target: Analysis) -> list[Analysis]:
    """Return `target`, then each open or workspace file that imports it, directly or not."""
    paths = {resolve_path(path) for root in roots for path in find_rule_files(root)}
    analyses = [target]
    for path in sorted(paths.union(workspace.buffers) - {target.document.path}):
        with suppress(UnreadableFileError):
            if _USE_STATEMENT.search(workspace.read_text(path).lstrip("\ufeff")):
                analysis = workspace.analyze_file(path)
                analyses += [analysis] * (target.document in analysis.documents)
    return analyses


def _check_syntax(document: Document, name: str, scope: syntax.Declaration | None) -> None:
    """Refuse if text that does not parse may contain `name`. `scope` limits the search."""
    for section in document.sections:
        if section.errors and (scope is None or scope in section.file.declarations):
            text = unicodedata.normalize("NFKC", section.source.text)
            if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text):
                raise Error(
                    f"cannot rename `{name}`: fix the syntax errors in {document.path.name}"
                )


def _check_function_name(analyses: Sequence[Analysis], new_name: str) -> None:
    if new_name in FUNCTIONS or modules.find_library_definition(new_name):
        raise Error(f"`{new_name}` is the name of a built-in function or a library rule")
    for analysis in analyses:
        if other := analysis.module.definitions.get(new_name):
            file_name = Path(other.module.source.name).name
            raise Error(f"`{new_name}` is already declared in {file_name}")
        for definition in analysis.module.local_definitions:
            if any(x.function.text == new_name for x in walk.find_calls(definition.declaration)):
                raise Error(f"`{definition.declaration.name.text}` already calls a `{new_name}`")


def _check_value_name(owner: syntax.Declaration, name: str, new_name: str) -> None:
    bindings = find_bindings(owner)
    nodes = list(walk.iter_nodes(owner))
    if new_name in BUILTIN_VALUES:
        raise Error(f"`{new_name}` is the name of a built-in value")
    if new_name in bindings or any(
        isinstance(node, syntax.Name) and node.text == new_name for node in nodes
    ):
        raise Error(f"`{owner.name.text}` already has a value named `{new_name}`")
    binding = bindings[name]
    if name in BUILTIN_VALUES and binding.role != "argument":
        statement = next((node for node in owner.body if node.span == binding.span), None)
        # After a conditional assignment, or as in `size += 1`, one name is also the built-in.
        if statement is None or any(x is binding.name for x in walk.iter_nodes(statement)):
            raise Error(f"cannot rename `{name}`: on some paths it is the built-in `{name}`")


def _check_wrappers(
    analyses: Sequence[Analysis], owner: syntax.Declaration, names: set[str]
) -> None:
    """Refuse if a wrapper may access the argument, as in `inner.lr`, which has no fixed owner."""
    for analysis in analyses:
        for definition in analysis.module.local_definitions:
            if owner.kind == "optimizer" and owner in _list_passed_declarations(definition):
                for wrapper in modules.collect_reachable_definitions([definition]):
                    if accessed := names.intersection(_list_inner_arguments(wrapper)):
                        raise Error(
                            f"`{wrapper.declaration.name.text}` accesses `{min(accessed)}` of its"
                            f" inner optimizer, which may be `{owner.name.text}`"
                        )


def _list_passed_declarations(definition: modules.Definition) -> Iterator[syntax.Declaration]:
    for call in walk.find_calls(definition.declaration):
        for value in (argument.value for argument in call.arguments):
            if isinstance(value, syntax.Call) and (
                callee := definition.module.resolve_name(value.function.text)
            ):
                yield callee.declaration


def _list_inner_arguments(definition: modules.Definition) -> Iterator[str]:
    value_spans = {
        x.node.span for x in list_occurrences(definition) if x.symbol.namespace == "value"
    }
    for node in walk.iter_nodes(definition.declaration):
        if isinstance(node, syntax.ArgumentAccess):
            yield node.name.text
        elif isinstance(node, syntax.Call) and node.function.span in value_spans:
            yield from (argument.keyword.text for argument in node.arguments if argument.keyword)


def _find_spans(analysis: Analysis, symbol: Symbol) -> list[Span]:
    """Return the occurrences in order, as spans of the whole document."""
    document = analysis.document
    offsets = {
        (start + occurrence.span.start, start + occurrence.span.end)
        for definition in analysis.module.local_definitions
        for start in [document.start_offsets[definition.declaration.span.source]]
        for occurrence in list_occurrences(definition)
        if occurrence.symbol == symbol
    }
    return [Span(document.source, start, end) for start, end in sorted(offsets)]


def _check_result(
    workspace: Workspace,
    analyses: Sequence[Analysis],
    edits: dict[Document, list[Span]],
    new_text: str,
) -> None:
    """Refuse if the renamed files have a new error, such as an argument named like an option."""
    buffers = {}
    for document, spans in edits.items():
        starts = [0, *(span.end for span in spans)]
        stops = [*(span.start for span in spans), None]
        parts = (document.source.text[a:b] for a, b in zip(starts, stops, strict=True))
        buffers[document.path] = new_text.join(parts)
    renamed = workspace.copy_with_buffers(buffers)
    for analysis in analyses:
        errors = [x for x in renamed.analyze_file(analysis.document.path).diagnostics if x.is_error]
        new_codes = Counter(x.code for x in errors) - Counter(x.code for x in analysis.diagnostics)
        if error := next((error for error in errors if error.code in new_codes), None):
            raise Error(f"the new name would cause an error: {error.message}")

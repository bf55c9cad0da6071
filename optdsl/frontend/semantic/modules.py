"""Loads and checks rule modules, follows `use` imports, and parses the library on demand."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic, Note
from optdsl.diagnostics.errors import Error
from optdsl.diagnostics.source import Source, Span
from optdsl.frontend import limits
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic.callees import CalleeTable
from optdsl.frontend.semantic.checker import check_declarations
from optdsl.frontend.semantic.library_index import LibraryIndex
from optdsl.frontend.semantic.lint import lint_declaration
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.frontend.syntax.parser import parse_source, try_parse_source
from optdsl.frontend.syntax.source_files import (
    UnreadableFileError,
    decode_source,
    get_file_id,
    make_source,
    read_source_bytes,
)

LIBRARY_DIRECTORY = Path(__file__).parents[2] / "library"
LIBRARY_SOURCE_PREFIX = "optdsl/library/"
LIBRARY_INDEX = LibraryIndex(
    LIBRARY_DIRECTORY, is_checkout=(LIBRARY_DIRECTORY.parents[1] / "pyproject.toml").exists()
)


@dataclass(frozen=True, eq=False)
class Definition:
    """A declaration and the module in which its calls are resolved."""

    declaration: syntax.Declaration
    module: Module

    def __repr__(self) -> str:
        return f"<{self.declaration.kind} {self.declaration.name.text} at {self.declaration.span}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_definition, (self.module, self.declaration.name.text)


class Module:
    """The declarations of one file, and those that its `use` statements import."""

    is_library = False

    def __init__(
        self,
        source: Source,
        declarations: Iterable[syntax.Declaration],
        used: Iterable[Definition] = (),
        warnings: Iterable[Diagnostic] = (),
    ) -> None:
        self.source = source
        self.local_definitions = tuple(
            Definition(declaration, self) for declaration in declarations
        )
        self.definitions = {
            definition.declaration.name.text: definition
            for definition in (*used, *self.local_definitions)
        }
        self.warnings = tuple(warnings)

    def resolve_name(self, name: str) -> Definition | None:
        """Return the definition that `name` refers to, or None for a built-in or unknown name."""
        return self.definitions.get(name) or find_library_definition(name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        used = [
            definition for definition in self.definitions.values() if definition.module is not self
        ]
        return Module, (
            self.source,
            [definition.declaration for definition in self.local_definitions],
            used,
            self.warnings,
        )


class _LibraryModule(Module):
    is_library = True

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by a public rule name, which stays valid if the library's files are reorganized.
        public_name = next(name for name in self.definitions if not name.startswith("_"))
        return _get_library_module, (public_name,)


def get_rule_arguments(definition: Definition) -> tuple[syntax.Parameter, ...]:
    """Return the hyperparameters: all parameters but the first of a transform or schedule."""
    declaration = definition.declaration
    return declaration.parameters[declaration.kind in ("transform", "schedule") :]


def _get_definition(module: Module, name: str) -> Definition:
    return module.definitions[name]


def _build_callee_table(module: Module, is_complete: bool) -> CalleeTable:
    def resolve_declaration(name: str) -> syntax.Declaration | None:
        definition = module.resolve_name(name)
        return definition.declaration if definition else None

    return CalleeTable(resolve_declaration, module.definitions, list_library_names, is_complete)


def load_file(path: str | os.PathLike[str]) -> Module:
    """Load and check a rule file.

    Raises `RuleError` with all independent errors, or `Error` if the file cannot be read.
    """
    loader = ModuleLoader()
    try:
        return loader.finish_loading(loader.load_file(Path(path)))
    except UnreadableFileError as error:
        raise Error(f"cannot read `{path}`: {error}") from None


def load_text(
    text: str, name: str = "<string>", inherited_definitions: Iterable[Definition] = ()
) -> Module:
    """Like `load_file`, with `use` paths relative to the working directory.

    `inherited_definitions`, such as those of earlier notebook cells, are in scope unless `text`
    shadows them.
    """
    loader = ModuleLoader()
    loader.collector.add_source_bytes(len(text), name)
    return loader.finish_loading(
        loader.load_source(make_source(name, text), Path(), inherited_definitions)
    )


class ModuleLoader:
    """Loads a file and, once each, the files that it imports.

    The methods return None for a file that could not be loaded completely.
    """

    def __init__(self) -> None:
        self.collector = DiagnosticCollector()
        self.loaded: dict[Hashable, Module | None] = {}
        self.loading: dict[Hashable, Path] = {}

    def finish_loading(self, module: Module | None) -> Module:
        self.collector.raise_errors()
        assert module is not None
        return module

    def identify_file(self, path: Path) -> Hashable:
        return get_file_id(path)

    def load_file(self, path: Path) -> Module | None:
        file_id = self.identify_file(path)
        content = read_source_bytes(path)
        self.collector.add_source_bytes(len(content), str(path))
        self.loading[file_id] = path
        source = decode_source(str(path), content, self.collector)
        # `use` paths in a symbolic link are relative to its target, so that every path to the file
        # gives the same module.
        directory = path.resolve().parent if path.is_symlink() else path.parent
        self.loaded[file_id] = self.load_source(source, directory) if source else None
        del self.loading[file_id]
        return self.loaded[file_id]

    def load_source(
        self, source: Source, directory: Path, inherited_definitions: Iterable[Definition] = ()
    ) -> Module | None:
        if (file := try_parse_source(self.collector, source)) is None:
            return None
        module, is_complete = self.link_module(source, file, directory, inherited_definitions)
        self.check_module(module, is_complete)
        return module if is_complete else None

    def link_module(
        self,
        source: Source,
        file: syntax.File,
        directory: Path,
        inherited_definitions: Iterable[Definition] = (),
    ) -> tuple[Module, bool]:
        """Return the module, and whether all of its `use` statements have been loaded."""
        modules = [(use, self.load_used_file(use, directory)) for use in file.uses]
        used = [*inherited_definitions, *self._merge_definitions(modules, file.declarations)]
        warnings = [
            warning
            for declaration in file.declarations
            for warning in lint_declaration(declaration)
        ]
        module = Module(source, file.declarations, used, warnings[: limits.MAX_DIAGNOSTICS])
        return module, all(used_module for _, used_module in modules)

    def check_module(self, module: Module, is_complete: bool) -> None:
        declarations = [definition.declaration for definition in module.local_definitions]
        check_declarations(declarations, _build_callee_table(module, is_complete), self.collector)

    def load_used_file(self, use: syntax.Use, directory: Path) -> Module | None:
        path = directory / use.path
        try:
            file_id = self.identify_file(path)
            if file_id in self.loaded:
                return self.loaded[file_id]
            if file_id in self.loading:
                self._report_cycle(use, file_id)
                return None
            if len(self.loading) > limits.MAX_USE_DEPTH:
                self.collector.raise_limit_error(
                    f"`use` nests more than {limits.MAX_USE_DEPTH} deep", use.span
                )
            if len(self.loading) + len(self.loaded) > limits.MAX_USED_FILES:
                self.collector.raise_limit_error(
                    f"the rules use more than {limits.MAX_USED_FILES} files", use.span
                )
            return self.load_file(path)
        except UnreadableFileError as error:
            message = f"cannot read `{str(path)[:500]}`: {error}"
            fix = "the path is relative to the file that contains the `use`"
            self.collector.add_error(Code.USE_UNREADABLE, message, use.span, fix)
            return None

    def _report_cycle(self, use: syntax.Use, file_id: Hashable) -> None:
        cycle = [
            *list(self.loading.values())[list(self.loading).index(file_id) :],
            self.loading[file_id],
        ]
        message = "circular `use`: " + " -> ".join(path.name for path in cycle)
        self.collector.add_error(
            Code.USE_CYCLE, message, use.span, "move the shared declarations to a new file"
        )

    def _merge_definitions(
        self,
        modules: Iterable[tuple[syntax.Use, Module | None]],
        declarations: Iterable[syntax.Declaration],
    ) -> list[Definition]:
        """Return the imported definitions, and report each name that is defined twice."""
        used: dict[str, Definition] = {}
        for module, use in {module: use for use, module in modules if module}.items():
            for name, definition in module.definitions.items():
                if (first := used.setdefault(name, definition)) is not definition:
                    self._report_duplicate(use.span, first.declaration, definition.declaration)
        seen = {name: definition.declaration for name, definition in used.items()}
        for declaration in declarations:
            if (previous := seen.setdefault(declaration.name.text, declaration)) is not declaration:
                self._report_duplicate(declaration.name.span, previous)
        return list(used.values())

    def _report_duplicate(self, span: Span, *others: syntax.Declaration) -> None:
        name = others[0].name.text
        notes = [Note(f"`{name}` is declared here", other.name.span) for other in others]
        message = f"`{name}` is declared twice"
        self.collector.add_error(Code.DUPLICATE, message, span, "rename one of them", *notes)


# Definitions are compared by identity, so two threads must not each parse a library file.
# It is reentrant, so that a `KeyboardInterrupt` just before its release cannot block its thread.
_LIBRARY_LOCK = threading.RLock()


def list_library_names() -> list[str]:
    return LIBRARY_INDEX.list_names()


def find_library_definition(name: str) -> Definition | None:
    if (file := LIBRARY_INDEX.find_file(name)) is None:
        return None
    with _LIBRARY_LOCK:
        return _parse_library_file(LIBRARY_INDEX, file).definitions[name]


def _get_library_module(name: str) -> Module:
    if (definition := find_library_definition(name)) is None:
        raise Error(f"this release's standard library has no `{name}`")
    return definition.module


@functools.cache
def _parse_library_file(index: LibraryIndex, file: str) -> Module:
    # Semantic checks are skipped to save start-up time; the test suite runs them.
    text = (index.directory / file).read_text(encoding="utf-8")
    source = Source(LIBRARY_SOURCE_PREFIX + file, text)
    return _LibraryModule(source, parse_source(source).declarations)


def collect_reachable_definitions(roots: Sequence[Definition]) -> list[Definition]:
    """Return `roots`, followed once each by the definitions that they call transitively."""
    reachable, seen = list(roots), set(roots)
    for definition in reachable:
        for name in walk.list_callee_names(definition.declaration):
            callee = definition.module.resolve_name(name)
            if callee and callee not in seen:
                seen.add(callee)
                reachable.append(callee)
    return reachable

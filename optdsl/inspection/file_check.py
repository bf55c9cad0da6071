"""Collect all independent diagnostics of a rule file, including a file that does not load."""

from bisect import bisect
from collections.abc import Sequence
from pathlib import Path

from optdsl.compiler.validate import find_probable_errors
from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Source
from optdsl.frontend.collector import DiagnosticCollector
from optdsl.frontend.semantic.lint import lint_declaration
from optdsl.frontend.semantic.modules import Module, load_file
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.frontend.syntax.parser import parse_source
from optdsl.frontend.syntax.source_files import decode_source, read_source_bytes

type Shapes = Sequence[tuple[int, ...]]


def collect_diagnostics(path: str, shapes: Shapes = ()) -> list[Diagnostic]:
    """Return the errors and warnings in source order. Raise `Error` if `path` cannot be read.

    Every rule must lower for each of `shapes` or, if there are none, for one of the sample shapes.
    """
    try:
        module = load_file(path)
        diagnostics = [*module.warnings, *_find_lowering_errors(module, shapes)]
    except RuleError as error:
        diagnostics = list(error.diagnostics)
        content = read_source_bytes(Path(path))
        if source := decode_source(str(Path(path)), content, DiagnosticCollector()):
            diagnostics += _check_valid_declarations(source, error.diagnostics, shapes)
    return sorted(
        diagnostics, key=lambda diagnostic: (diagnostic.span.source.name, diagnostic.span.start)
    )


def _find_lowering_errors(module: Module, shapes: Shapes) -> list[Diagnostic]:
    if not shapes:
        return find_probable_errors(module)
    # The shapes are reversed so that, among duplicates, the first shape's message is kept.
    errors = {
        (error.code, error.span): error
        for shape in reversed(shapes)
        for error in find_probable_errors(module, [shape])
    }
    return list(errors.values())


def _check_valid_declarations(
    source: Source, errors: Sequence[Diagnostic], shapes: Shapes
) -> list[Diagnostic]:
    """Check the declarations that `errors` do not touch. The others would give cascading errors."""
    if any(error.code is Code.LIMIT for error in errors):
        return []
    try:
        file = parse_source(source)
    except RuleError:
        return []
    start_offsets = [declaration.span.start for declaration in file.declarations]
    error_spans = (error.span for error in errors if error.span.source.name == source.name)
    indices = {bisect(start_offsets, span.start) - 1 for span in error_spans}
    invalid_names = {file.declarations[index].name.text for index in indices if index >= 0}
    valid = [node for node in file.declarations if node.name.text not in invalid_names]
    warnings = [warning for declaration in valid for warning in lint_declaration(declaration)]
    if file.uses:
        # Any call might resolve to an invalid declaration of an imported file.
        return warnings
    return warnings + _find_lowering_errors(
        Module(source, _exclude_callers(valid, invalid_names)), shapes
    )


def _exclude_callers(
    declarations: list[syntax.Declaration], callee_names: set[str]
) -> list[syntax.Declaration]:
    """Drop the declarations that call any of `callee_names`, directly or transitively."""
    callees = {
        node: {call.function.text for call in walk.find_calls(node)} for node in declarations
    }
    while callee_names:
        callee_names = {node.name.text for node in declarations if callees[node] & callee_names}
        declarations = [node for node in declarations if node.name.text not in callee_names]
    return declarations

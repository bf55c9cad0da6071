"""Resolves each name in a declaration to the variable or the function that it refers to."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from optdsl.diagnostics.source import Span
from optdsl.editor.lsp.workspace import Analysis
from optdsl.frontend.semantic import builtins
from optdsl.frontend.semantic.modules import Definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk

BUILTIN_VALUES = (
    *builtins.RESERVED,
    builtins.GLOBAL_STEP,
    *builtins.CONSTANTS,
    *builtins.PARAMETER_ATTRIBUTES,
)
_UNBOUND_NAMES = {*builtins.RESERVED, "_"}
_NAME_IN_PARENTHESES = re.compile(r"(?:[\s(]|#.*)*+([^\s)#]+)")


class Symbol(NamedTuple):
    namespace: Literal["value", "function"]
    name: str
    owner: syntax.Declaration | None
    """A function's declaration, or the one that binds a value. None if built-in or unknown."""


class Occurrence(NamedTuple):
    node: syntax.Name
    symbol: Symbol

    @property
    def span(self) -> Span:
        """Unlike the node's span, it excludes any parentheses."""
        span = self.node.span
        match = _NAME_IN_PARENTHESES.match(span.source.text, span.start, span.end)
        assert match
        return Span(span.source, *match.span(1))


class Binding(NamedTuple):
    role: Literal["argument", "state", "global state", "input", "variable"]
    name: syntax.Name
    span: Span
    """The statement, or the argument with its default. The name is visible after it."""


def find_bindings(declaration: syntax.Declaration) -> dict[str, Binding]:
    """Return the first binding of each local name."""
    bindings = [
        Binding("argument", x.name, x.name.span.extend_to((x.default or x.name).span))
        for x in declaration.parameters
    ]
    for node in walk.iter_nodes(declaration):
        if isinstance(node, syntax.StateStatement):
            bindings.append(
                Binding("global state" if node.is_global else "state", node.name, node.span)
            )
        elif isinstance(node, syntax.Input):
            bindings.append(Binding("input", node.name, node.span))
        bindings += [Binding("variable", x, node.span) for x in walk.list_assigned_names(node)]
    return {
        binding.name.text: binding
        for binding in reversed(bindings)
        if binding.name.text not in _UNBOUND_NAMES
    }


def list_occurrences(definition: Definition) -> list[Occurrence]:
    """List the names in a declaration. A target such as that of `x += 1` appears twice."""
    declaration = definition.declaration
    bindings = find_bindings(declaration)

    def resolve_value(name: syntax.Name, is_read: bool = False) -> Occurrence:
        binding = bindings.get(name.text)
        is_local = binding and not (
            is_read and name.text in BUILTIN_VALUES and name.span.start < binding.span.end
        )
        return Occurrence(name, Symbol("value", name.text, declaration if is_local else None))

    name = declaration.name
    occurrences = [Occurrence(name, Symbol("function", name.text, declaration))]
    occurrences += [resolve_value(parameter.name) for parameter in declaration.parameters]
    statement_call = None
    for node in walk.iter_nodes(declaration):
        occurrences += [resolve_value(x) for x in walk.list_assigned_names(node) if x.text != "_"]
        match node:
            case syntax.Name():
                occurrences.append(resolve_value(node, is_read=True))
            case syntax.StateStatement() | syntax.Input():
                occurrences.append(resolve_value(node.name))
            case syntax.CallStatement():
                statement_call = node.call
            case syntax.Call() if _calls_argument(definition, node, node is statement_call):
                occurrences.append(resolve_value(node.function))
            case syntax.Call():
                occurrences += _resolve_call(definition, node)
    return occurrences


def _calls_argument(definition: Definition, call: syntax.Call, is_statement: bool) -> bool:
    """Whether `call` is of an inner optimizer, as in `inner()` and `inner(lr = rate)`."""
    name, declaration = call.function.text, definition.declaration
    if declaration.kind != "optimizer" or all(x.name.text != name for x in declaration.parameters):
        return False
    callee = definition.module.resolve_name(name)
    if not is_statement:
        return callee is None and name not in builtins.FUNCTIONS
    return not (call.arguments and callee and callee.declaration.kind == "optimizer")


def _resolve_call(definition: Definition, call: syntax.Call) -> Iterator[Occurrence]:
    callee = definition.module.resolve_name(call.function.text)
    owner = callee.declaration if callee else None
    yield Occurrence(call.function, Symbol("function", call.function.text, owner))
    parameter_names = {x.name.text for x in owner.parameters} - _UNBOUND_NAMES if owner else ()
    for argument in call.arguments:
        if argument.keyword and argument.keyword.text in parameter_names:
            yield Occurrence(argument.keyword, Symbol("value", argument.keyword.text, owner))


def find_definition_at(analysis: Analysis, offset: int) -> tuple[Definition | None, int]:
    """Return the declaration around `offset`, and the offset in the declaration's source."""
    if found := analysis.document.find_section(offset):
        section, offset = found
        for definition in analysis.module.local_definitions:
            if definition.declaration in section.file.declarations:
                return definition, offset
    return None, offset


def find_occurrence_at(analysis: Analysis, offset: int) -> tuple[Definition, Occurrence] | None:
    definition, offset = find_definition_at(analysis, offset)
    if definition:
        for occurrence in list_occurrences(definition):
            if occurrence.span.start <= offset <= occurrence.span.end:
                return definition, occurrence
    return None


def find_declaration_span(symbol: Symbol) -> Span | None:
    if symbol.owner is None:
        return None
    if symbol.namespace == "function":
        return symbol.owner.name.span
    return find_bindings(symbol.owner)[symbol.name].name.span

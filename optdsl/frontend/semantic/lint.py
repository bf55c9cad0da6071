"""Warnings about unused names, constant states and optimizers that never assign `param`."""

from collections.abc import Iterator, Sequence

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.frontend.semantic.builtins import CONSTANTS, FUNCTIONS, PARAMETER_ATTRIBUTES, RESERVED
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.walk import SyntaxNode, iter_nodes, list_assigned_names

_DETERMINISTIC_FUNCTIONS = FUNCTIONS.keys() - {"uniform", "normal"}


def lint_declaration(declaration: syntax.Declaration) -> list[Diagnostic]:
    nodes = list(iter_nodes(declaration))
    assigned: dict[str, syntax.Name] = {}
    for node in nodes:
        for target in list_assigned_names(node):
            assigned.setdefault(target.text, target)
    warnings = [
        *_find_unused_names(declaration, nodes, assigned),
        *_find_constant_states(declaration, nodes, assigned),
    ]
    calls_optimizer = any(isinstance(node, syntax.CallStatement) for node in nodes)
    if declaration.kind == "optimizer" and "param" not in assigned and not calls_optimizer:
        name = declaration.name
        message, fix = f"`{name.text}` never changes `param`", "end it with `param -= ...`"
        warnings.append(Diagnostic(Code.PARAM_NEVER_CHANGED, message, name.span, fix))
    return sorted(warnings, key=lambda warning: warning.span.start)


def _find_unused_names(
    declaration: syntax.Declaration, nodes: Sequence[SyntaxNode], assigned: dict[str, syntax.Name]
) -> Iterator[Diagnostic]:
    used = {node.text for node in nodes if isinstance(node, syntax.Name)} | set(RESERVED)
    used |= {node.call.function.text for node in nodes if isinstance(node, syntax.CallStatement)}
    # A schedule must declare the step argument even if it does not use it.
    removable_parameters = declaration.parameters[1 if declaration.kind == "schedule" else 0 :]
    arguments = {parameter.name.text: parameter.name for parameter in removable_parameters}
    declared = {
        node.name.text: node.name
        for node in nodes
        if isinstance(node, syntax.StateStatement | syntax.Input)
    }
    for text, name in (assigned | declared | arguments).items():
        if text in used or text.startswith("_"):
            continue
        fix = f"remove it, or call it `_{text}` if that is intended"
        if text in arguments:
            message = f"the argument `{text}` is never used"
            yield Diagnostic(Code.UNUSED_ARGUMENT, message, name.span, fix)
        else:
            yield Diagnostic(Code.UNUSED_VALUE, f"`{text}` is never used", name.span, fix)


def _find_constant_states(
    declaration: syntax.Declaration, nodes: Sequence[SyntaxNode], assigned: dict[str, syntax.Name]
) -> Iterator[Diagnostic]:
    arguments = (parameter.name.text for parameter in declaration.parameters)
    constant_names = {*arguments, *CONSTANTS, *PARAMETER_ATTRIBUTES} - assigned.keys()
    for state in (node for node in nodes if isinstance(node, syntax.StateStatement)):
        if state.name.text not in assigned and not _can_be_snapshot(state.value, constant_names):
            message = f"the state `{state.name.text}` is never updated"
            fix = "assign its next value, or drop `state` if it is a constant"
            yield Diagnostic(Code.STATE_NEVER_UPDATED, message, state.name.span, fix)


def _can_be_snapshot(value: syntax.Expression, constant_names: set[str]) -> bool:
    """Whether `value` may differ at a later step, so that storing its first value is useful."""
    return any(
        (isinstance(node, syntax.Name) and node.text not in constant_names)
        or (isinstance(node, syntax.Call) and node.function.text not in _DETERMINISTIC_FUNCTIONS)
        for node in iter_nodes(value)
    )

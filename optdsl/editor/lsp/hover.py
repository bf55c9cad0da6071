"""Describes a symbol in Markdown."""

import re
from collections.abc import Awaitable, Callable

from optdsl.editor.lsp.inference import RuleKey, RuleProfile
from optdsl.editor.lsp.symbols import Occurrence, find_bindings, list_occurrences
from optdsl.editor.lsp.workspace import Analysis
from optdsl.frontend.semantic.builtins import FUNCTIONS
from optdsl.frontend.semantic.declaration_rules import DECLARATION_RULES
from optdsl.frontend.semantic.modules import Definition, Module

type ProfileLoader = Callable[[RuleKey, bool], Awaitable[RuleProfile]]
"""Returns the result of `profile_rule`, or raises `TimeoutError`."""

PENDING_NOTE = "*Still compiling; hover again for the shape or the state size.*"


async def describe_occurrence(
    analysis: Analysis, definition: Definition, occurrence: Occurrence, load_profile: ProfileLoader
) -> str | None:
    symbol = occurrence.symbol
    if symbol.namespace == "function":
        summary = describe_function(analysis.module, symbol.name)
        detail = _find_state_size(analysis, symbol.name, load_profile)
    else:
        binding = find_bindings(symbol.owner)[symbol.name] if symbol.owner else None
        is_declared = binding and binding.role != "variable"
        summary = _format_code(binding.span.text if binding and is_declared else symbol.name)
        detail = _find_value_shape(analysis, definition, occurrence, load_profile)
    try:
        return "\n\n".join(filter(None, (summary, await detail))) or None
    except TimeoutError:
        return f"{summary}\n\n{PENDING_NOTE}"


def describe_function(module: Module, name: str) -> str | None:
    """Return the signature and the docstring."""
    if callee := module.resolve_name(name):
        declaration = callee.declaration
        # A docstring is plain text with code spans, and must not become links, images or HTML.
        doc = re.sub(
            r"(?<!`)(`[^`\n]+`)(?!`)|[\\`*_<\[]",
            lambda match: match[1] or f"\\{match[0]}",
            declaration.doc or "",
        )
        return f"{_format_code(declaration.span.text)}\n\n{doc}".rstrip()
    if signature := FUNCTIONS.get(name):
        parameters = [*signature.required, *(f"[{x}]" for x in signature.optional)]
        parameters += ["..."] * signature.is_variadic + [f"[{x} =]" for x in signature.keywords]
        results = f"{', '.join(signature.results)} = " * (len(signature.results) > 1)
        code = _format_code(f"{results}{name}({', '.join(parameters)})")
        return f"{code}\n\nA built-in function."
    return None


def _format_code(text: str) -> str:
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"{fence}optdsl\n{text}\n{fence}"


async def _find_state_size(
    analysis: Analysis, name: str, load_profile: ProfileLoader
) -> str | None:
    callee = analysis.module.resolve_name(name)
    is_stateful = callee and DECLARATION_RULES[callee.declaration.kind].is_stateful
    if callee and is_stateful and (key := analysis.make_rule_key(callee)):
        return (await load_profile(key, False)).state_size
    return None


async def _find_value_shape(
    analysis: Analysis, definition: Definition, occurrence: Occurrence, load_profile: ProfileLoader
) -> str | None:
    """A helper's values have the shapes that its first caller gives them."""
    declaration, symbol = definition.declaration, occurrence.symbol
    spans = [occurrence.node.span]
    binding = find_bindings(declaration).get(symbol.name)
    if binding and binding.name is occurrence.node:
        spans += [
            other.node.span for other in list_occurrences(definition) if other.symbol == symbol
        ]
    keys = [key for key in analysis.rule_keys if declaration in key.declarations]
    keys.sort(key=lambda key: key.definition.declaration is not declaration)
    for is_exhaustive in (False, True):
        for key in keys:
            values = (await load_profile(key, is_exhaustive)).values
            if description := next((values[span] for span in spans if span in values), None):
                return f"`{symbol.name}` is {description}."
    return None

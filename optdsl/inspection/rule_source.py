"""Extract a rule's source text as a self-contained file."""

import itertools
import textwrap

from optdsl.frontend.semantic.modules import Definition, find_library_definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk


def extract_rule_source(definition: Definition) -> str:
    """Return the rule after its private callees. A leading comment names its library callees."""
    included, library_names = _collect_dependencies(definition)
    parts = [_extract_declaration(dependency.declaration) for dependency in reversed(included)]
    if library_names:
        names = ", ".join(sorted(library_names))
        comment = f"From the library, which `optdsl show` also prints: {names}."
        parts.insert(0, textwrap.fill(comment, 100, initial_indent="# ", subsequent_indent="# "))
    return "\n\n".join(parts) + "\n"


def _collect_dependencies(root: Definition) -> tuple[list[Definition], set[str]]:
    """Return `root` with the callees that a new file could not resolve, and the others' names."""
    included, library_names = [root], set()
    for definition in included:
        for call in walk.find_calls(definition.declaration):
            callee = definition.module.resolve_name(call.function.text)
            if callee is None or callee in included:
                continue
            if callee is find_library_definition(call.function.text):
                library_names.add(call.function.text)
            else:
                included.append(callee)
    return included, library_names


def _extract_declaration(declaration: syntax.Declaration) -> str:
    """Return the declaration's lines, with the comments directly above it."""
    lines, start = declaration.span.source.text.split("\n"), declaration.span.line - 1
    margin = lines[start][: len(lines[start]) - len(lines[start].lstrip())]
    lines = [line.removeprefix(margin) for line in lines]
    comments = itertools.takewhile(lambda line: line.startswith("#"), reversed(lines[:start]))
    # The declaration's span covers only its header.
    last_node = declaration.body[-1] if declaration.body else declaration
    end = max(
        node.span.line + node.span.text.rstrip().count("\n") for node in walk.iter_nodes(last_node)
    )
    # A closing bracket or a comment may be on a later line than any node.
    trailing = itertools.takewhile(lambda line: line.startswith((" ", "\t", ")", "]")), lines[end:])
    return "\n".join([*lines[start - len(list(comments)) : end], *trailing]).rstrip()

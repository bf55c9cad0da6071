"""Parse a rule reference with arguments, such as `my.opt:mine(lr=0.1)`."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import isfile
from typing import Any

from optdsl.api.rules import Rule
from optdsl.cli.options import OptionAssignment, format_title
from optdsl.cli.rule_reference import find_rule
from optdsl.cli.value_parser import parse_arguments, parse_assignments
from optdsl.diagnostics.errors import Error
from optdsl.frontend.semantic.modules import get_rule_arguments
from optdsl.frontend.syntax.tokenizer import is_valid_name
from optdsl.runtime.settings.values import normalize_argument_name


@dataclass(frozen=True)
class RuleCall:
    text: str
    reference: str
    """`text` without the arguments."""
    rule: Rule
    node: ast.Call
    assignments: Sequence[OptionAssignment]

    @property
    def title(self) -> str:
        return format_title(self.text, self.assignments)

    @property
    def explicit_names(self) -> set[str]:
        """The names set in the parentheses, for the rule or for an optimizer that it wraps."""
        return set(_iterate_argument_names(self.rule, self.node))

    def build_instance(self, **defaults: Any) -> Any:
        """Instantiate the rule. Explicit arguments override `--set`, which overrides `defaults`."""
        positional, keywords = parse_arguments(self.node, self.rule.definition.module)
        defaults |= parse_assignments(self.rule, self.assignments)
        for name in self.explicit_names:
            defaults.pop(name, None)
        return self.rule(*positional, **defaults, **keywords)


def parse_rule_call(text: str, assignments: Sequence[OptionAssignment] | None) -> RuleCall:
    reference, node = _split_call(text.strip())
    return RuleCall(text.strip(), reference, find_rule(reference), node, assignments or ())


def _split_call(text: str) -> tuple[str, ast.Call]:
    """Return the rule reference and the parsed argument list."""
    path, _, name = text.rpartition(":")
    # Unlike `Path.is_file`, `isfile` accepts text that exceeds the maximum file name length.
    if "(" not in text or isfile(text) or (is_valid_name(name) and isfile(path)):  # noqa: PTH113
        return text, ast.Call(ast.Name("rule"), [], [])
    # A file name may contain parentheses too, so each opening parenthesis is tried.
    for offset in (index for index in range(1, len(text)) if text[index] == "("):
        with (
            suppress(SyntaxError, ValueError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            node = ast.parse(f"rule{_normalize_names(text[offset:])}", mode="eval").body
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                return text[:offset].strip(), node
    raise Error(f"`{text[:200]}` is neither a file nor a call such as sgd(lr=0.01, momentum=0.9)")


def _normalize_names(text: str) -> str:
    """Replace the subscript digits outside strings, which Python's parser rejects in a name."""
    return re.sub(
        r"""("[^"]*"|'[^']*')|[₀-₉]""",
        lambda match: match[1] or unicodedata.normalize("NFKC", match[0]),
        text,
    )


def _iterate_argument_names(rule: Rule, call: ast.Call) -> Iterator[str]:
    positional_arguments = get_rule_arguments(rule.definition)[: len(call.args)]
    yield from (argument.name.text for argument in positional_arguments)
    yield from (normalize_argument_name(keyword.arg) for keyword in call.keywords)
    for value in [*call.args, *(keyword.value for keyword in call.keywords)]:
        if isinstance(value, ast.Call) and isinstance(value.func, ast.Name):
            callee = rule.definition.module.resolve_name(value.func.id)
            if callee and callee.declaration.kind == "optimizer":
                yield from _iterate_argument_names(Rule(callee), value)

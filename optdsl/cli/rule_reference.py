"""Resolve a command's RULE argument, and instantiate the rule with its `--set` values."""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from optdsl.api.optimizer import Optimizer
from optdsl.api.rules import Rule, get_rule
from optdsl.cli import output
from optdsl.cli.options import OptionAssignment
from optdsl.cli.value_parser import parse_assignments
from optdsl.compiler.validate import find_definite_errors
from optdsl.diagnostics.errors import Error, RuleError
from optdsl.frontend.semantic.modules import Module, load_file
from optdsl.frontend.syntax.ast import DeclarationKind
from optdsl.frontend.syntax.tokenizer import is_valid_name


def find_rule(reference: str, suggested_kinds: Collection[DeclarationKind] = ()) -> Rule:
    """Resolve `FILE`, `FILE:NAME` or a standard rule's name. An existing file takes precedence."""
    path, _, name = reference.rpartition(":")
    if Path(reference).is_file() or not is_valid_name(name):
        return _select_default_rule(_load_module(reference))
    return get_rule(name, _load_module(path) if path else None, suggested_kinds)


def instantiate_rule(
    rule: Rule, assignments: Sequence[OptionAssignment] | None, **defaults: Any
) -> Any:
    """Return an optimizer, transform, initializer or schedule. `--set` overrides `defaults`."""
    return rule(**defaults | parse_assignments(rule, assignments or ()))


def build_optimizer(
    reference: str, assignments: Sequence[OptionAssignment] | None, **defaults: Any
) -> Optimizer:
    rule = find_rule(reference, ["optimizer"])
    if rule.kind != "optimizer":
        article = "an" if rule.kind == "initializer" else "a"
        raise Error(f"`{rule.name}` is {article} {rule.kind}, and this command needs an optimizer")
    optimizer: Optimizer = instantiate_rule(rule, assignments, **defaults)
    return optimizer


def _load_module(path: str) -> Module:
    module = load_file(path)
    if errors := find_definite_errors(module):
        raise RuleError(errors)
    output.print_diagnostics(module.warnings, sys.stderr)
    return module


def _select_default_rule(module: Module) -> Rule:
    """Return the last optimizer, else the last rule that is not a `def`, else the last `def`."""
    rules = [Rule(definition) for definition in module.local_definitions]
    if not rules:
        raise Error(f"`{module.source.name}` declares no rule")
    return max(reversed(rules), key=lambda rule: (rule.kind == "optimizer", rule.kind != "def"))

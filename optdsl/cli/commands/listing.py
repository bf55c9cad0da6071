"""`optdsl list`."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import typer

from optdsl.cli import output
from optdsl.cli.library_summary import RuleSummary, load_summaries
from optdsl.diagnostics.errors import Error


class KindChoice(StrEnum):
    OPTIMIZERS = "optimizers"
    TRANSFORMS = "transforms"
    INITIALIZERS = "initializers"
    SCHEDULES = "schedules"
    FUNCTIONS = "functions"

    @property
    def keyword(self) -> str:
        return "def" if self is KindChoice.FUNCTIONS else self.removesuffix("s")


def run_list(
    only: Annotated[KindChoice | None, typer.Argument(help="List only this kind.")] = None,
    family: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="List only this family of optimizers, such as `adam`."),
    ] = None,
    max_state_bytes: Annotated[
        float | None,
        typer.Option(
            metavar="BYTES",
            help="List only optimizers with at most this much float32 state for each weight.",
        ),
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="List only rules with all these words in their name or docstring."
        ),
    ] = None,
) -> None:
    """List the standard library."""
    rules = _filter_rules(load_summaries(), family, max_state_bytes, search or "")
    kinds = [only] if only else list(KindChoice)
    for kind in kinds:
        _print_kind(kind, [rule for rule in rules if rule.kind == kind.keyword])
    if any(rule.kind == kind.keyword for kind in kinds for rule in rules):
        output.print_line(("`optdsl show NAME` prints a rule's arguments and source.", "dim"))
    else:
        output.print_line("No rule matches.")


def _filter_rules(
    rules: Sequence[RuleSummary], family: str | None, max_state_bytes: float | None, search: str
) -> list[RuleSummary]:
    if family is not None:
        families = sorted({rule.family for rule in rules if rule.kind == "optimizer"})
        if family not in families:
            raise Error(f"`--family` must be one of {', '.join(families)}, not {family!r}")
        rules = [rule for rule in rules if rule.family == family]
    if max_state_bytes is not None:
        if math.isnan(max_state_bytes) or max_state_bytes < 0:
            raise Error(f"`--max-state-bytes` must be at least 0, not {max_state_bytes:g}")
        rules = [
            rule
            for rule in rules
            if rule.state_bytes is not None and rule.state_bytes <= max_state_bytes
        ]
    words = search.casefold().split()
    return [
        rule
        for rule in rules
        if all(word in f"{rule.name} {rule.description}".casefold() for word in words)
    ]


def _print_kind(kind: KindChoice, rules: Sequence[RuleSummary]) -> None:
    """Print one section, or one for each family of optimizers."""
    sections: dict[str, list[tuple[str, str]]] = {}
    for rule in rules:
        title, label = kind.capitalize(), f"  {rule.name}"
        if kind is KindChoice.OPTIMIZERS:
            title += f": {rule.family}"
            size = "-" if rule.state_bytes is None else f"{rule.state_bytes:g} B"
            label = f"{label:{2 + max(len(other.name) for other in rules)}} {size:>7}"
        sections.setdefault(title, []).append((label, rule.description))
    for title, rows in sorted(sections.items()):
        output.print_line((title, "bold"))
        output.print_columns(rows, "cyan")
        output.print_line()

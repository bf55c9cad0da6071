"""The kind, family, docstring and state size of each library rule.

Deriving them takes seconds, so they are stored in a generated file. Each entry has a checksum of
the files that it depends on, and is derived again if they have changed.
"""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache

import numpy as np

from optdsl.api.rules import std
from optdsl.compiler import list_optimizer_arguments
from optdsl.diagnostics.errors import Error
from optdsl.frontend.semantic import modules
from optdsl.inspection.explain import Explanation

SUMMARIES_PATH = modules.LIBRARY_DIRECTORY / "summaries.jsonl"
SAMPLE_SHAPE = (768, 768)
"""The default parameter of `optdsl explain`."""


@dataclass(frozen=True)
class RuleSummary:
    name: str
    kind: str
    family: str
    """The name of the directory that has the rule's file."""
    description: str
    state_bytes: float | None
    """For each weight. None unless the rule is an optimizer that runs with its defaults."""
    files: list[str]
    """The rule's own file, then those of its callees, relative to the library's directory."""
    checksum: int


def load_summaries() -> list[RuleSummary]:
    """Return the current summary of every rule, sorted by name."""
    lines = SUMMARIES_PATH.read_text(encoding="utf-8").splitlines()
    stored = [RuleSummary(**json.loads(line)) for line in lines]
    current = {
        summary.name: summary
        for summary in stored
        if summary.checksum == _compute_checksum(summary.files)
    }
    return [current.get(name) or derive_summary(name) for name in modules.list_library_names()]


def derive_summary(name: str) -> RuleSummary:
    definition = std[name].definition
    files = list(dict.fromkeys(map(_get_file, modules.collect_reachable_definitions([definition]))))
    explanation = explain_rule(name)
    return RuleSummary(
        name,
        definition.declaration.kind,
        files[0].split("/")[-2],
        " ".join((definition.declaration.doc or "").split()),
        round(explanation.state_bytes / explanation.elements, 2) if explanation else None,
        files,
        _compute_checksum(files),
    )


@cache
def explain_rule(name: str) -> Explanation | None:
    """Explain an optimizer with its defaults, on one float32 matrix. A wrapper gets plain SGD."""
    rule = std[name]
    if rule.kind != "optimizer":
        return None
    inner = {key: std.sgd() for key in list_optimizer_arguments(rule.definition)}
    weights = {"weight": np.broadcast_to(np.float32(0), SAMPLE_SHAPE)}
    try:
        explanation: Explanation = rule(**inner, backend="numpy").explain(weights)
    except Error:  # It has a required argument, or needs other parameters.
        return None
    return explanation


def render_summaries(summaries: Iterable[RuleSummary]) -> str:
    """Return the content of `SUMMARIES_PATH`."""
    return "".join(json.dumps(asdict(summary)) + "\n" for summary in summaries)


def _get_file(definition: modules.Definition) -> str:
    return definition.module.source.name.removeprefix(modules.LIBRARY_SOURCE_PREFIX)


def _compute_checksum(files: Iterable[str]) -> int:
    return zlib.crc32("\0".join(map(_read_file, files)).encode())


@cache
def _read_file(file: str) -> str:
    try:
        return (modules.LIBRARY_DIRECTORY / file).read_text(encoding="utf-8")
    except FileNotFoundError:
        return ""

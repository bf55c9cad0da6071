"""Decides whether a rule permits gradient release, and names the line that prevents it."""

from collections.abc import Sequence

from optdsl.compiler.finite_check import CheckedRule, describe_line
from optdsl.frontend.lowering.request import LoweredRule
from optdsl.ir.labels import SIBLING_PREFIX
from optdsl.ir.ops import MODEL_EVALUATION_OPS, Op
from optdsl.planner.release import find_blocking_reduction, split_plans

__all__ = ["describe_release_blocker", "split_plans"]


def describe_release_blocker(rules: Sequence[LoweredRule]) -> str | None:
    """Return why a model with these rules needs all of its gradients at once, if it does."""
    programs = [rule.unchecked_program or rule.program for rule in rules]
    inputs = (node for program in programs for node in program.get_leaves(Op.INPUT))
    causes = {
        "the rule evaluates the model again": [
            node.span for program in programs for node in program.get_leaves(*MODEL_EVALUATION_OPS)
        ],
        "the rule reads another parameter": [
            node.span for node in inputs if node.label.startswith(SIBLING_PREFIX)
        ],
    }
    if not any(causes.values()) and (reduction := find_blocking_reduction(programs)):
        causes["the update needs a reduction over the whole model"] = [reduction.span]
    causes["an index is tested for every parameter before the first store"] = [
        check.span for rule in rules if isinstance(rule, CheckedRule) for check in rule.index_checks
    ]
    for cause, spans in causes.items():
        if spans:
            return f"{cause}, at {describe_line(spans[0])}" if spans[0] else cause
    return None

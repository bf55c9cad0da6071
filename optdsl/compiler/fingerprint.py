"""Summarizes what a lowered rule computes, so that two lowerings can be compared."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from optdsl.frontend.lowering.request import LoweredRule
from optdsl.ir.evaluate import fold_operation
from optdsl.ir.nodes import Node, collect_ancestors, rewrite_program
from optdsl.ir.ops import Op
from optdsl.passes.dead_code import eliminate_dead_code

_COMPARISON_OPS = (Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL)


class RuleSummary(NamedTuple):
    fingerprint: int
    """A structural hash of the live code."""
    argument_keys: frozenset[str]
    """The numeric arguments that the live code reads."""


@functools.lru_cache(maxsize=64)
def summarize_rule(lowered: LoweredRule, after_first_step: bool) -> RuleSummary:
    """With `after_first_step`, omit the initial values of states and other first-step code."""
    outputs, roots = [], []
    for program in filter(None, (lowered.program, lowered.evaluation_program)):
        if after_first_step and program is lowered.program:
            program = rewrite_program(program, _remove_first_step_branch)
        program = eliminate_dead_code(program)
        outputs += [output.target for output in program.outputs]
        roots += program.get_roots()
    fingerprint = compute_fingerprint(outputs + roots, ignores_fill_values=after_first_step)
    return RuleSummary(fingerprint, collect_argument_keys(roots))


def collect_argument_keys(roots: Iterable[Node]) -> frozenset[str]:
    nodes = collect_ancestors(roots)
    return frozenset(node.label for node in nodes if node.op in (Op.ARGUMENT, Op.SCHEDULED))


def compute_fingerprint(roots: list[Node], ignores_fill_values: bool = False) -> int:
    """Return a hash that depends on the structure of the nodes, not on their identity."""
    hashes: dict[Node, int] = {}
    for node in collect_ancestors(roots):
        # The value is hashed as text, because hash(-1.0) equals hash(-2.0).
        value = "" if ignores_fill_values and node.op is Op.STATE else repr(node.value)
        attributes = (node.key, node.type, value, node.axis, node.result_index, node.extent)
        operand_hashes = (hashes[operand] for operand in node.operands)
        hashes[node] = hash((attributes, node.product_dtype, *operand_hashes))
    return hash(tuple(hashes[root] for root in roots))


def _remove_first_step_branch(node: Node) -> Node:
    """Resolve a branch that compares a counter with a constant which the first step has passed."""
    if not node.is_branch or node.operands[0].op not in _COMPARISON_OPS:
        return node
    condition, then_value, else_value = node.operands
    for counter, constant in (condition.operands, condition.operands[::-1]):
        minimum = _get_second_step_value(counter)
        if minimum is not None and constant.op is Op.CONSTANT and constant.value < minimum:
            values = [minimum if x is counter else constant.value for x in condition.operands]
            return then_value if fold_operation(condition.op, values) else else_value
    return node


def _get_second_step_value(node: Node) -> float | None:
    """Return the value at the second step of a counter, or of `step`, which is a counter plus 1."""
    if node.op is Op.COUNT:
        return 1
    if node.op is Op.ADD and [operand.op for operand in node.operands] == [Op.COUNT, Op.CONSTANT]:
        return 1 + node.operands[1].value
    return None

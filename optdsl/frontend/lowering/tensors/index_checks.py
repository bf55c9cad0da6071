"""Builds a run-time test for each index that is not provably valid."""

import math
from collections.abc import Sequence
from functools import reduce

from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.request import IndexCheck
from optdsl.ir.intervals import IntervalAnalysis
from optdsl.ir.nodes import (
    Node,
    Output,
    Program,
    make_constant,
    make_elementwise,
    replace_outputs,
)
from optdsl.ir.ops import Op
from optdsl.ir.updates import CHECKED_INDEX
from optdsl.passes.dead_code import eliminate_dead_code

# Each analysis takes time linear in the program. Further indices are checked at run time.
_MAX_ANALYZED_NODES = 250_000


def add_index_checks(
    graph: GraphBuilder, program: Program, state_outputs: Sequence[Output]
) -> tuple[Program, tuple[IndexCheck, ...]]:
    """Return the checks, and `program` with NaN as its result if one of them fails.

    The NaN is for code that cannot raise, such as an emitted module. `state_outputs` has the value
    that an update assigns to each state.
    """
    if all(node.label != CHECKED_INDEX for node in program.body):
        return program, ()
    next_values = {out.target: out.value for out in state_outputs if out.target.op is Op.STATE}
    checks, budget = [], _MAX_ANALYZED_NODES
    for node in eliminate_dead_code(program).body:
        if node.op in (Op.TAKE, Op.PUT) and node.label == CHECKED_INDEX:
            assert node.axis is not None and node.span
            indices = node.operands[-1]
            indices = indices.operands[0] if indices.op is Op.BROADCAST else indices
            length = Node(Op.LENGTH, extent=node.operands[0].shape[node.axis])
            if budget > 0:
                analysis = IntervalAnalysis(indices, next_values, graph.evaluate_node)
                budget -= analysis.cost
                if analysis.is_valid_index(length):
                    graph.guards.update(analysis.static_values)
                    continue
            checks.append(IndexCheck(_build_failure_test(indices, length), node.span))
    return _add_nan_results(program, checks) if checks else program, tuple(checks)


def _build_failure_test(indices: Node, length: Node) -> Node:
    tests = [
        make_elementwise(Op.EQUAL, indices, make_elementwise(Op.FLOOR, indices)),
        make_elementwise(Op.GREATER_EQUAL, indices, make_elementwise(Op.NEGATE, length)),
        make_elementwise(Op.LESS, indices, length),
    ]
    is_invalid = make_elementwise(Op.NOT, _combine_tests(Op.AND, tests))
    if not is_invalid.is_tensor:
        return is_invalid
    maximum = Node(Op.AMAX, (make_elementwise(Op.NUMBER, is_invalid),))
    return make_elementwise(Op.GREATER, maximum, make_constant(0))


def _combine_tests(op: Op, tests: Sequence[Node]) -> Node:
    return reduce(lambda left, right: make_elementwise(op, left, right), tests)


def _add_nan_results(program: Program, checks: Sequence[IndexCheck]) -> Program:
    has_failed = _combine_tests(Op.OR, [check.has_failed for check in checks])

    def replace_result(output: Output) -> Output:
        if output.target.op not in (Op.PARAM, Op.RESULT):
            return output
        nan = make_constant(math.nan)
        nans = Node(Op.BROADCAST, (nan,), output.value.type) if output.value.is_tensor else nan
        return Output(output.target, make_elementwise(Op.SELECT, has_failed, nans, output.value))

    return replace_outputs(program, list(map(replace_result, program.outputs)))

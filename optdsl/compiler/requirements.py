"""Turns a rule's requirements on scheduled arguments into IR, for steps that run without Python."""

import functools
from collections.abc import Mapping, Sequence

from optdsl.frontend.lowering.request import LoweredRule
from optdsl.ir.evaluate import Evaluator
from optdsl.ir.nodes import (
    Node,
    Output,
    Program,
    collect_ancestors,
    make_constant,
    make_elementwise,
    replace_outputs,
    rewrite_program,
)
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import DType


def build_requirement_program(
    check: Node, argument_values: Mapping[str, float], shape: Sequence[int]
) -> Program:
    """Return a program of the scheduled arguments that gives 1 if `check` fails, and else 0."""
    value = make_elementwise(Op.NUMBER, make_elementwise(Op.NOT, check))
    output = Output(Node(Op.RESULT, storage=DType.FLOAT32), value)
    program = Program(
        "require", DType.FLOAT32, (), tuple(collect_ancestors([value])), (output,), {}
    )
    evaluate_node = Evaluator(argument_values, shape)

    def replace_static_node(node: Node) -> Node:
        is_static = node.binding_time <= BindingTime.ATTRIBUTE
        return make_constant(evaluate_node(node), node.type.is_boolean) if is_static else node

    return rewrite_program(program, replace_static_node)


@functools.lru_cache(maxsize=256)
def add_nan_on_failure(lowered: LoweredRule) -> Program:
    """Return a schedule's program, giving NaN where a requirement on an inner schedule fails."""
    program = lowered.program
    *other_outputs, result = program.outputs
    value = result.value
    for check in lowered.step_checks:
        value = make_elementwise(Op.SELECT, check, value, make_constant(float("nan")))
    return replace_outputs(program, [*other_outputs, Output(result.target, value)])

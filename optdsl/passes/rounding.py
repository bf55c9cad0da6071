"""Inserts stochastic rounding before every store to a format of 16 bits or fewer."""

from dataclasses import replace

from optdsl.ir.nodes import STEP_LABEL, Node, Output, Program, replace_outputs
from optdsl.ir.ops import Op

_MAX_BRANCH_DEPTH = 4


def insert_stochastic_rounding(program: Program) -> Program:
    if all(output.target.op is not Op.COUNT for output in program.outputs):
        return program
    step_counter = next(
        leaf for leaf in program.state_nodes if leaf.op is Op.COUNT and leaf.label == STEP_LABEL
    )

    def round_value(value: Node, target: Node, depth: int) -> Node:
        is_low_precision = target.storage is not None and target.storage.itemsize < 4
        if value is target or target.op is Op.RESULT or not is_low_precision:
            return value
        if value.is_branch and depth < _MAX_BRANCH_DEPTH:
            # A side that keeps the old value is not rounded, so that its store can be skipped.
            sides = [round_value(side, target, depth + 1) for side in value.operands[1:]]
            return replace(value, operands=(value.operands[0], *sides))
        return Node(
            Op.STOCHASTIC_ROUND,
            (value, step_counter),
            value.type,
            label=target.key,
            rounding_target=target.storage,
            span=value.span,
        )

    outputs = [
        Output(output.target, round_value(output.value, output.target, 0))
        for output in program.outputs
    ]
    return replace_outputs(program, outputs)

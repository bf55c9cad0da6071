"""Makes every store of a program conditional, so that a step can be skipped as a whole."""

from collections.abc import Iterable
from dataclasses import replace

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
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.updates import list_update_chain, mask_update

STEP_ENABLED = Node(Op.INPUT, label="step-enabled")
"""A scalar input that is 0 for a step that must change nothing. No rule can have this name."""


def add_enable_input(program: Program) -> Program:
    return guard_stores(program, make_elementwise(Op.NOT_EQUAL, STEP_ENABLED, make_constant(0)))


def guard_stores(
    program: Program, condition: Node, extra_outputs: Iterable[Output] = ()
) -> Program:
    """Keep the old parameter, states and counters unless the scalar `condition` is true."""
    program, guarded_targets = _guard_update_chains(program, condition)

    def guard_value(target: Node, value: Node) -> Node:
        if target.op is Op.COUNT:
            return make_elementwise(Op.AND, condition, value)
        if target.op is Op.RESULT or value is target or target in guarded_targets:
            return value
        return Node(Op.SELECT, (condition, value, target), target.type)

    outputs = [Output(out.target, guard_value(out.target, out.value)) for out in program.outputs]
    outputs += extra_outputs
    return replace_outputs(program, outputs)


def _guard_update_chains(program: Program, condition: Node) -> tuple[Program, set[Node]]:
    """Make the updates of parts of stored tensors conditional, so that they stay in place.

    Also return the leaves whose stores then need no select.
    """
    excluded = set(collect_ancestors([condition]))
    if any(node.op.kind is OpKind.GLOBAL for node in excluded):
        # The condition's reduction must remain the last one in every program of the model.
        indices = [i for i, node in enumerate(program.body) if node.op.kind is OpKind.GLOBAL]
        excluded.update(program.body[: max(indices, default=0)])
    # The first update of a chain maps to the target, and the others to None.
    updates: dict[Node, Node | None] = {}
    for output in program.outputs:
        chain = list_update_chain(output.value)
        if chain and output.target.op is not Op.RESULT and excluded.isdisjoint(chain):
            updates |= dict.fromkeys(chain) | {chain[0]: output.target}
            excluded.update(chain)
    if not updates:
        return program, set()
    originals = iter(program.body)

    def guard_update(node: Node) -> Node:
        if (original := next(originals)) not in updates:
            return node
        base, *other_operands = node.operands
        if (target := updates[original]) and base is not target:
            base = Node(Op.SELECT, (condition, base, target), target.type)
        return mask_update(replace(node, operands=(base, *other_operands)), condition)

    return rewrite_program(program, guard_update), set(filter(None, updates.values()))

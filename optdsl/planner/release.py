"""Proves that a rule can update each parameter before the other gradients exist, and plans that.

A global reduction prevents it only if a tensor depends on its result. Otherwise the plan is split:
its kernels run for a few parameters at a time, and its scalar states are stored after all of them.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from optdsl.ir.labels import REGISTER_PREFIX
from optdsl.ir.nodes import Node, Output, Program, collect_ancestors, substitute_operands
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.plan import (
    ExternCall,
    GlobalReduction,
    Kernel,
    Plan,
    Reduction,
    ScalarStage,
    SplitPlan,
    Stage,
    Store,
)
from optdsl.ir.types import DType
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.planner.fusion import plan_programs
from optdsl.planner.phases import remove_unused_global_reductions


def find_blocking_reduction(programs: Sequence[Program]) -> Node | None:
    """Return the first global reduction on which a tensor of the same step depends."""
    for program in remove_unused_global_reductions(list(map(eliminate_dead_code, programs))):
        for node in collect_ancestors(node for node in program.body if node.is_tensor):
            if node.op.kind is OpKind.GLOBAL:
                return node
    return None


@functools.lru_cache(maxsize=64)
def split_plans(plans: tuple[Plan, ...], scalar_dtype: DType) -> dict[Plan, SplitPlan]:
    """Split the plans of one model, whose backend computes scalars in `scalar_dtype`."""
    registers = [_assign_registers(plan.program, scalar_dtype) for plan in plans]
    scalar_plans = plan_programs(list(map(_build_scalar_program, plans, registers)))
    return {
        plan: SplitPlan(
            _build_tensor_plan(plan, leaves), scalar_plan, tuple(x.key for x in leaves.values())
        )
        for plan, leaves, scalar_plan in zip(plans, registers, scalar_plans, strict=True)
    }


def _collect_scalar_nodes(program: Program) -> list[Node]:
    """Return what the scalar states and global reductions need, up to the reductions of tensors."""
    roots = (root for root in program.get_roots() if not root.is_tensor)
    nodes = set(collect_ancestors(roots, stop=lambda node: node.op.kind is OpKind.REDUCTION))
    return [node for node in program.body if node in nodes]


def _assign_registers(program: Program, dtype: DType) -> dict[Node, Node]:
    reductions = (x for x in _collect_scalar_nodes(program) if x.op.kind is OpKind.REDUCTION)
    return {
        node: Node(Op.STATE, label=f"{REGISTER_PREFIX}reduction{index}", storage=dtype)
        for index, node in enumerate(reductions)
    }


def _build_scalar_program(plan: Plan, registers: dict[Node, Node]) -> Program:
    nodes, replacements = _collect_scalar_nodes(plan.program), dict(registers)
    for node in nodes:
        replacements.setdefault(node, substitute_operands(node, replacements))
    outputs = (output for output in plan.program.outputs if not output.target.is_tensor)
    states = [node for node in plan.program.state_nodes if not node.is_tensor]
    return replace(
        plan.program,
        body=tuple(replacements[node] for node in nodes),
        outputs=tuple(Output(output.target, replacements[output.value]) for output in outputs),
        state_nodes=(*states, *registers.values()),
        pinned_keys=frozenset(node.key for node in states),
    )


def _build_tensor_plan(plan: Plan, registers: dict[Node, Node]) -> Plan:
    """A new plan could fuse the reductions differently, which would change their rounding."""
    program, late_nodes = plan.program, set[Node]()
    for node in program.body:
        if node.op.kind is OpKind.GLOBAL or not late_nodes.isdisjoint(node.operands):
            late_nodes.add(node)
    tensor_outputs = (output for output in program.outputs if output.target.is_tensor)
    program = replace(
        program,
        body=tuple(node for node in program.body if node not in late_nodes),
        outputs=(*tensor_outputs, *(Output(leaf, node) for node, leaf in registers.items())),
        state_nodes=(*program.state_nodes, *registers.values()),
    )
    stages = (
        _remove_nodes(stage, late_nodes)
        for stage in plan.stages
        if not isinstance(stage, GlobalReduction)
    )
    return Plan(program, tuple(stages), plan.last_phase)


def _remove_nodes(stage: ScalarStage | Kernel | ExternCall, nodes: set[Node]) -> Stage:
    """Work that one of `nodes` could have skipped becomes unconditional."""

    def weaken_predicate[T: (Store, Reduction, ExternCall)](item: T) -> T:
        return replace(item, predicate=tuple(x for x in item.predicate if x[0] not in nodes))

    if isinstance(stage, ScalarStage):
        return replace(stage, body=tuple(node for node in stage.body if node not in nodes))
    if isinstance(stage, ExternCall):
        return weaken_predicate(stage)
    stores = tuple(map(weaken_predicate, stage.stores))
    return replace(stage, stores=stores, reductions=tuple(map(weaken_predicate, stage.reductions)))

"""Assigns a plan's scalar values to the host's table of constants and to scalar kernels.

A phase has at most one scalar kernel. It finishes the previous phase's reductions, computes what
this phase needs, and writes a table with those values and the ones that later phases read.
"""

from dataclasses import dataclass, replace

from optdsl.backends.gpu.dialects import GpuDialect
from optdsl.ir.host_scalars import find_host_scalars
from optdsl.ir.nodes import Node, Output, collect_ancestors
from optdsl.ir.ops import BindingTime, Op, OpKind
from optdsl.ir.plan import ExternCall, Kernel, Plan

# Correctly rounded operations, on which NumPy and every GPU agree in float32.
_EXACT_OPS = frozenset(
    {
        *(Op.COUNT, Op.STATE, Op.SCHEDULED, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.MODULO),
        *(Op.NEGATE, Op.ABS, Op.SIGN, Op.FLOOR, Op.CEIL, Op.ROUND, Op.MINIMUM, Op.MAXIMUM),
        *(Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.EQUAL, Op.NOT_EQUAL),
        *(Op.AND, Op.OR, Op.NOT, Op.SELECT, Op.NUMBER, Op.ISFINITE, Op.COUNT_HIGH, Op.COUNT_LOW),
    }
)


@dataclass(frozen=True, eq=False)
class GpuScalarStage:
    reducing_kernels: tuple[Kernel, ...]
    """The previous phase's kernels that reduce to scalars."""
    nodes: tuple[Node, ...]
    """The nodes that it reads, reduces or computes, in topological order."""
    carried: frozenset[Node]
    """The nodes that it reads from the previous table."""
    stores: tuple[Output, ...]
    columns: tuple[Node, ...] = ()
    previous_columns: tuple[Node, ...] = ()

    def list_inputs(self, *ops: Op) -> list[Node]:
        """Return the leaves and global reductions with these operations that it reads itself."""
        return [node for node in self.nodes if node.op in ops and node not in self.carried]


def is_static(node: Node) -> bool:
    """Return whether the node depends only on the hyperparameters and the shape."""
    return node.binding_time <= BindingTime.ATTRIBUTE


class ScalarPlan:
    def __init__(self, plan: Plan, dialect: GpuDialect) -> None:
        self.plan = plan
        self.stages = _plan_stages(plan)
        """The scalar stage of each phase that has one."""
        # With an eager library, reading a counter waits for the backward pass. Only skipping an
        # extern call is worth that.
        kernels = [] if dialect.writes_in_place else plan.get_kernels()
        conditions = [node for kernel in kernels for node in kernel.collect_conditions()]
        extern_calls = (stage for stage in plan.stages if isinstance(stage, ExternCall))
        conditions += [node for stage in extern_calls for node, _ in stage.predicate]
        host_scalars = find_host_scalars(plan.program)
        self.host_conditions = [
            node for node in dict.fromkeys(conditions) if node in host_scalars and _is_exact(node)
        ]
        """The conditions that an eager step evaluates on the host, to skip work."""
        self.host_nodes = collect_ancestors(self.host_conditions, stop=is_static)
        used = [node for kernel in plan.get_kernels() for node in kernel.collect_scalar_inputs()]
        used += [node for stage in self.stages.values() for node in stage.nodes]
        self.constant_columns = [
            node
            for node in dict.fromkeys(used + self.host_nodes)
            if is_static(node) and node.op is not Op.CONSTANT
        ]

    def get_columns(self, phase: int) -> tuple[Node, ...]:
        """Return the columns of the table that the kernels of `phase` read."""
        earlier = [stage for index, stage in self.stages.items() if index <= phase]
        return earlier[-1].columns if earlier else ()


def _is_exact(condition: Node) -> bool:
    nodes = collect_ancestors([condition], stop=is_static)
    return condition.op is not Op.CONSTANT and all(
        is_static(node) or node.op in _EXACT_OPS for node in nodes
    )


def _plan_stages(plan: Plan) -> dict[int, GpuScalarStage]:
    kernels: list[list[Kernel]] = [[] for _ in range(plan.last_phase + 1)]
    for kernel in plan.get_kernels():
        kernels[kernel.phase].append(kernel)
    stages: dict[int, GpuScalarStage] = {}
    required: list[list[Node]] = []
    available: set[Node] = set()
    for phase in range(plan.last_phase + 1):
        nodes = [
            n
            for kernel in kernels[phase]
            for n in kernel.collect_scalar_inputs()
            if not is_static(n)
        ]
        required.append(nodes + [node.operands[0] for node in plan.get_global_reductions(phase)])
        reducing_kernels = tuple(
            kernel
            for kernel in (kernels[phase - 1] if phase else ())
            if any(not reduction.buffer for reduction in kernel.reductions)
        )
        stores = tuple(
            output
            for output in (plan.program.outputs if phase == plan.last_phase else ())
            if not output.target.is_tensor and output.target.storage
        )
        if reducing_kernels or stores or not available.issuperset(required[phase]):
            stages[phase] = _create_stage(reducing_kernels, required[phase], stores, available)
            available.update(node for node in stages[phase].nodes if not is_static(node))
    return _assign_columns(stages, required)


def _create_stage(
    reducing_kernels: tuple[Kernel, ...],
    required: list[Node],
    stores: tuple[Output, ...],
    available: set[Node],
) -> GpuScalarStage:
    def is_input(node: Node) -> bool:
        return node in available or is_static(node) or node.op.kind is not OpKind.ELEMENTWISE

    reduction_nodes = [
        r.node for kernel in reducing_kernels for r in kernel.reductions if not r.buffer
    ]
    nodes = collect_ancestors(
        [*reduction_nodes, *required, *(store.value for store in stores)], stop=is_input
    )
    return GpuScalarStage(
        reducing_kernels, tuple(nodes), frozenset(available.intersection(nodes)), stores
    )


def _assign_columns(
    stages: dict[int, GpuScalarStage], required: list[list[Node]]
) -> dict[int, GpuScalarStage]:
    """Assign to each table the values that are live after its stage."""
    live: dict[Node, None] = {}
    for phase in reversed(range(len(required))):
        live |= dict.fromkeys(required[phase])
        if stage := stages.get(phase):
            stage_nodes = set(stage.nodes)
            forwarded = [node for node in live if node not in stage_nodes]
            stages[phase] = stage = replace(
                stage,
                nodes=(*stage.nodes, *forwarded),
                carried=stage.carried.union(forwarded),
                columns=tuple(live),
            )
            live = dict.fromkeys(node for node in stage.nodes if node in stage.carried)
    previous: tuple[Node, ...] = ()
    for phase, stage in stages.items():
        stages[phase], previous = replace(stage, previous_columns=previous), stage.columns
    return stages

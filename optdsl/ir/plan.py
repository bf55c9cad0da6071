"""The execution plan: a program divided into stages, the same for every backend.

Stages run in order. The plans of one model share their phase numbers, so that they all reach a
global reduction in the same phase. A buffer is written once, and a leaf's new value is stored only
after the last read of its old value, so a backend may keep both at the same address.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from optdsl.ir.nodes import Node, Program, collect_ancestors, substitute_operands
from optdsl.ir.ops import Op
from optdsl.ir.predicates import Predicate, is_satisfiable
from optdsl.ir.storage_format import Storage, StorageFormat
from optdsl.ir.types import Shape


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in memory. The buffers of a leaf's old and new values both have the leaf's key."""

    key: str
    shape: Shape
    dtype: Storage
    is_temporary: bool = False


@dataclass(frozen=True)
class Store:
    value: Node
    buffer: Buffer
    predicate: Predicate = ()


@dataclass(frozen=True)
class Reduction:
    """`node` reduces `value`. A reduction over an axis writes `buffer`; others yield a scalar."""

    node: Node
    value: Node
    buffer: Buffer | None
    predicate: Predicate = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """One fused pass over the elements of `shape`."""

    phase: int
    shape: Shape
    loads: Mapping[Node, Buffer]
    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...]
    has_aligned_rows: bool = False
    """Whether the length of a row of `shape` is a multiple of the size of a quantized block."""

    @property
    def roots(self) -> list[Reduction | Store]:
        return [*self.reductions, *self.stores]

    def collect_nodes(self) -> list[Node]:
        """Return the kernel's loads, scalars and computed tensors, operands first."""
        values = (root.value for root in self.roots)
        return collect_ancestors(values, stop=lambda node: node in self.loads or not node.is_tensor)

    def collect_body(self) -> list[Node]:
        """Return the tensors that the kernel computes, operands first."""
        return [node for node in self.collect_nodes() if node.is_tensor and node not in self.loads]

    def collect_scalar_inputs(self) -> list[Node]:
        nodes = self.collect_nodes()
        return [node for node in nodes if not node.is_tensor and node.op is not Op.CONSTANT]

    def get_quantized_stores(self) -> list[Store]:
        """A kernel that has any reduces along an axis only if it `has_aligned_rows`."""
        return [store for store in self.stores if isinstance(store.buffer.dtype, StorageFormat)]

    def collect_conditions(self) -> list[Node]:
        """Return the scalar conditions that can let the kernel skip work, outermost first."""
        from_predicates = [condition for root in self.roots for condition, _ in root.predicate]
        body = self.collect_body()
        from_branches = [node.operands[0] for node in reversed(body) if node.is_branch]
        return list(dict.fromkeys(from_predicates + from_branches))

    def specialize_branches(self, outcomes: Mapping[Node, bool]) -> Kernel:
        """Return the kernel for known `outcomes`, without dead work or stores of old values."""
        replacements: dict[Node, Node] = {}
        for node in self.collect_body():
            if node.is_branch and node.operands[0] in outcomes:
                selected = node.operands[1 if outcomes[node.operands[0]] else 2]
                replacements[node] = replacements.get(selected, selected)
            else:
                replacements[node] = substitute_operands(node, replacements)
        stores = []
        for store in self.stores:
            value = replacements.get(store.value, store.value)
            is_unchanged = value in self.loads and self.loads[value].key == store.buffer.key
            if is_satisfiable(outcomes, store.predicate) and not is_unchanged:
                stores.append(replace(store, value=value))
        reductions = tuple(
            replace(reduction, value=replacements.get(reduction.value, reduction.value))
            for reduction in self.reductions
            if is_satisfiable(outcomes, reduction.predicate)
        )
        kernel = replace(self, stores=tuple(stores), reductions=reductions)
        loads = {node: self.loads[node] for node in kernel.collect_nodes() if node in self.loads}
        return replace(kernel, loads=loads)


@dataclass(frozen=True, eq=False)
class ScalarStage:
    """Scalar arithmetic that runs once per parameter. The stage of phase 0 is the prologue."""

    phase: int
    body: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class ExternCall:
    """One call into the array library, such as a matrix product or a decomposition."""

    phase: int
    loads: Mapping[Node, Buffer]
    results: Mapping[Node, Buffer]
    predicate: Predicate
    is_view: bool = False
    """Whether the result may alias the operand."""

    @property
    def node(self) -> Node:
        """The first result."""
        return next(iter(self.results))

    @property
    def is_in_place(self) -> bool:
        """Whether this updates a part of a leaf's buffer, which is its first operand's too."""
        return not self.results[self.node].is_temporary

    @property
    def accesses_part(self) -> bool:
        """Whether it reads or writes only a part of its first operand."""
        return self.is_in_place or self.node.op in (Op.SLICE, Op.TAKE)


@dataclass(frozen=True, eq=False)
class GlobalReduction:
    """For each of `nodes`, combines one scalar from every parameter of the model."""

    phase: int
    nodes: tuple[Node, ...]


type Stage = ScalarStage | Kernel | ExternCall | GlobalReduction


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    stages: tuple[Stage, ...]
    last_phase: int
    """Counters and scalar states are stored after the scalar stage of this phase."""

    def get_global_reductions(self, phase: int) -> list[Node]:
        """Return the global reduction nodes that run at the end of `phase`."""
        return [
            node
            for stage in self.stages
            if isinstance(stage, GlobalReduction) and stage.phase == phase
            for node in stage.nodes
        ]

    def get_kernels(self) -> list[Kernel]:
        return [stage for stage in self.stages if isinstance(stage, Kernel)]


@dataclass(frozen=True)
class SplitPlan:
    """A plan in two parts, for gradient release."""

    tensor_plan: Plan
    """Stores the tensors, and the registers. Its kernels are those of the whole plan."""
    scalar_plan: Plan
    """Stores the counters and scalar states, given their old values and the registers."""
    register_keys: tuple[str, ...]
    """The vectors that hold each parameter's results of reductions to a scalar."""


def get_read_buffers(stage: Stage) -> list[Buffer]:
    return list(stage.loads.values()) if isinstance(stage, Kernel | ExternCall) else []


def get_written_buffers(stage: Stage) -> list[Buffer]:
    match stage:
        case Kernel():
            return [root.buffer for root in stage.roots if root.buffer]
        case ExternCall():
            return list(stage.results.values())
    return []


def order_global_reductions(plans: Iterable[Plan]) -> dict[str, Op]:
    """Map each global reduction's call site to its operation, in an order valid for all `plans`."""
    sorter = graphlib.TopologicalSorter[str]()
    phases: dict[str, int] = {}
    ops: dict[str, Op] = {}
    for plan in plans:
        predecessors: list[str] = []
        for stage in plan.stages:
            for node in stage.nodes if isinstance(stage, GlobalReduction) else ():
                sorter.add(node.label, *predecessors)
                phases[node.label], ops[node.label] = stage.phase, node.op
                predecessors = [node.label]
    return {site: ops[site] for site in sorted(sorter.static_order(), key=phases.__getitem__)}

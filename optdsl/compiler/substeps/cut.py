"""Decides, for one program, what each substep computes and what it carries to later ones.

A scalar that depends on data is carried, so each reduction runs once. A tensor is recomputed unless
that costs more than storing and loading it.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from optdsl.compiler.substeps.sites import EvaluationSite
from optdsl.ir.nodes import (
    Node,
    Program,
    collect_ancestors,
    make_constant,
    make_elementwise,
    rewrite_program,
)
from optdsl.ir.ops import MODEL_EVALUATION_OPS, UPDATE_OPS, VIEW_OPS, BindingTime, Op, OpKind
from optdsl.ir.predicates import compute_predicates
from optdsl.ir.types import DType, Type, make_symbolic_shape, multiply_extents

_MAX_RECOMPUTED_LOADS = 2
_MAX_RECOMPUTED_COST = 32


@dataclass
class Cut:
    """The part of a program that one substep computes."""

    reductions: list[Node]
    """The global reductions, to which the parameter contributes even if it reads no result."""
    point: Node | None = None
    is_reached: Node | None = None
    carried: dict[Node, Node] = field(default_factory=dict)
    """For each node that later substeps load, the value to store, which is 0 if none will."""
    loaded: list[Node] = field(default_factory=list)
    """The carried nodes and the results of evaluations that the substep reads."""


class ProgramCutter:
    def __init__(self, program: Program, parameter_dtype: DType) -> None:
        self.parameter_type = Type(make_symbolic_shape(program.example_shape))
        leaves = [*program.get_leaves(Op.PARAM), *(output.target for output in program.outputs)]
        new_leaf = Node(Op.PARAM, type=self.parameter_type, storage=parameter_dtype)
        self._parameter = next((leaf for leaf in leaves if leaf.op is Op.PARAM), new_leaf)
        self._zeros = Node(Op.BROADCAST, (make_constant(0),), self.parameter_type)
        self.program = rewrite_program(program, self._select_point)
        self._predicates = compute_predicates(self.program)
        self._available = set(self.program.get_leaves(*MODEL_EVALUATION_OPS))
        """The nodes that a substep loads. It never reaches the result of a later evaluation."""

    def cut_program(self, sites: Sequence[EvaluationSite]) -> list[Cut]:
        """Return a cut for each substep. A conditional site has two: its condition, then its point.

        The second one carries nothing, so that it can be skipped.
        """
        global_nodes = [node for node in self.program.body if node.op.kind is OpKind.GLOBAL]
        final_reductions = [node for node in global_nodes if node not in self._available]
        pending = []
        for site in sites:
            reductions = [node for node in global_nodes if node.label in site.reduction_labels]
            final_reductions = [node for node in final_reductions if node not in reductions]
            default = self._get_default_point(site.call), make_constant(False, is_boolean=True)
            operands = (node.operands for node in global_nodes if node.label in site.labels)
            pending.append([*next(operands, default), *reductions])
        pending.append([*(output.value for output in self.program.outputs), *final_reductions])
        cuts = []
        for site in sites:
            point, is_reached, *reductions = pending.pop(0)
            later_roots = [root for roots in pending for root in roots]
            computed = set(self._collect_nodes([point, is_reached, *reductions])) - self._available
            tensors = self._select_carried_tensors(computed, later_roots)
            if site.is_conditional:
                cut, later_roots = Cut(reductions, is_reached=is_reached), [point, *later_roots]
            else:
                cut = Cut(reductions, point)
            self._complete_cut(cut, computed, tensors, later_roots)
            cuts.append(cut)
            if site.is_conditional:
                cuts.append(Cut([], point, loaded=self._list_loaded([point])))
        return [*cuts, Cut(final_reductions, loaded=self._list_loaded(pending[0]))]

    def _get_default_point(self, call: Node) -> Node:
        """Return what a parameter contributes to an evaluation that it does not reach."""
        return self._zeros if call.op is Op.HESSIAN_PRODUCT else self._parameter

    def _select_point(self, node: Node) -> Node:
        if node.op not in MODEL_EVALUATION_OPS or node.operands[1].op is Op.CONSTANT:
            return node
        point, is_reached = node.operands
        selected = Node(Op.SELECT, (is_reached, point, self._get_default_point(node)), point.type)
        return replace(node, operands=(selected, is_reached))

    def _collect_nodes(self, roots: Iterable[Node], carried: Collection[Node] = ()) -> list[Node]:
        return collect_ancestors(roots, lambda node: node in self._available or node in carried)

    def _list_loaded(self, roots: Iterable[Node]) -> list[Node]:
        return [node for node in self._collect_nodes(roots) if node in self._available]

    def _select_carried_tensors(self, computed: set[Node], later_roots: list[Node]) -> set[Node]:
        size = multiply_extents(self._parameter.shape)
        expensive = {
            node
            for node in computed
            if node.is_tensor
            and node.op not in UPDATE_OPS
            and multiply_extents(node.shape) == size
            and self._is_expensive(node)
        }
        reached = set(self._collect_nodes(later_roots, expensive | _filter_data_scalars(computed)))
        carried = set[Node]()
        # A point such as `param - t * direction` is cheap once `direction` is carried.
        for node in self.program.body:
            if node in expensive and node in reached and self._is_expensive(node, carried):
                carried.add(node)
        return carried

    def _is_expensive(self, root: Node, carried: Collection[Node] = ()) -> bool:
        """Visit a bounded number of nodes, because this runs for every tensor of a program."""
        pending, visited, load_count, cost = [root], {root}, 0, 0
        while pending and load_count <= _MAX_RECOMPUTED_LOADS and cost <= _MAX_RECOMPUTED_COST:
            node = pending.pop()
            if node.op.kind is OpKind.LEAF or node in self._available or node in carried:
                load_count += 1
            elif node.is_pointwise or node.op in VIEW_OPS:
                cost += max(node.op.info.cost, 1)
                operands = {operand for operand in node.operands if operand.is_tensor} - visited
                pending += operands
                visited |= operands
            else:
                return True
        return load_count > _MAX_RECOMPUTED_LOADS or cost > _MAX_RECOMPUTED_COST

    def _complete_cut(
        self, cut: Cut, computed: set[Node], tensors: set[Node], later_roots: list[Node]
    ) -> None:
        candidates = tensors | _filter_data_scalars(computed)
        reached = candidates.intersection(self._collect_nodes(later_roots, candidates))
        for node in self.program.body:
            if node in reached:
                cut.carried[node] = self._guard_value(node, computed)
        roots = [*cut.carried.values(), *cut.reductions, *filter(None, (cut.point, cut.is_reached))]
        cut.loaded = self._list_loaded(roots)
        self._available |= reached

    def _guard_value(self, node: Node, computed: set[Node]) -> Node:
        """Return `node` as a real value, under the branches that let a backend skip its work."""
        value = make_elementwise(Op.NUMBER, node) if node.type.is_boolean else node
        terms = [
            condition if outcome else make_elementwise(Op.NOT, condition)
            for condition, outcome in self._predicates.get(node, ())
            if condition in computed or condition.binding_time <= BindingTime.STEP
        ]
        if not terms:
            return value
        zero = make_constant(0)
        zero = Node(Op.BROADCAST, (zero,), value.type) if node.is_tensor else zero
        return functools.reduce(
            lambda inner, term: Node(Op.SELECT, (term, inner, zero), value.type), terms[::-1], value
        )


def _filter_data_scalars(nodes: Iterable[Node]) -> set[Node]:
    return {
        node
        for node in nodes
        if node.operands and not node.is_tensor and node.binding_time is BindingTime.DATA
    }

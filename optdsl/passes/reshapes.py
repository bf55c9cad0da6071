"""Removes the reshapes between elementwise operations, so that one kernel can compute them all.

A reshape keeps the order of the elements. So shapes that reshapes connect can be replaced by one of
them, their *iteration shape*, if it has an axis boundary wherever a broadcast or a reduction needs
one. The remaining reshapes are of tensors in memory, which a kernel loads without a copy. An output
may then have another shape than its target, with as many elements.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby

from optdsl.ir.nodes import (
    Node,
    Output,
    Program,
    make_axis_reduction,
    make_constant,
    make_elementwise,
    rewrite_program,
    strip_reshapes,
)
from optdsl.ir.ops import UPDATE_OPS, Op, OpKind
from optdsl.ir.types import (
    ONE,
    Extent,
    Shape,
    Type,
    has_full_shape,
    make_symbolic_shape,
    multiply_extents,
)
from optdsl.passes.dead_code import eliminate_dead_code

_MAX_GROUP_SIZE = 8

type AxisRuns = tuple[tuple[bool, Extent], ...]
"""For each run of adjacent axes, whether a smaller tensor has them, and their merged extent."""


def fuse_reshapes(program: Program) -> Program:
    if all(node.op is not Op.RESHAPE for node in program.body):
        return program
    selector = _ShapeSelector(program)
    rewriter = _Rewriter(selector.select_iteration_shapes())
    program = rewrite_program(program, rewriter.rewrite_node)
    outputs = []
    for output in program.outputs:
        base = strip_reshapes(output.value)
        is_computed = base.is_pointwise and base.shape not in selector.updated_shapes
        outputs.append(Output(output.target, base) if is_computed else output)
    names = {rewriter.cores.get(node, node): name for node, name in program.names.items()}
    program = replace(program, outputs=tuple(outputs), names={**program.names, **names})
    return eliminate_dead_code(program)


def _find_axis_runs(shape: Shape, full_shape: Shape) -> AxisRuns:
    axes = [axis for axis, extent in enumerate(full_shape) if extent != ONE]
    return tuple(
        (is_present, multiply_extents(full_shape[axis] for axis in run))
        for is_present, run in groupby(axes, key=lambda axis: shape[axis] != ONE)
    )


def _apply_axis_runs(runs: AxisRuns, full_shape: Shape) -> Shape | None:
    """Return the smaller tensor's shape beside `full_shape`, or None if a run splits an axis."""
    shape: list[Extent] = []
    index, covered = 0, ONE
    for extent in full_shape:
        shape.append(extent if extent == ONE or runs[index][0] else ONE)
        covered = multiply_extents([covered, extent])
        if index < len(runs) - 1 and covered == runs[index][1]:
            index, covered = index + 1, ONE
    return tuple(shape) if index >= len(runs) - 1 else None


def _list_reduced_axes(runs: AxisRuns, full_shape: Shape) -> list[int]:
    shape = _apply_axis_runs(runs, full_shape)
    assert shape is not None
    return [axis for axis, extent in enumerate(full_shape) if shape[axis] != extent]


class _ShapeSelector:
    """Collects what the operations of each shape need of an iteration shape."""

    def __init__(self, program: Program) -> None:
        self._parameter_shape = make_symbolic_shape(program.example_shape)
        self._broadcasts = defaultdict[Shape, set[AxisRuns]](set)
        self._reductions = defaultdict[Shape, set[AxisRuns]](set)
        self._extern_counts = Counter[Shape]()
        self._links: dict[tuple[Shape, Shape], bool] = {}
        """The shapes of a computed operand and its consumer, and whether a reshape is between."""
        self.updated_shapes = {node.shape for node in program.body if node.op in UPDATE_OPS}
        """These are kept, because the planner recognizes an update in place by its operands."""
        for node in program.body:
            for operand in node.operands:
                if operand.is_tensor and node.op is not Op.RESHAPE:
                    self._add_use(node, operand)

    def _add_use(self, node: Node, operand: Node) -> None:
        if node.op.kind is OpKind.REDUCTION:
            shape = operand.shape
            if node.is_tensor:
                self._reductions[shape].add(_find_axis_runs(node.shape, shape))
        elif not node.is_pointwise:
            self._extern_counts[operand.shape] += 1
            return
        elif has_full_shape(operand.shape, node.shape):
            shape = node.shape
        else:
            if operand.shape:
                self._broadcasts[node.shape].add(_find_axis_runs(operand.shape, node.shape))
            return
        base = strip_reshapes(operand)
        if base.shape != shape and (base.is_pointwise or base is not operand):
            link = base.shape, shape
            self._links[link] = self._links.get(link, False) or base is not operand

    def select_iteration_shapes(self) -> dict[Shape, Shape]:
        """Merge linked shapes into groups, for as long as each group has an iteration shape."""
        groups: dict[Shape, list[Shape]] = {}
        selected: dict[Shape, Shape] = {}
        for link in sorted(self._links, key=self._links.__getitem__, reverse=True):
            if self._links[link] or not groups.keys().isdisjoint(link):
                group = list(dict.fromkeys(x for end in link for x in groups.get(end, [end])))
                if (shape := self._select_shape(group)) is not None:
                    groups |= dict.fromkeys(group, group)
                    selected |= dict.fromkeys(group, shape)
        return selected

    def _select_shape(self, group: list[Shape]) -> Shape | None:
        if len(group) > _MAX_GROUP_SIZE or not self.updated_shapes.isdisjoint(group):
            return None
        reductions = {runs for shape in group for runs in self._reductions[shape]}
        required_runs = reductions.union(*(self._broadcasts[shape] for shape in group))

        def compute_cost(shape: Shape) -> tuple[int, int, bool]:
            reduction_count = sum(len(_list_reduced_axes(runs, shape)) for runs in reductions)
            return reduction_count, -self._extern_counts[shape], shape != self._parameter_shape

        candidates = (
            shape
            for shape in group
            if all(_apply_axis_runs(runs, shape) is not None for runs in required_runs)
        )
        return min(candidates, key=compute_cost, default=None)


class _Rewriter:
    """Replaces a node by a *core* in its iteration shape, wrapped in a reshape to its own shape.

    Consumers in the same iteration shape read the core, which leaves the wrapper dead.
    """

    def __init__(self, iteration_shapes: dict[Shape, Shape]) -> None:
        self._iteration_shapes = iteration_shapes
        self._views: dict[tuple[Node, Shape], Node] = {}
        self.cores: dict[Node, Node] = {}

    def rewrite_node(self, node: Node) -> Node:
        if node.op is Op.RESHAPE:
            return self._make_view(node.operands[0], node.shape)
        is_reduction = node.op.kind is OpKind.REDUCTION
        if not (is_reduction or (node.is_pointwise and node.is_tensor)):
            return node
        old_shape = node.operands[0].shape if is_reduction else node.shape
        if (shape := self._iteration_shapes.get(old_shape)) is None:
            return node
        operands = tuple(self._convert_operand(x, old_shape, shape) for x in node.operands)
        if not is_reduction:
            core = replace(node, operands=operands, type=replace(node.type, shape=shape))
        elif node.is_tensor:
            (core,) = operands
            for axis in reversed(_list_reduced_axes(_find_axis_runs(node.shape, old_shape), shape)):
                core = make_axis_reduction(node.op, core, axis, node.span)
        else:
            return replace(node, operands=operands)
        return self._make_view(core, node.shape)

    def _convert_operand(self, operand: Node, old_shape: Shape, shape: Shape) -> Node:
        if not operand.is_tensor or (old_shape and not operand.shape):
            return operand
        operand_shape = _apply_axis_runs(_find_axis_runs(operand.shape, old_shape), shape)
        assert operand_shape is not None
        return self._make_view(operand, operand_shape)

    def _make_view(self, node: Node, shape: Shape) -> Node:
        core = self.cores.get(node, node)
        if core.shape == shape:
            return core
        if (core, shape) not in self._views:
            if core.op is Op.POSITION:
                view = replace(core, type=Type(shape))
            elif core.type.is_boolean:
                numbers = Node(Op.RESHAPE, (make_elementwise(Op.NUMBER, core),), Type(shape))
                view = make_elementwise(Op.NOT_EQUAL, numbers, make_constant(0))
            else:
                view = Node(Op.RESHAPE, (core,), Type(shape), span=node.span)
            self._views[core, shape], self.cores[view] = view, core
        return self._views[core, shape]

"""The IR: a program is a topologically sorted list of pure nodes, and the stores that follow.

There is no control flow. A branch is a `select` on a scalar condition, and `ir.predicates`
recovers which nodes only one side uses.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from optdsl.diagnostics.source import Span
from optdsl.ir.ops import BindingTime, Op, OpKind
from optdsl.ir.storage_format import Storage
from optdsl.ir.types import ONE, DType, Extent, Shape, Type, broadcast_shapes

STEP_LABEL = "step"
"""The label of the outermost call's step counter."""


@dataclass(frozen=True, eq=False)
class Node:
    """An operation applied to operands. Nodes compare and hash by identity."""

    op: Op
    operands: tuple[Node, ...] = ()
    type: Type = field(default=Type())
    value: float = 0.0
    """The value of a constant or parameter attribute, or the fill value of a new state."""
    label: str = ""
    """The name of a leaf, or the call site of a random sample or global reduction."""
    axis: int | None = None
    start: int = 0
    stride: int = 1
    """The first index of a slice along `axis`, and the difference between its indices."""
    result_index: int = 0
    """Selects one result of an operation that has several."""
    extent: Extent = ONE
    """The extent that an `Op.LENGTH` node evaluates."""
    storage: Storage | None = None
    """How a leaf is represented in memory."""
    rounding_target: Storage | None = None
    """The format that an `Op.STOCHASTIC_ROUND` node rounds to."""
    product_dtype: DType | None = None
    """The 16-bit dtype to which a matrix product may round its operands and its result."""
    coefficients: tuple[float, ...] = ()
    """The factors of the product and of the addend in an `Op.ADD_MATMUL` node."""
    span: Span | None = None
    binding_time: BindingTime = field(init=False)

    def __post_init__(self) -> None:
        latest = max(
            [self.op.info.binding_time, *(operand.binding_time for operand in self.operands)]
        )
        object.__setattr__(self, "binding_time", BindingTime.DATA if self.is_tensor else latest)

    @property
    def is_tensor(self) -> bool:
        return self.type.shape is not None

    @property
    def shape(self) -> Shape:
        return self.type.shape or ()

    @property
    def operand_types(self) -> str:
        """The type code of each operand, as in `OpInfo.signature`."""
        is_variadic = self.op is Op.CONCATENATE
        return self.op.operand_types * (len(self.operands) if is_variadic else 1)

    @property
    def is_pointwise(self) -> bool:
        return self.op.kind in (OpKind.ELEMENTWISE, OpKind.INDEXED)

    @property
    def is_random(self) -> bool:
        return self.op.kind is OpKind.INDEXED and self.op is not Op.POSITION

    @property
    def is_branch(self) -> bool:
        """Whether this is a `select` on a scalar condition."""
        return self.op is Op.SELECT and not self.operands[0].is_tensor

    @property
    def key(self) -> str:
        """The identifier of a leaf at run time, such as `param` or `state:m`."""
        return f"{self.op}:{self.label}" if self.label else str(self.op)

    @property
    def site_hash(self) -> int:
        """A 32-bit hash of the label, which gives each call site distinct random numbers."""
        return zlib.crc32(self.label.encode())

    def __repr__(self) -> str:
        return f"<{self.key}: {self.type}>"


@dataclass(frozen=True)
class Output:
    """Stores `value` in the leaf `target`. For a counter, `value` is whether to increment it."""

    target: Node
    value: Node


@dataclass(frozen=True, eq=False)
class Program:
    """One rule's computation for one parameter, with symbolic shapes."""

    name: str
    compute_dtype: DType
    example_shape: tuple[int, ...]
    """The shape of one parameter that the program is valid for."""
    body: tuple[Node, ...]
    outputs: tuple[Output, ...]
    names: Mapping[Node, str]
    """The variable names of nodes, for listings and generated source."""
    state_nodes: tuple[Node, ...] = ()
    """The states and counters that persist between updates, whether or not they change."""
    pinned_keys: frozenset[str] = frozenset()
    """The keys of states and counters that are live even if nothing in the program reads them."""
    is_flattened: bool = False
    """Whether the program views each parameter as a vector of all its elements."""
    aligned_extents: tuple[Extent, ...] = ()
    """Extents whose lengths are known to be multiples of the size of a quantized block."""

    def get_view_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape that the program's extents refer to, for a parameter of `shape`."""
        return (math.prod(shape),) if self.is_flattened else shape

    def get_leaves(self, *ops: Op) -> list[Node]:
        return [node for node in self.body if node.op in ops]

    def get_roots(self) -> list[Node]:
        """Return the nodes that must be computed.

        They include every global reduction, because other parameters may need its partial result.
        """
        global_reductions = [node for node in self.body if node.op.kind is OpKind.GLOBAL]
        return [output.value for output in self.outputs] + global_reductions


def make_constant(value: float, is_boolean: bool = False) -> Node:
    return Node(Op.CONSTANT, type=Type(is_boolean=is_boolean), value=float(value))


def make_elementwise(op: Op, *operands: Node, span: Span | None = None) -> Node:
    is_boolean = operands[-1].type.is_boolean if op.result_type == "t" else op.result_type == "b"
    shape = broadcast_shapes(operand.type.shape for operand in operands)
    return Node(op, operands, Type(shape, is_boolean), span=span)


def make_axis_reduction(op: Op, operand: Node, axis: int, span: Span | None = None) -> Node:
    shape = (*operand.shape[:axis], ONE, *operand.shape[axis + 1 :])
    return Node(op, (operand,), Type(shape), axis=axis, span=span)


def transpose_shape(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def strip_reshapes(node: Node) -> Node:
    while node.op is Op.RESHAPE:
        (node,) = node.operands
    return node


def collect_ancestors(
    roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """Return `roots` and their transitive operands in post-order.

    A node for which `stop` returns True is included, but its operands are not visited.
    """
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(operand, False) for operand in reversed(node.operands)]
    return order


def substitute_operands(node: Node, replacements: Mapping[Node, Node]) -> Node:
    operands = tuple(replacements.get(operand, operand) for operand in node.operands)
    return node if operands == node.operands else replace(node, operands=operands)


def replace_outputs(program: Program, outputs: Sequence[Output]) -> Program:
    """Return `program` with `outputs`, and with the new nodes that they need after its body."""
    body = dict.fromkeys(program.body)
    values = (output.value for output in outputs)
    body.update(dict.fromkeys(collect_ancestors(values, stop=body.__contains__)))
    return replace(program, body=tuple(body), outputs=tuple(outputs))


def rewrite_program(program: Program, rewrite_node: Callable[[Node], Node]) -> Program:
    """Replace each node, operands first, by `rewrite_node(node)`, which may be a new subgraph."""
    replacements: dict[Node, Node] = {}
    body: dict[Node, None] = {}
    names: dict[Node, str] = {}
    for node in program.body:
        new_node = replacements[node] = rewrite_node(substitute_operands(node, replacements))
        if not all(map(body.__contains__, new_node.operands)):
            body.update(dict.fromkeys(collect_ancestors([new_node], stop=body.__contains__)))
        body[new_node] = None
        if node in program.names:
            names.setdefault(new_node, program.names[node])
    outputs = tuple(Output(output.target, replacements[output.value]) for output in program.outputs)
    return replace(program, body=tuple(body), outputs=outputs, names=names)

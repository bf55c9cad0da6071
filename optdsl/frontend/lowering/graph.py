"""Builds typed IR nodes, and enforces the language's rules for types and shapes."""

from collections.abc import Mapping
from dataclasses import replace

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.request import ParameterSpec
from optdsl.frontend.lowering.values import (
    CascadingError,
    ErrorValue,
    FatalLoweringError,
    LoweringError,
    Value,
    describe_value,
)
from optdsl.ir.evaluate import Evaluator
from optdsl.ir.nodes import Node, collect_ancestors, make_constant, make_elementwise
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import (
    ONE,
    Extent,
    Shape,
    Type,
    broadcast_shapes,
    has_full_shape,
    make_symbolic_shape,
    multiply_extents,
    resolve_shape,
)
from optdsl.ir.updates import is_masked_chain

_KIND_FIXES: dict[type, str] = {
    str: 'a string can only be compared, as in `mode == "fan_in"`',
    tuple: "take an element with `values[i]` or `a, b = values`, or the length with `len(values)`",
}


class GraphBuilder:
    """Accumulates the nodes of a program, and guards on the static values that they depend on.

    Values up to `known_binding_time` can be evaluated from `argument_values` and `parameter_spec`.
    The `description` parameter of a method names the operand in its error message.
    """

    def __init__(
        self,
        parameter_spec: ParameterSpec,
        argument_values: Mapping[str, float],
        known_binding_time: BindingTime,
    ) -> None:
        self.parameter_spec = parameter_spec
        self.step_invariant_keys: set[str] = set()
        self.shape = make_symbolic_shape(parameter_spec.shape)
        self.evaluate_node = Evaluator(
            parameter_spec.add_layer_values(argument_values), parameter_spec.shape
        )
        self.known_binding_time = known_binding_time
        self.nodes: list[Node] = []
        self.compared_strings: set[tuple[str, str]] = set()
        """The operands of each comparison of two strings, in both orders."""
        self.names: dict[Node, str] = {}
        self.guards: dict[Node, float] = {}
        self.fill_values: dict[Node, Node] = {}
        """The scalar of each result of `full`."""
        self.is_batchable: dict[Node, bool] = {}
        """Whether a matrix is computed from `eye` alone, and so combines with any batch."""
        self._conjunctions: dict[tuple[Node, Node], Node] = {}

    def is_step_invariant(self, node: Node) -> bool:
        """Return whether `node` is a run-time value that is the same at every step."""
        return node.binding_time is BindingTime.SCHEDULED and self.step_invariant_keys.issuperset(
            source.label for source in collect_ancestors([node]) if source.op is Op.SCHEDULED
        )

    def add_node(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def add_constant(self, value: float, is_boolean: bool = False) -> Node:
        return self.add_node(make_constant(value, is_boolean))

    def add_length(self, extent: Extent) -> Node:
        return self.add_node(Node(Op.LENGTH, extent=extent))

    def require_node(self, value: Value, span: Span) -> Node:
        if isinstance(value, ErrorValue):
            raise CascadingError
        if not isinstance(value, Node):
            message = f"expected a scalar or a tensor, found {describe_value(value)}"
            raise LoweringError(Code.WRONG_KIND, message, span, _KIND_FIXES.get(type(value)))
        return value

    def convert_to_real(self, value: Value, span: Span) -> Node:
        node = self.require_node(value, span)
        if node.type.is_boolean:
            return self.add_node(make_elementwise(Op.NUMBER, node, span=span))
        return node

    def convert_to_boolean(self, value: Value, span: Span) -> Node:
        node = self.require_node(value, span)
        if node.type.is_boolean:
            return node
        return self.apply_op(Op.NOT_EQUAL, span, node, self.add_constant(0))

    def apply_op(self, op: Op, span: Span, *values: Value) -> Node:
        """Add the elementwise `op`, after converting `values` to its operand types."""
        operands = [
            self.convert_to_boolean(value, span)
            if type_code == "b"
            else self.convert_to_real(value, span)
            for type_code, value in zip(op.operand_types, values, strict=True)
        ]
        operands = self.align_ranks(operands, span)
        self.unify_shapes([operand.type.shape for operand in operands], span)
        return self.add_node(make_elementwise(op, *operands, span=span))

    def add_conjunction(self, first: Node, second: Node, span: Span) -> Node:
        # Cached because the path conditions of a body's `return` statements share prefixes.
        if (first, second) not in self._conjunctions:
            self._conjunctions[first, second] = self.apply_op(Op.AND, span, first, second)
        return self._conjunctions[first, second]

    def add_select(self, condition: Node, then_value: Value, else_value: Value, span: Span) -> Node:
        sides = [self.require_node(then_value, span), self.require_node(else_value, span)]
        for outcome, (value, base) in ((True, sides), (False, sides[::-1])):
            if is_masked_chain(value, base, condition, outcome):
                return value
        if not all(side.type.is_boolean for side in sides):
            sides = [self.convert_to_real(side, span) for side in sides]
        condition, *sides = self.align_ranks([condition, *sides], span)
        shape = self.unify_shapes([node.type.shape for node in (condition, *sides)], span)
        if not condition.is_tensor:
            # Both sides of a branch have the result's shape, so that either can replace it.
            sides = [self.broadcast_node(side, shape, span) for side in sides]
        return self.add_node(make_elementwise(Op.SELECT, condition, *sides, span=span))

    def broadcast_node(self, node: Node, shape: Shape | None, span: Span) -> Node:
        if has_full_shape(node.type.shape, shape):
            return node
        result_type = replace(node.type, shape=shape)
        return self.add_node(Node(Op.BROADCAST, (node,), result_type, span=span))

    def reshape_node(self, node: Node, shape: Shape, span: Span) -> Node:
        """Return the real `node` with `shape`, which has as many elements. A scalar fills it."""
        if not node.is_tensor:
            return self.broadcast_node(node, shape, span)
        return node if node.shape == shape else self.add_tensor(Op.RESHAPE, (node,), shape, span)

    def expand_rank(self, node: Node, rank: int, span: Span) -> Node:
        """Prepend axes of length 1 to the real tensor `node`, until it has `rank` axes."""
        return self.reshape_node(node, (ONE,) * (rank - len(node.shape)) + node.shape, span)

    def align_ranks(self, nodes: list[Node], span: Span) -> list[Node]:
        rank = max(len(node.shape) for node in nodes)
        return [self.align_rank(node, rank, span) for node in nodes]

    def align_rank(self, node: Node, rank: int, span: Span) -> Node:
        """Expand `node` to `rank` axes if it combines with any batch. Otherwise return it."""
        if not (len(node.shape) == 2 < rank and self.can_join_batch(node)):
            return node
        expanded = self.expand_rank(self.convert_to_real(node, span), rank, span)
        return self.convert_to_boolean(expanded, span) if node.type.is_boolean else expanded

    def can_join_batch(self, matrix: Node) -> bool:
        known = self.is_batchable
        for node in collect_ancestors([matrix], stop=lambda x: x in known or not x.is_tensor):
            if node not in known and node.is_tensor:
                sources = [known[operand] for operand in node.operands if operand.is_tensor]
                known[node] = all(sources) if sources else node.op is Op.EYE
        return known.get(matrix, False)

    def broadcast_to_parameter(self, value: Value, description: str, span: Span) -> Node:
        node = self.align_rank(self.convert_to_real(value, span), len(self.shape), span)
        shapes = [self.shape, node.type.shape]
        if not (
            self.can_broadcast(shapes) and has_full_shape(self.shape, broadcast_shapes(shapes))
        ):
            expected, actual = self.format_shape(self.shape), self.format_shape(node.shape)
            message = f"{description} has shape {expected}, but this value has shape {actual}"
            has_same_size = multiply_extents(node.shape) == multiply_extents(self.shape)
            fix = "`as_param(x)` undoes `as_matrix`" if has_same_size else None
            raise LoweringError(Code.SHAPE_MISMATCH, message, span, fix)
        return self.broadcast_node(node, self.shape, span)

    def unify_shapes(self, shapes: list[Shape | None], span: Span) -> Shape | None:
        """Return the shape that `shapes` broadcast to, or raise if they are incompatible."""
        if not self.can_broadcast(shapes):
            formatted_shapes = dict.fromkeys(self.format_shape(shape) for shape in shapes if shape)
            fix = "operands need the same number of axes, and only axes of length 1 broadcast"
            message = f"shapes {' and '.join(formatted_shapes)} do not match"
            raise LoweringError(Code.SHAPE_MISMATCH, message, span, fix)
        return broadcast_shapes(shapes)

    def can_broadcast(self, shapes: list[Shape | None]) -> bool:
        tensor_shapes = [shape for shape in shapes if shape]
        if all(shape == tensor_shapes[0] for shape in tensor_shapes):
            return True
        if any(len(shape) != len(tensor_shapes[0]) for shape in tensor_shapes):
            return False
        full_shape = broadcast_shapes(tensor_shapes) or ()
        return all(
            extent == ONE or self.has_equal_length(extent, full_extent)
            for shape in tensor_shapes
            for extent, full_extent in zip(shape, full_shape, strict=True)
        )

    def has_equal_length(self, first: Extent, second: Extent) -> bool:
        """Compare two extents for this parameter. Adds a guard unless they are identical."""
        return first == second or self.compare_lengths(Op.EQUAL, first, second)

    def compute_length(self, extent: Extent) -> int:
        """Return the length of `extent` for this parameter, without adding a guard."""
        return extent.compute_length(self.parameter_spec.shape)

    def compare_lengths(self, op: Op, first: Extent, second: Extent) -> bool:
        """Return the outcome of the comparison `op` for this parameter, and add a guard on it."""
        test = make_elementwise(op, self.add_length(first), self.add_length(second))
        return self.add_guard(self.add_node(test)) != 0

    def add_guard(self, node: Node) -> float:
        """Specialize the program on the value of the static `node`, and return that value."""
        self.guards[node] = self.evaluate_node(node)
        return self.guards[node]

    def require_matrix(self, value: Value, description: str, span: Span) -> Node:
        node = self.convert_to_real(value, span)
        if len(node.shape) < 2:
            actual = (
                f"has shape {self.format_shape(node.shape)}" if node.is_tensor else "is a scalar"
            )
            fix = "use `as_matrix(x)`, or test `ndim` first"
            if node.op is Op.STATE and not node.is_tensor:
                fix = "initialize the state with a matrix, such as `0 * eye(n)`"
            message = f"{description} needs a matrix, but this {actual}"
            raise LoweringError(Code.NOT_A_MATRIX, message, span, fix)
        return node

    def add_tensor(self, op: Op, operands: tuple[Node, ...], shape: Shape, span: Span) -> Node:
        return self.add_node(Node(op, operands, Type(shape), span=span))

    def get_static_value(self, node: Node) -> float | None:
        """Return the value of `node` and add a guard on it, or return None if it is not static."""
        if node.binding_time > BindingTime.ATTRIBUTE:
            return None
        if node.binding_time > self.known_binding_time:
            raise FatalLoweringError
        if node.binding_time > BindingTime.CONSTANT:
            return self.add_guard(node)
        return self.evaluate_node(node)

    def require_static_integer(self, value: Value, description: str, span: Span) -> int:
        static_value = self.get_static_value(self.convert_to_real(value, span))
        if static_value is None:
            message = f"{description} must be known before the update"
            fix = "it may depend only on parameter attributes and on unscheduled arguments"
            raise LoweringError(Code.NOT_STATIC, message, span, fix)
        if not float(static_value).is_integer():
            message = f"{description} must be an integer, not {static_value:g}"
            raise LoweringError(Code.BAD_COUNT, message, span)
        return int(static_value)

    def format_shape(self, shape: Shape) -> str:
        return str(resolve_shape(shape, self.parameter_spec.shape))

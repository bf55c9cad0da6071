"""Tracks the values that persist between updates: the parameter, the states and the counters."""

from collections.abc import Mapping

from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.ir.nodes import Node, Output
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import ONE, DType, Shape, Type, has_full_shape

PARAM = "param"


class StateTable:
    """For each label, a leaf with the stored value and a current value that assignments replace.

    A state's shape is the smallest that holds all its values, but the state is read before those
    values are known. Lowering therefore restarts with the `shapes` of its previous attempt until
    `has_widened_shape` is False.
    """

    def __init__(self, graph: GraphBuilder, shapes: Mapping[str, Shape | None]) -> None:
        self.graph = graph
        self.shapes = dict(shapes)
        self.has_widened_shape = False
        param = Node(Op.PARAM, type=Type(graph.shape), storage=graph.parameter_spec.dtype)
        self.leaves = {PARAM: graph.add_node(param)}
        self.initial_values: dict[str, Node] = {}
        self.current_values: dict[str, Node] = {}
        self.final_values: dict[str, Node] = {}
        """The next values of the global states whose call has returned."""
        self.pinned_keys: set[str] = set()
        self.counters: list[Output] = []
        self.param_values = {param}
        """Every value that `param` has had."""

    def add_counter(self, label: str, increment_condition: Node) -> Node:
        leaf = self.graph.add_node(Node(Op.COUNT, label=label, storage=DType.INT32))
        self.counters.append(Output(leaf, increment_condition))
        return leaf

    def declare_state(self, label: str, initial_value: Node, counter: Node, span: Span) -> None:
        graph, spec = self.graph, self.graph.parameter_spec
        shape = self.shapes.setdefault(label, initial_value.type.shape)
        initial_value = graph.align_rank(initial_value, len(shape or ()), span)
        shape = self._widen_shape(label, shape, initial_value, span)
        self.initial_values[label] = initial_value
        # A constant is written when the state is allocated, so the update needs no select.
        element = graph.fill_values.get(initial_value, initial_value)
        is_constant = element.binding_time is BindingTime.CONSTANT
        fill_value = graph.evaluate_node(element) if is_constant else 0.0
        storage = spec.scalar_dtype if shape is None else spec.compute_dtype
        leaf = Node(Op.STATE, (), Type(shape), fill_value, label, storage=storage, span=span)
        self.leaves[label] = graph.add_node(leaf)
        if len(initial_value.shape) == 2:
            # A state that starts as an identity matrix widens to the batch that is assigned to it.
            graph.is_batchable[leaf] = graph.can_join_batch(initial_value)
        if not is_constant:
            is_first_step = graph.apply_op(Op.EQUAL, span, counter, graph.add_constant(0))
            graph.names[is_first_step] = "first_step"
            self.current_values[label] = graph.add_select(is_first_step, initial_value, leaf, span)

    def read_value(self, label: str) -> Node:
        return self.current_values.get(label, self.leaves[label])

    def write_value(self, label: str, value: Node, span: Span) -> Node:
        if label == PARAM:
            value = self.graph.broadcast_to_parameter(value, "`param`", span)
            self.param_values.add(value)
        else:
            shape = self.shapes[label]
            value = self.graph.align_rank(value, len(shape or ()), span)
            shape = self._widen_shape(label, shape, value, span)
            value = self.graph.broadcast_node(value, shape, span)
        self.current_values[label] = value
        return value

    def write_report(self, label: str, value: Node, fill_value: float, span: Span) -> Node:
        """Assign a scalar state that only the host reads, and return its leaf."""
        if label not in self.leaves:
            initial_value = self.graph.add_constant(fill_value)
            self.declare_state(label, initial_value, initial_value, span)
        self.write_value(label, value, span)
        return self.leaves[label]

    def merge_values(self, condition: Node, then_values: Mapping[str, Node], span: Span) -> None:
        """Select `then_values` where `condition` is true, and the current values elsewhere."""
        for label in {**then_values, **self.current_values}:
            then_value = then_values.get(label, self.leaves[label])
            else_value = self.read_value(label)
            if then_value is not else_value:
                selected = self.graph.add_select(condition, then_value, else_value, span)
                merged = self.write_value(label, selected, span)
                self.graph.names.setdefault(merged, label.rpartition("/")[2])

    def build_outputs(self) -> list[Output]:
        return self.counters + [
            Output(leaf, self.final_values.get(label) or self.read_value(label))
            for label, leaf in self.leaves.items()
        ]

    def _widen_shape(
        self, label: str, shape: Shape | None, value: Node, span: Span
    ) -> Shape | None:
        expanded_shape = shape
        if shape and len(shape) == 2 and self.graph.is_batchable.get(self.leaves.get(label, value)):
            expanded_shape = (ONE,) * (len(value.shape) - 2) + shape
        required_shape = self.graph.unify_shapes([expanded_shape, value.type.shape], span)
        if not has_full_shape(shape, required_shape):
            self.shapes[label], self.has_widened_shape = required_shape, True
        return self.shapes[label]

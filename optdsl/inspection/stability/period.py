"""Finds the number of updates after which a rule takes the same branches again."""

from collections.abc import Iterable, Mapping

import numpy as np

from optdsl.inspection.stability.evaluation import PARAMETER_SHAPE, make_linearization_error
from optdsl.ir.nodes import Node, Output, Program, collect_ancestors
from optdsl.ir.ops import COMPARISON_OPS, BindingTime, Op, OpKind

MAX_PERIOD = 256

_COUNTING_OPS = (Op.ADD, Op.SUBTRACT, Op.SELECT, Op.MODULO)


def evaluate_scalars(
    nodes: Iterable[Node], leaves: Mapping[str, np.ndarray]
) -> dict[Node, np.ndarray]:
    """Evaluate `nodes`, operands first, on arrays. `leaves` has the variable ones by key."""
    values: dict[Node, np.ndarray] = {}
    for node in nodes:
        if node.op.info.fold:
            value = node.op.info.fold(*map(values.get, node.operands))
        elif node.op is Op.LENGTH:
            value = node.extent.compute_length(PARAMETER_SHAPE)
        else:
            value = leaves.get(node.key, node.value)
        values[node] = np.asarray(value, float)
    return values


class BranchCycle:
    """The discrete scalars of a program that depend on the step count, but on no weight."""

    def __init__(self, program: Program) -> None:
        self._program, independent = program, _find_independent_scalars(program)
        self._decisions = [
            node
            for node in program.body
            if node in independent
            and node.op in (*COMPARISON_OPS, Op.MODULO)
            and node.binding_time >= BindingTime.STEP
        ]
        next_values = {output.target: output.value for output in program.outputs}
        self._nodes = collect_ancestors(self._decisions)
        while missing := {next_values.get(node, node) for node in self._nodes} - {*self._nodes}:
            self._nodes = collect_ancestors([*self._nodes, *missing])
        self._outputs = [output for output in program.outputs if output.target in self._nodes]
        self.state_keys = {x.target.key for x in self._outputs if _is_counting_state(x)}
        """The states that count steps."""
        if not self.state_keys and all(node.op is not Op.MODULO for node in self._nodes):
            self._nodes = []

    def find_period(self, arguments: Mapping[str, np.ndarray], step: int) -> tuple[int, np.ndarray]:
        """Simulate the updates from `step` on. Each of `arguments` has a value for each point.

        Return the period of the first point, and whether each point repeats with it.
        """
        if not self._nodes:
            return 1, np.array(True)
        leaves = {**arguments, **{x.key: np.asarray(step) for x in self._nodes if x.op is Op.COUNT}}
        rows, shape = [], np.broadcast_shapes(1, *(x.shape for x in arguments.values()))
        for _ in range(3 * MAX_PERIOD):
            values = evaluate_scalars(self._nodes, leaves)
            rows.append([np.broadcast_to(values[node], shape) for node in self._decisions])
            for output in self._outputs:
                base = values[output.target] if output.target.op is Op.COUNT else 0
                leaves[output.target.key] = base + values[output.value]
        history: np.ndarray = np.array(rows[MAX_PERIOD:])
        first = history[:, :, 0]
        for period in range(1, MAX_PERIOD + 1):
            if np.array_equal(first[period:], first[:-period]):
                return period, (history[period:] == history[:-period]).all((0, 1))
        node = self._decisions[np.flatnonzero(np.ptp(first, axis=0))[0]]
        raise make_linearization_error(
            self._program, node, f"does not repeat within {MAX_PERIOD} updates"
        )


def _is_counting_state(output: Output) -> bool:
    """Return whether a state carries over unscaled, unlike a moving average."""
    terms = collect_ancestors([output.value], stop=lambda node: node.op not in _COUNTING_OPS)
    return output.target.op is Op.STATE and output.target in terms


def _find_independent_scalars(program: Program) -> set[Node]:
    """Return the scalars that no tensor and no input reaches, even through states."""
    next_values = {output.target: output.value for output in program.outputs}
    independent = {
        node
        for node in program.body
        if node.op.kind in (OpKind.LEAF, OpKind.ELEMENTWISE)
        and not (node.is_tensor or node.op is Op.INPUT)
    }
    while dependent := {
        node
        for node in independent
        if not independent.issuperset([*node.operands, next_values.get(node, node)])
    }:
        independent -= dependent
    return independent

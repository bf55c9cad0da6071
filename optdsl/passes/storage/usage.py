"""Finds the uses of states that magnify their rounding errors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import LAPACK_OPS, STEP_FUNCTION_OPS, VIEW_OPS, Op
from optdsl.ir.types import has_full_shape
from optdsl.passes.storage.copies import PART_OPS
from optdsl.passes.storage.recurrences import collect_linear_terms, is_linear, match_interpolation

_COPYING_OPS = (Op.SELECT, Op.BROADCAST, Op.STATE, *VIEW_OPS, *PART_OPS)
_MASK_OPS = (*_COPYING_OPS, Op.MULTIPLY, Op.NEGATE, Op.ABS, Op.MINIMUM, Op.MAXIMUM)
"""If their operands are -1, 0 or 1, so are their results."""
_INTEGER_OPS = (*_MASK_OPS, Op.ADD, Op.SUBTRACT, Op.MODULO, Op.SUM, Op.AMAX, Op.AMIN)
_INTEGER_SOURCE_OPS = (*STEP_FUNCTION_OPS, Op.NUMBER, Op.COUNT, Op.POSITION, Op.LENGTH)


class StateUsage:
    """`program` has no dead code. `copies` are the weights, and the states that copy them."""

    def __init__(
        self, program: Program, next_values: Mapping[Node, Node], copies: Collection[Node]
    ) -> None:
        self._body, self._next_values, self._copies = program.body, next_values, copies
        self._states = {state: state for state in next_values if state.is_tensor}
        """The tensor state of which a node is the old or the next value."""
        self._states |= {value: state for state, value in next_values.items() if state.is_tensor}

    @cached_property
    def divisors(self) -> set[Node]:
        """The values whose elements reach a denominator, a logarithm or a negative power."""
        operands = [node.operands[1] for node in self._body if node.op in (Op.DIVIDE, Op.ATAN2)]
        operands += [node.operands[0] for node in self._body if _is_singular_at_zero(node)]
        return self._trace_sources(operands, _is_continuous_map)

    @cached_property
    def broadcast_values(self) -> set[Node]:
        """The values of which one element reaches a whole row or column of another."""
        operands = [
            operand
            for node in self._body
            for operand in node.operands
            if node.is_pointwise and not has_full_shape(operand.type.shape, node.type.shape)
        ]
        return self._trace_sources(operands, _is_continuous_map)

    @cached_property
    def decomposed_values(self) -> set[Node]:
        """The values that reach a decomposition or a triangular solve."""
        calls = [node for node in self._body if node.op in LAPACK_OPS]
        return self._trace_sources(calls, lambda node: node.is_tensor)

    @cached_property
    def subtracted_states(self) -> set[Node]:
        """The states whose difference from another value is taken, other than in an update."""
        interpolated = {x.difference for x in map(match_interpolation, self._body) if x}
        weights = self._propagate_origins({copy: copy for copy in self._copies}, _is_scaling)
        terms = self._propagate_origins(self._states, _is_polynomial)
        copied_states = self._propagate_origins(self._states, _is_copy)
        results: set[Node] = set()
        for node in self._body:
            is_difference = node.op is Op.SUBTRACT and node not in interpolated
            if is_difference and not any(weights[operand] for operand in node.operands):
                results |= _list_paired_states(node, terms)
                if node not in self._states:
                    results.update(*(copied_states[operand] for operand in node.operands))
        return results

    @cached_property
    def preconditioned_states(self) -> set[Node]:
        """The states that have a matrix product with another state, such as a basis."""
        terms = self._propagate_origins(self._states, _is_linear_map)
        products = (node for node in self._body if node.op is Op.MATMUL)
        return {state for node in products for state in _list_paired_states(node, terms)}

    @cached_property
    def orthogonalized_states(self) -> set[Node]:
        """The states that reach both operands of a matrix product, or a decomposition."""
        terms = self._propagate_origins(self._states, lambda node: node.is_tensor)
        products = (node.operands for node in self._body if node.op is Op.MATMUL)
        squared = {state for left, right in products for state in terms[left] & terms[right]}
        return squared | self.decomposed_values

    def is_decomposition_result(self, state: Node) -> bool:
        return any(node.op in LAPACK_OPS for node in self._trace_sources([state], _is_copy))

    def is_gram_matrix(self, state: Node) -> bool:
        """Return whether `state` is a square matrix that accumulates matrix products."""
        is_square = len(state.shape) > 1 and state.shape[-1] == state.shape[-2]
        terms = collect_linear_terms([self._next_values[state]])
        return is_square and any(term.op is Op.MATMUL for term in terms)

    def is_mask(self, state: Node) -> bool:
        """Return whether each element is always -1, 0 or 1."""
        return self._is_closed(state, _MASK_OPS, (Op.NUMBER, Op.SIGN), lambda x: x in (-1, 0, 1))

    def is_integer(self, state: Node) -> bool:
        return self._is_closed(state, _INTEGER_OPS, _INTEGER_SOURCE_OPS, float.is_integer)

    def _is_closed(
        self,
        state: Node,
        ops: Collection[Op],
        source_ops: Collection[Op],
        is_member: Callable[[float], bool],
    ) -> bool:
        """Return whether only `ops` compute `state`, from `source_ops` and from such constants."""
        return all(
            is_member(float(node.value))
            if node.op in (Op.CONSTANT, Op.STATE)
            else node.op in ops or node.op in source_ops or node.type.is_boolean
            for node in self._trace_sources(
                [state], lambda x: x.op in ops and not x.type.is_boolean
            )
        )

    def _propagate_origins(
        self, origins: Mapping[Node, Node], is_traversed: Callable[[Node], bool]
    ) -> dict[Node, frozenset[Node]]:
        """Map each node to the values of the nearest `origins` that reach it by traversed nodes."""
        results: dict[Node, frozenset[Node]] = {}
        for node in self._body:
            if node in origins:
                results[node] = frozenset([origins[node]])
            else:
                operands = node.operands if is_traversed(node) else ()
                results[node] = frozenset[Node]().union(*(results[x] for x in operands))
        return results

    def _trace_sources(
        self, roots: Iterable[Node], is_traversed: Callable[[Node], bool]
    ) -> set[Node]:
        """Return what reaches `roots` through traversed nodes, in this step or in earlier ones."""
        sources: set[Node] = set()
        pending = list(roots)
        while pending:
            if (node := pending.pop()) not in sources:
                sources.add(node)
                if node in self._next_values:
                    pending.append(self._next_values[node])
                elif is_traversed(node):
                    pending += node.operands
        return sources


def _list_paired_states(node: Node, states: Mapping[Node, frozenset[Node]]) -> frozenset[Node]:
    """Return the `states` of the two operands of `node`, if they combine different ones."""
    left, right = (states[operand] for operand in node.operands)
    return left | right if left and right and len(left | right) > 1 else frozenset()


def _is_singular_at_zero(node: Node) -> bool:
    if node.op is Op.POWER:
        exponent = node.operands[1]
        return exponent.op is not Op.CONSTANT or exponent.value < 0
    return node.op in (Op.RSQRT, Op.LOG)


def _is_copy(node: Node) -> bool:
    return node.op in _COPYING_OPS


def _is_scaling(node: Node) -> bool:
    return _is_copy(node) or node.op in (Op.MULTIPLY, Op.DIVIDE, Op.NEGATE)


def _is_polynomial(node: Node) -> bool:
    return node.is_tensor and (_is_scaling(node) or node.op in (Op.POWER, Op.ADD, Op.SUBTRACT))


def _is_linear_map(node: Node) -> bool:
    return is_linear(node) or node.op is Op.MATMUL


def _is_continuous_map(node: Node) -> bool:
    """Return whether each element of `node` depends continuously on one of each operand."""
    is_elementwise = node.is_pointwise or _is_copy(node)
    return node.is_tensor and is_elementwise and node.op not in STEP_FUNCTION_OPS

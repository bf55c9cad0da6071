"""Keeps arithmetic on counters exact up to 2^31, for targets whose scalars are float32.

A counter above 2^24 is rounded in float32. That is harmless in a smooth function such as
`beta^step`, but not in a comparison, a remainder, a rounding or a difference. The arithmetic that
leads from a counter to such an operation is rewritten on pairs of floats.
"""

import math

from optdsl.ir.nodes import Node, Program, collect_ancestors, make_constant, rewrite_program
from optdsl.ir.ops import COMPARISON_OPS, BindingTime, Op
from optdsl.ir.types import DType
from optdsl.passes import float_pairs
from optdsl.passes.common_subexpressions import eliminate_common_subexpressions
from optdsl.passes.constant_folding import fold_constants
from optdsl.passes.float_pairs import Pair, Scalar

_ROUNDING_OPS = (Op.FLOOR, Op.CEIL, Op.ROUND)
_PRODUCT_OPS = (Op.MULTIPLY, Op.DIVIDE)
_PAIR_OPS = (
    *(Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.ABS, Op.MODULO, Op.MINIMUM, Op.MAXIMUM, Op.SELECT),
    *_PRODUCT_OPS,
    *_ROUNDING_OPS,
)
_MAX_OFFSET = 64
_MAX_EXACT_BOUND = 2**23


def widen_counters(program: Program) -> Program:
    analysis = _CounterAnalysis(program)
    if program.compute_dtype is DType.FLOAT64 or not analysis.sensitive:
        return program
    operands = (operand for node in analysis.sensitive for operand in node.operands)
    widened = analysis.wide.intersection(
        [*analysis.sensitive, *collect_ancestors(operands, lambda node: node not in analysis.wide)]
    )
    originals, pairs = iter(program.body), dict[Node, Pair]()

    def get_pair(node: Node) -> Pair:
        is_static = node.binding_time <= BindingTime.ATTRIBUTE
        if is_static and node not in pairs and not node.type.is_boolean:
            pairs[node] = float_pairs.split_static_value(Scalar(node))
        return pairs.get(node) or Pair(Scalar(node))

    def rewrite_node(node: Node) -> Node:
        original = next(originals)
        if original not in widened and original not in analysis.sensitive:
            return node
        operand_pairs = list(map(get_pair, node.operands))
        if original not in widened:
            return _compute_from_pairs(node, operand_pairs).node
        pair = _compute_pair(node, operand_pairs, original in analysis.offsets)
        if original in analysis.sensitive and node.op in (Op.ADD, Op.SUBTRACT):
            left, right = operand_pairs
            subtrahend = right if node.op is Op.SUBTRACT else float_pairs.negate_pair(right)
            node = float_pairs.compute_difference(left, subtrahend).node
        elif original in analysis.sensitive or node.op is Op.INPUT:
            node = pair.round_to_float32().node
        pairs[node] = pair
        return node

    return eliminate_common_subexpressions(fold_constants(rewrite_program(program, rewrite_node)))


class _CounterAnalysis:
    def __init__(self, program: Program) -> None:
        # The only input of a program with a scalar result is a schedule's step.
        targets = (output.target for output in program.outputs)
        is_schedule = any(node.op is Op.RESULT and not node.is_tensor for node in targets)
        counters = program.get_leaves(Op.COUNT, *[Op.INPUT] * is_schedule)
        self.offsets = dict.fromkeys(counters, 0.0)
        """The counters plus small integers, with a bound on the magnitude of that integer."""
        self.wide = set(counters)
        """The scalars that can be computed from counters on pairs."""
        self._unbounded = set(counters)
        self.sensitive: set[Node] = set()
        """The nodes whose result a relative error of 2^-24 in an operand can change entirely."""
        for node in program.body:
            if not node.is_tensor and not self.wide.isdisjoint(node.operands):
                self._classify_node(node)

    def _classify_node(self, node: Node) -> None:
        constants = [operand.value for operand in node.operands if operand.op is Op.CONSTANT]
        if node.op in (Op.ADD, Op.SUBTRACT) and constants and constants[0].is_integer():
            offset = self.offsets.get(node.operands[0], math.inf) + abs(constants[0])
            if offset <= _MAX_OFFSET:
                self.offsets[node] = offset
        is_unbounded = not self._unbounded.isdisjoint(node.operands)
        if self._is_sensitive(node, constants, is_unbounded):
            self.sensitive.add(node)
        has_rounded_factor = node.op in _PRODUCT_OPS and any(
            operand not in self.wide and operand.binding_time > BindingTime.SCHEDULED
            for operand in node.operands
        )
        if node.op in _PAIR_OPS and not has_rounded_factor:
            self.wide.add(node)
            if is_unbounded and not (node.op is Op.MINIMUM and constants):
                self._unbounded.add(node)

    def _is_sensitive(self, node: Node, constants: list[float], is_unbounded: bool) -> bool:
        if node.op in COMPARISON_OPS:
            has_exact_bound = any(c.is_integer() and abs(c) < _MAX_EXACT_BOUND for c in constants)
            return not (has_exact_bound and any(x in self.offsets for x in node.operands))
        if node.op in (Op.ADD, Op.SUBTRACT):
            is_increment = node.op is Op.ADD and any(constant >= 0 for constant in constants)
            return is_unbounded and not is_increment and node not in self.offsets
        if node.op is Op.POWER:
            return node.operands[0].op is Op.CONSTANT and constants == [-1]
        is_periodic = node.op in (Op.SIN, Op.COS) and is_unbounded
        return is_periodic or node.op in (Op.MODULO, *_ROUNDING_OPS)


def _compute_from_pairs(node: Node, operands: list[Pair]) -> Scalar:
    """Return the result of a comparison, or of a periodic function of its last operand."""
    if node.op in COMPARISON_OPS:
        return float_pairs.compare_pairs(node.op, *operands)
    period = Scalar(make_constant(2 if node.op is Op.POWER else math.tau))
    remainder = float_pairs.compute_modulo(operands[-1], float_pairs.split_static_value(period))
    phase = remainder.round_to_float32()
    if node.op is Op.POWER:
        return Scalar(node.operands[0]).apply(node.op, phase)
    return phase.apply(node.op)


def _compute_pair(node: Node, operands: list[Pair], is_offset: bool) -> Pair:
    value = Scalar(node)
    if not operands:
        return Pair(value.apply(Op.COUNT_HIGH), value.apply(Op.COUNT_LOW), is_normalized=False)
    first, last = operands[0], operands[-1]
    if is_offset:
        return Pair(first.high, first.low.apply(node.op, last.high), is_normalized=False)
    match node.op:
        case Op.NEGATE:
            return float_pairs.negate_pair(first)
        case Op.ABS:
            is_negative = first.round_to_float32().apply(Op.LESS, 0)
            return float_pairs.select_pair(is_negative, float_pairs.negate_pair(first), first)
        case Op.SELECT:
            return float_pairs.select_pair(Scalar(node.operands[0]), operands[1], last)
        case Op.MINIMUM | Op.MAXIMUM:
            comparison = Op.LESS if node.op is Op.MINIMUM else Op.GREATER
            selects_first = float_pairs.compare_pairs(comparison, first, last)
            pair = float_pairs.select_pair(selects_first, first, last)
        case Op.ADD:
            pair = float_pairs.add_pairs(first, last)
        case Op.SUBTRACT:
            pair = float_pairs.add_pairs(first, float_pairs.negate_pair(last))
        case Op.MULTIPLY:
            pair = float_pairs.multiply_pairs(first, last)
        case Op.DIVIDE:
            pair = float_pairs.divide_pairs(first, last)
        case Op.MODULO:
            pair = float_pairs.compute_modulo(first, last)
        case _:
            pair = float_pairs.round_pair(node.op, first)
    # An infinite operand makes the error term NaN. The float32 result is then the right one.
    return float_pairs.select_pair((pair.low + value).apply(Op.ISFINITE), pair, Pair(value))

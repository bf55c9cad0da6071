"""Builds IR for arithmetic on pairs of float32 values, whose sum has about 46 significant bits.

The algorithms are Dekker's (1971). Every product that they cancel is exact, so a compiler may fuse
multiplications with additions.
"""

from dataclasses import dataclass

from optdsl.ir.nodes import Node, make_constant, make_elementwise
from optdsl.ir.ops import BindingTime, Op

_RELATIVE_ERROR = 2.0**-42
"""A bound on the error of a few products and quotients."""
_MAX_SPLIT_MAGNITUDE = 2.0**126


@dataclass(frozen=True)
class Scalar:
    """A scalar node with arithmetic operators."""

    node: Node

    def apply(self, op: Op, *others: "Scalar | float") -> "Scalar":
        operands = (x.node if isinstance(x, Scalar) else make_constant(x) for x in others)
        return Scalar(make_elementwise(op, self.node, *operands))

    def __add__(self, other: "Scalar | float") -> "Scalar":
        return self.apply(Op.ADD, other)

    def __sub__(self, other: "Scalar | float") -> "Scalar":
        return self.apply(Op.SUBTRACT, other)

    def __mul__(self, other: "Scalar | float") -> "Scalar":
        return self.apply(Op.MULTIPLY, other)

    def __truediv__(self, other: "Scalar | float") -> "Scalar":
        return self.apply(Op.DIVIDE, other)


ZERO = Scalar(make_constant(0))


@dataclass(frozen=True)
class Pair:
    """The value `high + low`."""

    high: Scalar
    low: Scalar = ZERO
    is_normalized: bool = True
    """Whether `high` is the float32 value nearest to the sum."""
    is_rounded: bool = False
    """Whether a product or quotient may have left it just beside a value that float64 reaches."""

    def round_to_float32(self) -> Scalar:
        return self.high if self.is_normalized else self.high + self.low


def split_static_value(value: Scalar) -> Pair:
    """Split a value that the host computes in float64."""
    is_in_range = value.apply(Op.ABS).apply(Op.LESS, _MAX_SPLIT_MAGNITUDE)
    high, low = _split_significand(value, 24)
    return select_pair(is_in_range, Pair(high, low), Pair(value))


def select_pair(condition: Scalar, then: Pair, otherwise: Pair) -> Pair:
    return Pair(
        condition.apply(Op.SELECT, then.high, otherwise.high),
        condition.apply(Op.SELECT, then.low, otherwise.low),
        then.is_normalized and otherwise.is_normalized,
        then.is_rounded or otherwise.is_rounded,
    )


def negate_pair(a: Pair) -> Pair:
    return Pair(a.high.apply(Op.NEGATE), a.low.apply(Op.NEGATE), a.is_normalized, a.is_rounded)


def compute_difference(a: Pair, b: Pair) -> Scalar:
    """Return `a - b` in float32, without cancellation."""
    return a.high - b.high + a.low - b.low


def compare_pairs(op: Op, a: Pair, b: Pair) -> Scalar:
    left, right = a.high - b.high + a.low, b.low
    if a.is_rounded or b.is_rounded:
        distance = (left - right).apply(Op.ABS)
        is_equal = distance.apply(Op.LESS, b.high.apply(Op.ABS) * _RELATIVE_ERROR)
        left = is_equal.apply(Op.SELECT, right, left)
    return left.apply(op, right)


def add_pairs(a: Pair, b: Pair) -> Pair:
    high, error = _add_exactly(a.high, b.high)
    return Pair(high, error + a.low + b.low, False, a.is_rounded or b.is_rounded)


def multiply_pairs(a: Pair, b: Pair) -> Pair:
    a, b = _normalize_pair(a), _normalize_pair(b)
    (a1, a2), (b1, b2) = _split_significand(a.high), _split_significand(b.high)
    high, error = _add_ordered(a1 * b1, a1 * b2 + a2 * b1)
    low = error + a2 * b2 + (a.high * b.low + a.low * b.high)
    return Pair(*_add_ordered(high, low), is_rounded=True)


def divide_pairs(a: Pair, b: Pair) -> Pair:
    a, b = _normalize_pair(a), _normalize_pair(b)
    quotient = a.high / b.high
    correction = _subtract_multiple(a, quotient, b).round_to_float32() / b.high
    return Pair(*_add_ordered(quotient, correction), is_rounded=True)


def compute_modulo(a: Pair, b: Pair) -> Pair:
    """Subtract an estimated multiple of `b`, and then the few multiples that remain."""
    b = _normalize_pair(b)
    rest = _subtract_multiple(a, (a.high / b.high).apply(Op.ROUND), b)

    def subtract_periods(count: Scalar) -> Pair:
        return Pair(rest.high - count * b.high, rest.low - count * b.low, False)

    count = (rest.round_to_float32() / b.high).apply(Op.FLOOR)
    # The division rounds up for a remainder just below a large `b`.
    is_excessive = (subtract_periods(count).round_to_float32() * b.high).apply(Op.LESS, 0)
    return subtract_periods(count - is_excessive.apply(Op.NUMBER))


def round_pair(op: Op, a: Pair) -> Pair:
    """Apply `Op.FLOOR`, `Op.CEIL` or `Op.ROUND`."""
    a = _normalize_pair(a)
    # An even base preserves the rounding of ties to even.
    whole = (a.high * 0.5).apply(Op.ROUND) * 2 if op is Op.ROUND else a.high.apply(Op.ROUND)
    fraction = a.high - whole + a.low
    if op is Op.ROUND:
        return Pair(whole, fraction.apply(op), False)
    nearest = fraction.apply(Op.ROUND)
    excess = a.high - whole - nearest + a.low
    if a.is_rounded:
        tolerance = a.high.apply(Op.ABS) * _RELATIVE_ERROR
        excess = excess + tolerance if op is Op.FLOOR else excess - tolerance
    return Pair(whole, nearest + excess.apply(op), False)


def _subtract_multiple(a: Pair, factor: Scalar, b: Pair) -> Pair:
    """Return `a - factor * b`, for a `factor` close to `a / b`."""
    (f1, f2), (b1, b2) = _split_significand(factor), _split_significand(b.high)
    return Pair(a.high - f1 * b1 - f1 * b2 - f2 * b1 - f2 * b2, a.low - factor * b.low, False)


def _normalize_pair(a: Pair) -> Pair:
    return a if a.is_normalized else Pair(*_add_exactly(a.high, a.low), is_rounded=a.is_rounded)


def _add_exactly(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Return the rounded sum and its error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _add_ordered(larger: Scalar, smaller: Scalar) -> tuple[Scalar, Scalar]:
    total = larger + smaller
    return total, smaller - (total - larger)


def _split_significand(value: Scalar, high_bits: int = 12) -> tuple[Scalar, Scalar]:
    """Return the leading `high_bits` bits of `value`, and the rest."""
    precision = 53 if value.node.binding_time <= BindingTime.ATTRIBUTE else 24
    scaled = value * 2.0 ** (precision - high_bits) + value
    high = scaled - (scaled - value)
    return high, value - high

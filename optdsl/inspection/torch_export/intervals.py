"""Bounds on numbers, which show where Python's arithmetic cannot raise.

The language follows IEEE 754, whereas `1 / 0` and `math.sqrt(-1)` raise. An export uses Python's
own operation if the bounds exclude such operands, and a helper otherwise.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def fits_int64(self) -> bool:
        return max(-self.low, self.high) < 2**63

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


UNBOUNDED = Interval()
UNIT = Interval(0, 1)
NON_NEGATIVE = Interval(0)
COUNT = Interval(0, 2.0**63)
POSITIVE_COUNT = Interval(1, COUNT.high)
_THRESHOLDS = (-math.inf, -COUNT.high, -1, 0, math.ulp(0), 1 - 2**-53, 1, COUNT.high, math.inf)
_OPERATORS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
    "min": min,
    "max": max,
}


def join_intervals(first: Interval, second: Interval) -> Interval:
    """Return an interval that contains both. It has few possible bounds, so loops converge."""
    low, high = min(first.low, second.low), max(first.high, second.high)
    return Interval(
        low if first.low == second.low else max(x for x in _THRESHOLDS if x <= low),
        high if first.high == second.high else min(x for x in _THRESHOLDS if x >= high),
    )


def apply_operator(name: str, left: Interval, right: Interval) -> Interval:
    """Bound a binary operator, `min` or `max`, which are monotonic in each operand."""
    if name == "%":
        return Interval(0, right.high) if right.low > 0 else UNBOUNDED
    if name == "^" and left.low < 0:
        return NON_NEGATIVE if right.low == right.high and right.low % 2 == 0 else UNBOUNDED
    if name not in _OPERATORS or (name == "/" and not right.excludes_zero):
        return UNBOUNDED
    with np.errstate(all="ignore"):
        corners = [float(_OPERATORS[name](np.float64(a), b)) for a in left for b in right]
    # The corners next to an indeterminate one, such as 0 * inf, bound its neighborhood.
    corners = [corner for corner in corners if not math.isnan(corner)]
    return Interval(min(corners), max(corners)) if corners else UNBOUNDED


def apply_function(name: str, operand: Interval) -> Interval:
    """Bound the elementwise built-in `name`."""
    if name in ("sin", "cos", "tanh", "erf", "sign"):
        return Interval(-1, 1)
    if name in ("sqrt", "exp", "expm1", "log", "log1p", "floor", "ceil", "round"):
        with np.errstate(all="ignore"):
            low, high = (float(getattr(np, name)(float(bound))) for bound in operand)
        return UNBOUNDED if math.isnan(low) else Interval(low, high)
    return NON_NEGATIVE if name in ("abs", "rsqrt") else UNBOUNDED


def restrict_interval(interval: Interval, comparison: str, other: Interval) -> Interval:
    """Return the part of `interval` in which `comparison` can hold against `other`."""
    low, high = interval
    is_unequal = comparison == "!=" and other.low == other.high
    if comparison in (">", ">=", "==") or (is_unequal and low == other.low):
        low = max(low, other.low if "=" in comparison and not is_unequal else _next_up(other.low))
    if comparison in ("<", "<=", "==") or (is_unequal and high == other.high):
        is_closed = "=" in comparison and not is_unequal
        high = min(high, other.high if is_closed else -_next_up(-other.high))
    return Interval(low, high) if low <= high else interval


def _next_up(number: float) -> float:
    return math.nextafter(number, math.inf)

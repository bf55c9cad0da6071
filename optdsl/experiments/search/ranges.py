"""The range and scale on which to vary an argument, from its value and the rule's `require`s."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.experiments.search.arguments import get_argument, replace_arguments, resolve_argument
from optdsl.runtime.settings.hyperparameters import Hyperparameters

Scale = Literal["log", "linear", "complement"]
"""On the scale "complement", 1 - value is spaced logarithmically."""
SCALES: tuple[Scale, ...] = get_args(Scale)

_MIN_LOG_VALUE, _MAX_VALUE = 1e-30, 1e30
_SIGNIFICANT_DIGITS = 3
_DEFAULT_FACTOR, _DEFAULT_INTEGER_FACTOR = 100, 4
_CLIP_SAMPLE_COUNT = 41
# A value of 0 has no scale, and a `require` need not limit a momentum. These go by convention.
_MOMENTUM_PATTERN = re.compile("momentum$|beta|β")
_WEIGHT_DECAY_PATTERN = re.compile("weight_decay|wd$")

type _Predicate = Callable[[float], bool]


@dataclass(frozen=True)
class ArgumentRange:
    low: float
    high: float
    scale: Scale = "log"
    is_integer: bool = False

    def __post_init__(self) -> None:
        if self.scale not in SCALES:
            raise make_unknown_name_error(f"the scale cannot be {self.scale!r}", self.scale, SCALES)
        minimum = _MIN_LOG_VALUE if self.scale == "log" else -_MAX_VALUE
        actual = f"got low={self.low:g} and high={self.high:g}"
        if not minimum <= self.low < self.high <= _MAX_VALUE:
            raise Error(f"expected {minimum:g} <= low < high <= {_MAX_VALUE:g}, {actual}")
        if self.scale == "complement" and self.high >= 1:
            raise Error(f"expected high < 1 on the scale `complement`, {actual}")
        if self.is_integer and math.ceil(self.low) > self.high:
            raise Error(f"expected a range that contains an integer, {actual}")

    def __str__(self) -> str:
        return f"{self.low:.12g}:{self.high:.12g}:{self.scale}"

    def transform_value(self, value: float) -> float:
        """Return the quantity that is spaced linearly or logarithmically. It is its own inverse."""
        return 1 - value if self.scale == "complement" else value

    def round_value(self, value: float) -> float:
        """Round within the range, so that a short printed value is exactly the one that ran."""
        if self.is_integer:
            return float(min(max(round(value), math.ceil(self.low)), math.floor(self.high)))
        resolution = min(abs(self.transform_value(value)) or 1, self.high - self.low)
        digit_count = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(resolution))
        return min(max(round(float(value), digit_count), self.low), self.high)

    def get_position(self, value: float) -> float:
        """Map the range to the interval from 0 to 1, uniformly on its scale."""
        convert = float if self.scale == "linear" else math.log
        low, high, x = (convert(self.transform_value(x)) for x in (self.low, self.high, value))
        return (x - low) / (high - low)

    def get_value(self, position: float) -> float:
        """The inverse of `get_position`, rounded."""
        low, high = self.transform_value(self.low), self.transform_value(self.high)
        is_linear = self.scale == "linear"
        point = low + position * (high - low) if is_linear else low * (high / low) ** position
        return self.round_value(self.transform_value(point))

    def list_values(self, count: int) -> tuple[float, ...]:
        """Return up to `count` distinct values, ascending and evenly spaced on the scale."""
        values = {self.get_value(index / (count - 1)) for index in range(1, count - 1)}
        ends = (self.low, self.high)
        return tuple(sorted({*values, *(map(self.round_value, ends) if self.is_integer else ends)}))


def infer_range(
    hyperparameters: Hyperparameters,
    name: str,
    bounds: tuple[float, float] | None = None,
    scale: Scale | None = None,
) -> ArgumentRange:
    """Return a range for the argument `name`, inferring the `bounds` and `scale` that are None."""
    value = get_argument(hyperparameters, name)
    path = resolve_argument(hyperparameters, name)
    base_name = path[-1].rpartition(".")[2]
    is_accepted = partial(accepts_value, hyperparameters, name)
    has_value = value is not None and math.isfinite(value)
    value = value if has_value and value else 0.0
    is_integer = has_value and _requires_integer(value, is_accepted)
    is_rate = path[0].endswith("lr") and path == resolve_argument(hyperparameters, path[0])
    is_weight_decay = bool(_WEIGHT_DECAY_PATTERN.search(base_name))
    is_momentum = not is_rate and _is_momentum(base_name, value, is_accepted)
    if bounds:
        low, high = bounds
        if is_momentum and 0 <= low < high < 1:
            return ArgumentRange(low, high, scale or "complement")
        is_wide = 0 < 10 * low <= high
        return ArgumentRange(low, high, scale or ("log" if is_wide else "linear"), is_integer)
    if is_momentum and has_value:
        distance = 1 - value if value else 0.1
        low, high, scale = max(0, 1 - _DEFAULT_FACTOR * distance), 1 - distance / 10, "complement"
    elif has_value and not (is_rate or is_weight_decay) and _is_fraction(value, is_accepted):
        low, high, scale = 0, 1, "linear"
    elif value > 0:
        factor = _DEFAULT_INTEGER_FACTOR if is_integer else _DEFAULT_FACTOR
        low, high, scale = value / factor, value * factor, "log"
        if is_rate:
            # Rules such as SGD have a default rate far below the usual best one.
            high = max(high, 1)
    elif value < 0 and not is_integer:
        low, high, scale = 2 * value, 0, "linear"
    elif has_value and is_weight_decay:
        low, high, scale = 1e-5, 1, "log"
    else:
        raise Error(
            f"`{name}` of `{hyperparameters.name}` has no default range, because"
            f" {f'its value is {value:g}' if has_value else 'it has no finite value'};"
            " expected its lowest and highest value"
        )
    unclipped = ArgumentRange(float(f"{low:.12g}"), float(f"{high:.12g}"), scale, is_integer)
    if clipped := _clip_range(unclipped, is_accepted):
        return clipped
    raise Error(f"`{hyperparameters.name}` accepts no other `{name}` near {value:g}")


def accepts_value(hyperparameters: Hyperparameters, name: str, value: float) -> bool:
    try:
        replace_arguments(hyperparameters, {name: value})
    except Error:
        return False
    return True


def _is_momentum(name: str, value: float, is_accepted: _Predicate) -> bool:
    if not (0.5 <= value < 1 or value == 0):
        return False
    return bool(
        value >= 0.9 or _MOMENTUM_PATTERN.search(name) or (is_accepted(0.99) and not is_accepted(1))
    )


def _is_fraction(value: float, is_accepted: _Predicate) -> bool:
    """Whether a `require` limits the value to 1. A linear scale cannot resolve one below 0.1."""
    return (0.1 <= value <= 1 or value == 0) and is_accepted(0.5) and not is_accepted(1.5)


def _requires_integer(value: float, is_accepted: _Predicate) -> bool:
    return value.is_integer() and any(
        not is_accepted(value + offset / 2) and is_accepted(value + offset) for offset in (1, -1)
    )


def _clip_range(unclipped: ArgumentRange, is_accepted: _Predicate) -> ArgumentRange | None:
    """Move each end inward to the first value that the rule accepts."""
    # The most common limit is 1, which need not be among the samples.
    values = sorted({*unclipped.list_values(_CLIP_SAMPLE_COUNT), unclipped.round_value(1)})
    low = next(filter(is_accepted, values), math.inf)
    high = next(filter(is_accepted, reversed(values)), -math.inf)
    return ArgumentRange(low, high, unclipped.scale, unclipped.is_integer) if low < high else None

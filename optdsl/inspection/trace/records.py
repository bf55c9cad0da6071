"""The data classes of a trace."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.diagnostics.render import escape_unprintable
from optdsl.diagnostics.source import Span
from optdsl.runtime.validation import describe_parameter

MAX_STORED_ELEMENTS = 16


@dataclass(frozen=True, eq=False)
class ValueSummary:
    """One value at one step. Statistics cover its finite elements, and are NaN if it has none."""

    shape: tuple[int, ...]
    mean: float
    rms: float
    min: float
    max: float
    nans: int
    infinities: int
    values: np.ma.MaskedArray[Any, Any] | None
    """None above `MAX_STORED_ELEMENTS`. Elements skipped by an elementwise condition are masked."""


def summarize_value(value: Array, mask: Array) -> ValueSummary:
    array = np.asarray(value, np.float64)
    selected = array[mask] if np.ndim(mask) else array.ravel()
    finite = selected[np.isfinite(selected)]
    nan_count = int(np.isnan(selected).sum())
    mean = rms = minimum = maximum = np.nan
    if finite.size:
        minimum, maximum = float(finite.min()), float(finite.max())
        # Scale first: squares overflow long before the values do, and traces debug diverging runs.
        scale = max(-minimum, maximum) or 1.0
        scaled = finite / scale
        mean, rms = scale * float(scaled.mean()), scale * float(np.sqrt(np.mean(scaled**2)))
    is_small = array.size <= MAX_STORED_ELEMENTS
    stored_values = np.ma.MaskedArray(array, np.logical_not(mask), copy=True) if is_small else None
    infinity_count = selected.size - finite.size - nan_count
    return ValueSummary(
        array.shape, mean, rms, minimum, maximum, nan_count, infinity_count, stored_values
    )


@dataclass(frozen=True, eq=False)
class TraceRow:
    """One assignment in the rule, or an input or output of the update."""

    name: str
    """Prefixed with the call path, as in `scale_by_adam/m`."""
    where: str
    """`FILE:LINE`, `given` or `stored`."""
    steps: list[ValueSummary | None]
    """None at a step that did not run the line."""


@dataclass(frozen=True)
class NonFiniteOrigin:
    """Where a NaN or an infinity arose."""

    kind: str
    """`NaN` or `infinity`."""
    step: int
    parameter: str
    span: Span | None
    """None if the value came from outside the rule."""
    source: str
    """The expression that produced it, or the name of the input that contained it."""

    @property
    def line(self) -> int | None:
        return self.span.line if self.span else None

    def __str__(self) -> str:
        prefix = (
            f"first {self.kind} at step {self.step}, for {describe_parameter(self.parameter)}: "
        )
        if self.span is None:
            return escape_unprintable(f"{prefix}`{self.source}` already contains it")
        text = self.span.source.text.split("\n")[self.span.line - 1].strip()
        lines = [f"{prefix}`{self.source}`", f"  {self.span.source.name}:{self.line}: {text}"]
        return "\n".join(map(escape_unprintable, lines))

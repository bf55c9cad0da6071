"""The `Trace` result and its rendering as a table."""

import html
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.diagnostics.render import escape_unprintable
from optdsl.inspection.trace.records import NonFiniteOrigin, TraceRow, ValueSummary
from optdsl.runtime.validation import describe_parameter

_ABSENT = "-"
_STEPS_PER_TABLE = 5


@dataclass(frozen=True, eq=False)
class Trace:
    title: str
    rows: Mapping[str, Sequence[TraceRow]]
    """The rows of each parameter, in evaluation order."""
    faults: Sequence[NonFiniteOrigin]
    """The first infinity and the first NaN, the earlier one first."""

    @property
    def fault(self) -> NonFiniteOrigin | None:
        return self.faults[0] if self.faults else None

    def steps(self, name: str, parameter: str | None = None) -> list[ValueSummary | None]:
        """Return the last value assigned to `name` at each step."""
        if parameter is None and len(self.rows) != 1:
            raise Error(
                f"the trace has {len(self.rows)} parameters; pass `parameter` to select one"
            )
        parameter = next(iter(self.rows)) if parameter is None else parameter
        if parameter not in self.rows:
            raise make_unknown_name_error(
                f"the trace has no parameter `{parameter}`", parameter, self.rows
            )
        rows = self.rows[parameter]
        if not (matching_steps := [row.steps for row in rows if row.name == name]):
            raise make_unknown_name_error(
                f"the trace has no value `{name}`", name, (row.name for row in rows)
            )
        return [
            next(filter(None, reversed(cells)), None) for cells in zip(*matching_steps, strict=True)
        ]

    def __repr__(self) -> str:
        parts = [escape_unprintable(self.title)]
        for parameter, rows in self.rows.items():
            step_count = len(rows[0].steps)
            for first_step in range(0, step_count, _STEPS_PER_TABLE):
                lines = _format_table(
                    rows, range(first_step, min(first_step + _STEPS_PER_TABLE, step_count))
                )
                parts.append("\n".join([escape_unprintable(describe_parameter(parameter)), *lines]))
        return "\n\n".join([*parts, *map(str, self.faults)])

    def _repr_html_(self) -> str:
        """Use `<pre>`, because a notebook would wrap plain text and misalign the columns."""
        style = "white-space: pre; overflow-x: auto"
        return f'<pre style="{style}">{html.escape(repr(self))}</pre>'


def _format_table(rows: Sequence[TraceRow], steps: range) -> list[str]:
    grid = [[["value"], ["where"], *([f"step {step + 1}"] for step in steps)]]
    for row in rows:
        cells = [_format_cell(row.steps[step]) for step in steps]
        grid.append([[escape_unprintable(row.name)], [escape_unprintable(row.where)], *cells])
    widths = [
        max(len(line) for cell in column for line in cell) for column in zip(*grid, strict=True)
    ]
    return [
        "  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip()
        for cells in grid
        for line in itertools.zip_longest(*cells, fillvalue="")
    ]


def _format_cell(summary: ValueSummary | None) -> list[str]:
    if summary is None:
        return [_ABSENT]
    if summary.values is None:
        counts = {"NaN": summary.nans, "inf": summary.infinities}
        return [
            f"mean {summary.mean:.3g}, rms {summary.rms:.3g}",
            f"  {summary.min:.3g} to {summary.max:.3g}",
            *(f"  {count:,} {kind}" for kind, count in counts.items() if count),
        ]
    matrix = summary.values.reshape(-1, summary.shape[-1] if summary.shape else 1)
    lines = [
        " ".join(_ABSENT if element is np.ma.masked else f"{element + 0.0:.5g}" for element in row)
        for row in matrix
    ]
    return [f"[{line}]" for line in lines] if summary.shape else lines

"""Formats measurements and Markdown tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from benchmarks.comparisons import Comparison
from benchmarks.compiled.cases import LAYOUTS

_WORKLOAD_ORDER = [*LAYOUTS, "small"]


@dataclass(frozen=True)
class PivotTable:
    """A report section: a row for each rule and call mode, a column for each workload and dtype."""

    title: str
    comparisons: Sequence[Comparison]
    format_cell: Callable[[Comparison], str]
    remark: str = ""


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |\n" for row in [headings, *rows]]
    return "".join([lines[0], "|---" * len(headings) + "|\n", *lines[1:]])


def format_pivot_table(table: PivotTable) -> str:
    rows: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for comparison in table.comparisons:
        cells = rows.setdefault((comparison.label, comparison.call_mode), {})
        cells[comparison.workload, comparison.dtype] = (
            table.format_cell(comparison) + comparison.mark
        )
    columns = sorted(
        {column for cells in rows.values() for column in cells},
        key=lambda column: (column[1] != "float32", _WORKLOAD_ORDER.index(column[0])),
    )
    body = format_table(
        ["Rule", "Call mode", *map(", ".join, columns)],
        (
            [f"`{label}`", call_mode, *(cells.get(column, "-") for column in columns)]
            for (label, call_mode), cells in sorted(rows.items())
        ),
    )
    return "\n\n".join(filter(None, [f"### {table.title}", table.remark, body]))


def format_ratio(ratio: float) -> str:
    decimal_count = 2 if ratio < 9.995 else 1 if ratio < 99.95 else 0
    return f"{ratio:.{decimal_count}f}x"


def format_inverse(ratio: float) -> str:
    return format_ratio(1 / ratio)


def format_percentage(ratio: float) -> str:
    return f"{ratio:.0%}"


def format_speedup(comparison: Comparison) -> str:
    text = format_ratio(comparison.speedup)
    return f"**{text}**" if comparison.speedup < 1 else text


def format_overhead(comparison: Comparison) -> str:
    """optdsl's value divided by the baseline's."""
    return format_inverse(comparison.speedup)


def format_speedup_percentage(comparison: Comparison) -> str:
    return format_percentage(comparison.speedup)


def format_milliseconds(comparison: Comparison) -> str:
    milliseconds = 1000 * comparison.optdsl_value
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds:.0f} ms"

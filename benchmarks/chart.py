"""Plots the speed-up of every case that a target covers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from benchmarks.comparisons import Comparison, filter_comparisons, find_worst_comparison
from benchmarks.jobs import LAYOUTS
from benchmarks.targets import Target

_MET_COLOR, _MISSED_COLOR, _SLOWER_COLOR = "#2166ac", "#e69f00", "#c1121f"
_MARKERS = {"float32": "o", "bfloat16": "^"}
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)


def _choose_color(speedup: float, min_speedup: float) -> str:
    if speedup >= min_speedup:
        return _MET_COLOR
    return _MISSED_COLOR if speedup >= 1 else _SLOWER_COLOR


def _draw_row(axes: Axes, row: int, comparisons: Sequence[Comparison], min_speedup: float) -> None:
    generator = np.random.default_rng(0)
    for dtype_index, (dtype, marker) in enumerate(_MARKERS.items()):
        speedups = [case.speedup for case in filter_comparisons(comparisons, dtype=dtype)]
        heights = row + 0.32 * (dtype_index - 0.5) + generator.uniform(-0.1, 0.1, len(speedups))
        colors = [_choose_color(speedup, min_speedup) for speedup in speedups]
        axes.scatter(speedups, heights, 16, colors, marker=marker, alpha=0.75, linewidths=0)
    axes.vlines(min_speedup, row - 0.42, row + 0.42, "black", linewidth=1.6)
    worst = find_worst_comparison(comparisons)
    text = f"{worst.rule.partition('(')[0]}{' + clip' * worst.clip} {worst.speedup:.2f}x"
    axes.text(1.01, row, text, transform=axes.get_yaxis_transform(), va="center", size=8)


def _build_legend_handles() -> list[Line2D]:
    entries = [
        *((dtype, marker, "grey") for dtype, marker in _MARKERS.items()),
        ("target", "|", "black"),
        ("target met", "s", _MET_COLOR),
        ("faster, target missed", "s", _MISSED_COLOR),
        ("slower, target missed", "s", _SLOWER_COLOR),
    ]
    return [
        Line2D([], [], marker=marker, color=color, linestyle="", label=label)
        for label, marker, color in entries
    ]


def draw_chart(targets: Sequence[Target], machine_description: str, path: Path) -> None:
    rows = [
        (target, workload, comparisons)
        for target in targets
        if not target.applies_to_mean
        for workload in LAYOUTS
        if (comparisons := filter_comparisons(target.comparisons, workload=workload))
    ]
    figure = Figure((10, 1.5 + 0.42 * len(rows)), layout="constrained")
    axes, labels = figure.subplots(), []
    for row, (target, workload, comparisons) in enumerate(rows):
        _draw_row(axes, row, comparisons, target.min_speedup)
        if not row or rows[row - 1][0] is not target:
            axes.axhline(row - 0.5, color="#dddddd", linewidth=0.8)
        case = target.case + f", {workload}" * (workload not in target.case.replace(" M", "M"))
        labels.append(f"{case}\nagainst {target.reference}".replace("`", ""))
    axes.set_xscale("log")
    limits = axes.get_xlim()
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5))
    axes.axvspan(limits[0], 1, color="#f3f3f3", zorder=0)
    axes.set_yticks(range(len(rows)), labels, size=8)
    axes.set_xlabel("Baseline time divided by optdsl time. In the grey region, optdsl is slower")
    axes.text(1.01, 1.005, "worst case", transform=axes.transAxes, size=8, weight="bold")
    figure.suptitle(f"One point for each rule and dtype. {machine_description}", size=10)
    handles = _build_legend_handles()
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)

"""The loss against the value of an argument, for a sweep and for tuning."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from optdsl.experiments.plots import figures
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.search.ranges import ArgumentRange
from optdsl.experiments.search.ranking import RankedResult, Ranking

MARKER_LEGEND = "○ best   ▲ off the axis   × diverged"
_COMPLEMENT_TICKS = np.array([0, 0.5, 0.8, 0.9, 0.95, 0.98, *(1 - 0.1 ** np.arange(2, 16))])


def render_tuning(ranking: Ranking, image_format: str) -> bytes:
    """Draw a row of panels for each rule, with one for each argument. A trial must have a run."""
    results = [result for result in ranking.results if result.ranges]
    column_count = max(len(result.ranges) for result in results)
    width, height = max(7, 0.9 + 3.9 * column_count), 1.2 + 2.9 * len(results)
    with figures.create_figure(ranking.problem.title, width, height) as figure:
        grid = figure.add_gridspec(len(results), column_count)
        for row, result in enumerate(results):
            for column, name in enumerate(result.ranges):
                axes = figure.add_subplot(grid[row, column])
                plot_sensitivity(axes, ranking.problem, name, [result], ranking.results)
                if column:
                    axes.set_ylabel("")
                else:
                    label = figures.wrap_text(result.label, int(8 * width / column_count))
                    axes.set_title(label, loc="left", fontweight="bold")
        figure.supxlabel("● trial   " + MARKER_LEGEND, fontsize=11)
        return figures.encode_figure(figure, image_format)


def plot_sensitivity(
    axes: Axes,
    problem: Problem,
    name: str,
    results: Sequence[RankedResult],
    all_results: Sequence[RankedResult],
) -> None:
    """Plot `results` on a vertical axis that fits `all_results`."""
    low, high = _compute_loss_limits(problem, all_results)
    for result in reversed(results):
        _plot_trials(axes, problem, name, result, high)
    marker_row_count = 0
    for result in results:
        diverged_values = [x.values[name] for x in result.trials if x.status == "diverged"]
        large_values = [x.values[name] for x in result.trials if high < x.loss < math.inf]
        style: dict[str, Any] = {
            "color": figures.get_line_style(result.index)["color"],
            "scaley": False,
        }
        for marker, values in (("x", diverged_values), ("^", large_values)):
            if values:
                heights = [0.97 - 0.035 * marker_row_count] * len(values)
                axes.plot(values, heights, marker, transform=axes.get_xaxis_transform(), **style)
        marker_row_count += bool(diverged_values or large_values)
    figures.set_value_axis(axes, low, high, top_margin=0.1 + 0.04 * len(results))
    axes.set(xlabel=name, ylabel=problem.metric_name)
    format_range_axis(axes, results[0].ranges[name])


def _compute_loss_limits(problem: Problem, results: Sequence[RankedResult]) -> tuple[float, float]:
    trials = [trial for result in results for trial in result.trials if trial.runs]
    initial_loss = max(float(trial.runs[0].losses[0]) for trial in trials)
    losses = [max(trial.loss, problem.min_loss) for trial in trials if trial.finished]
    low = min(losses, default=initial_loss)
    limit = figures.compute_loss_ceiling(low, max(low, initial_loss))
    return low, max((loss for loss in losses if loss <= limit), default=low)


def _plot_trials(
    axes: Axes, problem: Problem, name: str, result: RankedResult, limit: float
) -> None:
    color = figures.get_line_style(result.index)["color"]
    points = sorted((x.values[name], max(x.loss, problem.min_loss)) for x in result.trials)
    finite_points = [point for point in points if point[1] < math.inf]
    if not finite_points:
        return
    if len(result.ranges) > 1:
        # The other arguments scatter the losses, so the line is their lower envelope.
        all_losses = np.array(finite_points)[:, 1]
        from_left = np.minimum.accumulate(all_losses)
        from_right = np.minimum.accumulate(all_losses[::-1])[::-1]
        points = list(compress(finite_points, all_losses == np.maximum(from_left, from_right)))
    line = np.array(points)
    line[line[:, 1] > limit, 1] = math.nan
    axes.plot(*line.T, linewidth=1.5, **figures.get_line_style(result.index))
    values, losses = np.array(finite_points).T
    axes.plot(values[losses <= limit], losses[losses <= limit], "o", markersize=4, color=color)
    best_loss = max(result.loss, problem.min_loss)
    axes.plot(result.values[name], best_loss, "o", ms=12, mfc="none", mew=2, color=color)


def format_range_axis(axes: Axes, argument_range: ArgumentRange) -> None:
    """Give the horizontal axis the scale and the limits of `argument_range`."""
    low, high = map(argument_range.transform_value, (argument_range.low, argument_range.high))
    if argument_range.scale == "linear":
        axes.set_xlim(low - 0.05 * (high - low), high + 0.05 * (high - low))
        axes.locator_params(axis="x", nbins=5)
        return
    margin = (high / low) ** 0.05
    if argument_range.scale == "log":
        axes.set(xscale="log", xlim=(low / margin, high * margin))
        figures.format_log_axis(axes.xaxis)
        return
    axes.set_xscale("function", functions=(lambda x: -np.log1p(-x), lambda y: -np.expm1(-y)))
    axes.set_xlim(1 - low / margin, 1 - high * margin)
    is_inside = (argument_range.low <= _COMPLEMENT_TICKS.round(15)) & (
        0.999 * high <= 1 - _COMPLEMENT_TICKS
    )
    ticks = _COMPLEMENT_TICKS[is_inside]
    if len(ticks) > 5:
        ticks = ticks[~np.isin(ticks, (0.8, 0.95, 0.98))]
    ticks = ticks if len(ticks) > 2 else np.array(argument_range.list_values(4))
    axes.xaxis.set(major_locator=FixedLocator(ticks.tolist()), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.12g}"))

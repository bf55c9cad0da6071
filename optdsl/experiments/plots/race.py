"""The figure of a race: trajectories over contours, loss curves, metrics and the sweep."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optdsl.experiments.plots import figures
from optdsl.experiments.plots.metrics import plot_metric
from optdsl.experiments.plots.sensitivity import MARKER_LEGEND, plot_sensitivity
from optdsl.experiments.problems.base import RunResult
from optdsl.experiments.problems.surface_problem import SurfaceProblem
from optdsl.experiments.problems.surfaces import Surface
from optdsl.experiments.search.race import RaceRanking
from optdsl.experiments.search.ranking import RankedResult
from optdsl.experiments.smoothing import smooth_losses

_FRAME_COUNT = 60
_LEGEND_CHARACTERS_PER_INCH = 10
# Far outside any viewport, but small enough for the renderer to clip.
_MAX_COORDINATE = 1e4
_MAX_PLOTTED_LOSS = 1e30


@dataclass(frozen=True)
class _AnimatedLine:
    """A line with one point per step, and a marker on its last visible point."""

    line: Line2D
    marker: Line2D
    points: np.ndarray

    def set_step(self, step: int) -> None:
        visible_points = self.points[: step + 1]
        self.line.set_data(*visible_points.T)
        self.marker.set_data(*visible_points[-1:].T)


def render_race(race: RaceRanking, image_format: str) -> bytes:
    """Return a "png", an "svg" or an animated "gif". At least one result must have a run."""
    surface = race.problem.surface if isinstance(race.problem, SurfaceProblem) else None
    results = [result for result in race.results if result.best_trial.runs]
    swept_results = [result for result in results if result.ranges]
    metrics = _collect_metrics(results)
    panel_count = 1 + bool(surface) + bool(swept_results) + len(metrics)
    width = (8, 11, 14)[min(panel_count, 3) - 1]
    labels = [_format_label(result) for result in race.results]
    max_legend_columns = width * _LEGEND_CHARACTERS_PER_INCH // (max(map(len, labels)) + 6)
    legend_rows = math.ceil(len(labels) / max(1, max_legend_columns))
    height = figures.compute_grid_height(panel_count) + 0.27 * legend_rows
    with figures.create_figure(race.problem.title, width, height) as figure:
        panels, lines = iter(figures.add_panels(figure, panel_count)), []
        if surface:
            lines += _plot_trajectories(next(panels), surface, race, results)
        lines += _plot_loss_curves(next(panels), race, results)
        for name, curves in metrics.items():
            plot_metric(next(panels), name, curves, race.problem.step_count)
        if swept_results:
            axes, name = next(panels), race.names[0]
            plot_sensitivity(axes, race.problem, name, swept_results, swept_results)
            axes.set_title(MARKER_LEGEND)
        _add_legend(figure, race.results, labels, math.ceil(len(labels) / legend_rows))
        if image_format != "gif":
            return figures.encode_figure(figure, image_format)
        artists = [artist for line in lines for artist in (line.line, line.marker)]
        frames = _iterate_frames(lines, race.problem.step_count)
        return figures.encode_animation(figure, artists, frames)


def _collect_metrics(results: Sequence[RankedResult]) -> dict[str, dict[int, list[float]]]:
    """Return the first seed's curves, by the metric's name and the entry's index."""
    metrics: dict[str, dict[int, list[float]]] = {}
    for result in results:
        for name, values in result.best_trial.runs[0].metrics.items():
            metrics.setdefault(name, {})[result.index] = values
    return metrics


def _format_label(result: RankedResult) -> str:
    label = figures.wrap_text(result.label, 60)
    if not result.best_trial.finished:
        return f"{label}: {result.status}"
    return ", ".join([label, *(f"{name}={value:g}" for name, value in result.values.items())])


def _add_legend(
    figure: Figure, results: Sequence[RankedResult], labels: list[str], column_count: int
) -> None:
    handles = []
    for result in results:
        style = figures.get_line_style(result.index)
        handles.append(Line2D([], [], linewidth=3, visible=bool(result.best_trial.runs), **style))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count)


def _plot_trajectories(
    axes: Axes, surface: Surface, race: RaceRanking, results: Sequence[RankedResult]
) -> list[_AnimatedLine]:
    viewport = _compute_viewport(surface, results)
    _plot_contours(axes, surface, viewport)
    title = f"Paths, seed {race.seeds[0]}" if race.seeds[1:] else "Paths"
    axes.set(xlabel="x", ylabel="y", title=title, xlim=viewport[:, 0], ylim=viewport[:, 1])
    axes.grid(False)
    axes.locator_params(nbins=6)
    lines = []
    # The best result is on top and thinnest, so that overlapping trajectories stay visible.
    line_widths = np.linspace(1.6, min(3, 0.9 + 0.7 * len(results)), len(results))
    for result, line_width in zip(reversed(results), line_widths[::-1], strict=True):
        run = result.best_trial.runs[0]
        assert run.trajectory is not None
        points = run.trajectory
        if run.exceeds_initial_loss:
            # After leaving the viewport, a diverging trajectory would only obscure the others.
            points = _truncate_at_viewport(points, viewport)
        clipped_points = np.clip(points, -_MAX_COORDINATE, _MAX_COORDINATE)
        lines.append(_plot_line(axes, clipped_points, result, line_width))
    _annotate_point(axes, "start", points[0], "s", 6)
    for minimum in surface.minima:
        _annotate_point(axes, "minimum", minimum, "*", 15)
    return lines


def _plot_contours(axes: Axes, surface: Surface, viewport: np.ndarray) -> None:
    x, y = np.meshgrid(*np.linspace(viewport[0], viewport[1], 400).T)
    loss = surface.loss(x, y)
    # Each band covers more area than the one below, which resolves both flat and steep regions.
    levels = np.quantile(loss, np.linspace(0.13, 0.92, 10) ** 2)
    shades = [str(shade) for shade in np.linspace(1, 0.85, len(levels) + 1)]
    axes.contourf(x, y, loss, [-1, *levels, loss.max()], colors=shades)
    axes.contour(x, y, loss, levels, colors="0.72", linewidths=0.6)


def _compute_viewport(surface: Surface, results: Sequence[RankedResult]) -> np.ndarray:
    """Return the lower and upper corners, extended by up to 40% to fit the trajectories."""
    low, high = np.transpose(surface.viewport)
    runs = [result.best_trial.runs[0] for result in results]
    trajectories = [
        run.trajectory
        for run in runs
        if run.trajectory is not None and not run.exceeds_initial_loss
    ]
    points = np.vstack([surface.start, *trajectories])
    margin, max_extension = 0.04 * (high - low), 0.4 * (high - low)
    lower = np.clip(points.min(axis=0) - margin, low - max_extension, low)
    upper = np.clip(points.max(axis=0) + margin, high, high + max_extension)
    return np.array([lower, upper])


def _truncate_at_viewport(points: np.ndarray, viewport: np.ndarray) -> np.ndarray:
    """Drop the points after the first one outside `viewport`."""
    low, high = viewport
    is_inside = ((low <= points) & (points <= high)).all(axis=1)
    return points if is_inside.all() else points[: is_inside.argmin() + 1]


def _annotate_point(
    axes: Axes, label: str, point: np.ndarray | tuple[float, float], marker: str, size: int
) -> None:
    axes.plot(*point, marker=marker, markersize=size, color="black", zorder=4)
    box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.8, "linewidth": 0}
    xy, offset = (point[0], point[1]), (-12, 11) if label == "start" else (10, -19)
    axes.annotate(label, xy, offset, textcoords="offset points", fontsize=11, bbox=box, zorder=5)


def _plot_line(axes: Axes, points: np.ndarray, result: RankedResult, width: float) -> _AnimatedLine:
    style = figures.get_line_style(result.index)
    (line,) = axes.plot(*points.T, linewidth=width, zorder=3, **style)
    (marker,) = axes.plot(*points[-1], marker="o", markersize=8, mec="white", zorder=3.5, **style)
    return _AnimatedLine(line, marker, points)


def _plot_loss_curves(
    axes: Axes, race: RaceRanking, results: Sequence[RankedResult]
) -> list[_AnimatedLine]:
    lines, peaks, y_min = [], [], math.inf
    initial_loss = max(run.losses[0] for result in results for run in result.best_trial.runs)
    for result in reversed(results):
        best = result.best_trial
        runs = best.runs if best.finished else best.runs[-1:]
        curves = np.array([_compute_loss_curve(run, race.problem.min_loss) for run in runs])
        median, steps = np.median(curves, axis=0), np.arange(curves.shape[1])
        if len(curves) > 1:
            color = figures.get_line_style(result.index)["color"]
            axes.fill_between(steps, curves.min(0), curves.max(0), color=color, alpha=0.15, lw=0)
        lines.append(_plot_line(axes, np.column_stack([steps, median]), result, 1.8))
        peaks.append(median.max() if best.finished else initial_loss + abs(initial_loss))
        y_min = min(y_min, curves.min())
    if y_min <= race.problem.min_loss:
        axes.axhline(y_min, color="0.4", linewidth=1, linestyle=":")
        axes.annotate("solved", (0, y_min), (5, -13), textcoords="offset points", color="0.4")
    y_max = min(max(peaks), figures.compute_loss_ceiling(y_min, initial_loss))
    figures.set_value_axis(axes, y_min, y_max)
    axes.set(xlabel="step", xlim=(0, 1.02 * race.problem.step_count))
    loss_name = "Loss" if isinstance(race.problem, SurfaceProblem) else "Smoothed training loss"
    title = f"Median and range of {len(race.seeds)} seeds" if race.seeds[1:] else loss_name
    axes.set(title=title, ylabel=loss_name.lower())
    figures.format_integer_axis(axes.xaxis, 5)
    return lines


def _compute_loss_curve(run: RunResult, min_loss: float) -> np.ndarray:
    losses = np.nan_to_num(run.losses, nan=math.inf, posinf=math.inf)
    losses = np.clip(losses, max(min_loss, -_MAX_PLOTTED_LOSS), _MAX_PLOTTED_LOSS)
    return smooth_losses(losses) if run.trajectory is None else losses


def _iterate_frames(lines: Sequence[_AnimatedLine], step_count: int) -> Iterator[int]:
    # Optimizers move farthest in the early steps, so those get more frames.
    for step in np.unique(np.round(step_count * np.linspace(0, 1, _FRAME_COUNT) ** 2).astype(int)):
        for line in lines:
            line.set_step(step)
        yield step

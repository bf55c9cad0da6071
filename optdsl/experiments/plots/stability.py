"""The region in which a rule converges on a quadratic, colored by its speed."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm

from optdsl.experiments.plots import figures
from optdsl.experiments.stability import MAX_STABLE_RADIUS, RateSummary, StabilityStudy

_RATE_COUNT, _ROW_COUNT = 160, 80
_STEP_SCALE = LogNorm(1, 1000, clip=True)
_COLOR_MAP, _UNSTABLE_COLOR = "viridis_r", "#eeeeee"


def render_stability(
    study: StabilityStudy, summaries: Sequence[RateSummary], title: str, image_format: str
) -> bytes:
    """Draw the rate against the curvature, and against the second argument if there is one."""
    rate, panel_count = study.get_value(study.rate_name), 1 + bool(study.value_range)
    limits = [x.max_rate if x.max_rate < math.inf else x.best_rate for x in summaries]
    max_rate = max((x for x in limits if math.isfinite(x)), default=rate or 1)
    with figures.create_figure(title, 1.8 + 5 * panel_count, 5.2) as figure:
        panels = figure.subplots(1, panel_count, squeeze=False)[0]
        _plot_curvatures(panels[0], study, max_rate, rate)
        if study.value_range:
            _plot_values(panels[1], study, max_rate, rate)
        colorbar = figure.colorbar(ScalarMappable(_STEP_SCALE, _COLOR_MAP), ax=panels, extend="max")
        colorbar.set_label("steps to a 10 times smaller error")
        figures.format_log_axis(colorbar.ax.yaxis)
        figure.supxlabel("gray: diverges   ○ the given arguments", fontsize=11)
        return figures.encode_figure(figure, image_format)


def _plot_curvatures(
    axes: Axes, study: StabilityStudy, max_rate: float, rate: float | None
) -> None:
    rates = np.geomspace(max_rate / 1e4, max_rate * 100, _RATE_COUNT)
    curvatures = study.curvature * np.geomspace(1e-3, 1e3, _RATE_COUNT)
    axes.set(xscale="log", yscale="log", xlabel=study.rate_name, ylabel="curvature")
    radii = study.compute_radii(rates, curvatures=curvatures[:, None])
    _plot_region(axes, rates, curvatures, radii, (rate, study.curvature))
    figures.format_log_axis(axes.xaxis)
    figures.format_log_axis(axes.yaxis)


def _plot_values(axes: Axes, study: StabilityStudy, max_rate: float, rate: float | None) -> None:
    assert study.name and study.value_range
    rates = np.linspace(0, 1.1 * max_rate, _RATE_COUNT + 1)[1:]
    values = np.array(study.value_range.list_values(_ROW_COUNT))
    is_log = study.value_range.scale == "log"
    axes.set(xlabel=study.rate_name, ylabel=study.name, yscale="log" if is_log else "linear")
    axes.set_title(f"curvature {study.curvature:g}")
    radii = study.compute_radii(rates, values[:, None])
    _plot_region(axes, rates, values, radii, (rate, study.get_value(study.name)))
    if is_log:
        figures.format_log_axis(axes.yaxis)


def _plot_region(
    axes: Axes,
    x: np.ndarray,
    y: np.ndarray,
    radii: np.ndarray,
    point: tuple[float | None, float | None],
) -> None:
    is_stable = radii <= MAX_STABLE_RADIUS
    step_counts = np.clip(-1 / np.log10(np.clip(radii, 1e-3, 1 - 1e-9)), 1, None)
    masked = np.ma.masked_array(step_counts, ~is_stable)
    axes.grid(False)
    axes.set_facecolor(_UNSTABLE_COLOR)
    axes.pcolormesh(x, y, masked, norm=_STEP_SCALE, cmap=_COLOR_MAP, rasterized=True)
    if point[0] is not None and point[1] is not None:
        axes.plot(point[0], point[1], "o", ms=10, mfc="white", mec="black", mew=1.5)
    axes.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))

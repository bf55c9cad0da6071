"""Figures for one rule: a schedule, an initializer or a training run."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from optdsl.experiments.plots import figures
from optdsl.experiments.plots.metrics import plot_metric
from optdsl.experiments.smoothing import smooth_losses
from optdsl.experiments.training import TrainingResult

_BIN_COUNT = 61
_MIN_VARIANCE, _MAX_VARIANCE = 1e-30, 1e30


def render_schedule(title: str, steps: np.ndarray, values: np.ndarray, image_format: str) -> bytes:
    with figures.create_figure(title, 8, 4.2) as figure:
        axes = figure.subplots()
        axes.plot(steps, values, clip_on=False, zorder=3, **figures.get_line_style(0))
        axes.set(xlabel="step", ylabel="value", xlim=(0, steps[-1]))
        if not (values < 0).any():
            axes.set_ylim(0, 1.05 * values[np.isfinite(values)].max() or 1)
        figures.format_integer_axis(axes.xaxis)
        return figures.encode_figure(figure, image_format)


def render_initializer(
    title: str, weights: np.ndarray, variances: Mapping[str, np.ndarray], image_format: str
) -> bytes:
    with figures.create_figure(title, 11, 4.6) as figure:
        histogram_axes, variance_axes = figure.subplots(1, 2)
        _plot_histogram(histogram_axes, weights)
        _plot_variances(variance_axes, variances)
        return figures.encode_figure(figure, image_format)


def _plot_histogram(axes: Axes, weights: np.ndarray) -> None:
    # The range is symmetric about 0, and not empty when all weights are equal.
    limit = 1.05 * float(np.abs(weights).max()) or 1
    bins = np.linspace(-limit, limit, _BIN_COUNT + 1).tolist()
    axes.hist(weights.ravel(), bins=bins, density=True, color=figures.COLORS[0])
    shape = "×".join(map(str, weights.shape))
    axes.set(xlabel="weight", ylabel="density")
    axes.set_title(f"One {shape} layer: standard deviation {weights.std():.3g}")
    axes.locator_params(axis="x", nbins=6)


def _plot_variances(axes: Axes, variances: Mapping[str, np.ndarray]) -> None:
    plotted_values = [1.0]
    for index, (name, values) in enumerate(variances.items()):
        masked = np.where((values > _MIN_VARIANCE) & (values < _MAX_VARIANCE), values, math.nan)
        trend = "vanishes" if values[-1] <= _MIN_VARIANCE else "explodes"
        label = name if np.isfinite(masked[-1]) else f"{name}: {trend}"
        axes.plot(masked, marker="o", markersize=4, label=label, **figures.get_line_style(index))
        plotted_values.extend(masked[np.isfinite(masked)])
    y_limits = min(plotted_values) / 4, max(plotted_values) * 4
    axes.set(yscale="log", ylim=y_limits, xlim=(-0.5, len(masked) - 0.5))
    axes.set(xlabel="layer (0 is the input)", ylabel="variance before the activation")
    axes.set_title("A signal through the network")
    figures.format_integer_axis(axes.xaxis)
    figures.format_log_axis(axes.yaxis)
    axes.legend()


def render_training(title: str, result: TrainingResult, loss_name: str, image_format: str) -> bytes:
    """Plot the batch losses, the evaluation that is called `loss_name`, and the metrics."""
    losses = np.array([loss for loss in result.losses if math.isfinite(loss)])
    style, marker_color = figures.get_line_style(0), figures.COLORS[1]
    panel_count = 1 + len(result.metrics)
    width, height = (8, 11, 14)[min(panel_count, 3) - 1], figures.compute_grid_height(panel_count)
    with figures.create_figure(title, width, height) as figure:
        axes, *metric_panels = figures.add_panels(figure, panel_count)
        axes.plot(losses, linewidth=0.8, alpha=0.3, label="each batch", **style)
        axes.plot(smooth_losses(losses), label="smoothed", **style)
        if result.diverged:
            axes.axvline(len(losses), color=marker_color, linestyle=":", label="diverged")
        else:
            label = f"{loss_name}: {result.held_out_loss:.3g}"
            axes.plot(len(losses), result.held_out_loss, "o", color=marker_color, label=label)
            losses = np.append(losses, result.held_out_loss)
        # A loss that reaches 0 still gets a logarithmic axis.
        if len(limits := losses if (losses < 0).any() else losses[losses > 0]):
            figures.set_value_axis(axes, limits.min(), limits.max())
        axes.set(xlabel="step", ylabel="loss")
        figures.format_integer_axis(axes.xaxis)
        axes.legend()
        for panel, (name, values) in zip(metric_panels, result.metrics.items(), strict=True):
            plot_metric(panel, name, {0: values}, len(result.losses))
        return figures.encode_figure(figure, image_format)

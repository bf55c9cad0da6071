"""The losses of a fine-tuning run."""

import math
from collections.abc import Mapping

import numpy as np

from optdsl.experiments.plots import figures
from optdsl.experiments.smoothing import smooth_losses


def render_fine_tuning(
    title: str, training: Mapping[int, float], validation: Mapping[int, float], image_format: str
) -> bytes:
    """Plot losses by iteration. A tick on the horizontal axis marks each non-finite one."""
    finite = {iteration: loss for iteration, loss in training.items() if math.isfinite(loss)}
    iterations, losses = list(finite), np.array(list(finite.values()))
    style = figures.get_line_style(0)
    with figures.create_figure(title, 8, 4.6) as figure:
        axes = figure.subplots()
        axes.plot(iterations, losses, linewidth=0.8, alpha=0.3, label="each batch", **style)
        axes.plot(iterations, smooth_losses(losses), label="smoothed", **style)
        if validation:
            points = list(validation), list(validation.values())
            axes.plot(*points, marker="o", label="validation", **figures.get_line_style(1))
        if nonfinite := sorted(training.keys() - finite.keys()):
            transform, heights = axes.get_xaxis_transform(), [0.02] * len(nonfinite)
            axes.plot(nonfinite, heights, "|k", transform=transform, label="not finite")
        axes.set(xlabel="iteration", ylabel="loss")
        figures.format_integer_axis(axes.xaxis)
        axes.legend()
        return figures.encode_figure(figure, image_format)

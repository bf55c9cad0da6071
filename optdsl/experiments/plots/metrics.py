"""The values of a rule's `metric` statements over the steps of a run."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from optdsl.experiments.plots import figures


def plot_metric(
    axes: Axes, name: str, curves: Mapping[int, Sequence[float]], step_count: int
) -> None:
    """`curves` has the values after each update, by the index that selects the line's style."""
    for index, values in curves.items():
        steps = np.arange(1, len(values) + 1)
        axes.plot(steps, values, linewidth=1.3, **figures.get_line_style(index))
    all_values = np.concatenate([np.asarray(values) for values in curves.values()])
    finite_values = all_values[np.isfinite(all_values)]
    if finite_values.size:
        low, high = float(finite_values.min()), float(finite_values.max())
        figures.set_value_axis(axes, low, high, is_log=0 < 10 * low < high)
    axes.set(xlabel="step", xlim=(0, 1.02 * step_count), ylabel="mean over the parameters")
    axes.set_title(figures.wrap_text(name, 36))
    figures.format_integer_axis(axes.xaxis, 5)

"""The shared figure style, and encoding as PNG, SVG or GIF without a display."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from optdsl.diagnostics.render import escape_unprintable

# The Okabe-Ito palette, which color-blind readers can distinguish, without its pale yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
_LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")
_RC_PARAMS = {
    # Titles and labels contain file names, in which `$` must not start mathtext.
    "text.parse_math": False,
    "font.size": 12,
    "figure.dpi": 100,
    "figure.titlesize": 15,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,
    "axes.titlesize": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.linewidth": 2,
    # A fixed salt, together with omitting the date, makes SVG output reproducible.
    "svg.hashsalt": "optdsl",
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_TITLE_CHARACTERS_PER_INCH = 8
_MAX_COLUMN_COUNT = 3
_FRAME_MS, _LAST_FRAME_MS = 70, 2000


@contextmanager
def create_figure(title: str, width: float, height: float) -> Iterator[Figure]:
    """Yield a styled figure. Encode it inside the block: ticks are created during rendering."""
    with matplotlib.style.context(["default", _RC_PARAMS]), np.errstate(all="ignore"):
        figure = Figure((width, height), layout="constrained")
        FigureCanvasAgg(figure)
        figure.suptitle(wrap_text(title, int(width * _TITLE_CHARACTERS_PER_INCH)))
        yield figure


def compute_grid_height(panel_count: int) -> float:
    return 0.8 + 4 * math.ceil(panel_count / _MAX_COLUMN_COUNT)


def add_panels(figure: Figure, panel_count: int) -> list[Axes]:
    """Fill the rows of a grid whose height is `compute_grid_height(panel_count)`."""
    row_count = math.ceil(panel_count / _MAX_COLUMN_COUNT)
    column_count = math.ceil(panel_count / row_count)
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def wrap_text(text: str, width: int) -> str:
    lines = map(escape_unprintable, text.split("\n"))
    return "\n".join(textwrap.fill(line, width, max_lines=3, placeholder=" …") for line in lines)


def get_line_style(series_index: int) -> dict[str, Any]:
    cycle, color_index = divmod(series_index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


def format_log_axis(axis: Axis) -> None:
    """Label a logarithmic axis without mathtext. Its limits must already be set."""
    low, high = np.log10(axis.get_view_interval())
    if high - low < 0.4:
        axis.set_major_locator(MaxNLocator(5))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    elif high - low < 2.5:
        mantissas = (1, 2, 5) if high - low > 0.9 else (1, 1.5, 2, 3, 4, 5, 6, 8)
        axis.set_major_locator(LogLocator(subs=mantissas))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    else:
        axis.set_major_formatter(FuncFormatter(_format_power_of_ten))
    axis.set_minor_formatter(NullFormatter())


def set_value_axis(
    axes: Axes, low: float, high: float, top_margin: float = 0.05, is_log: bool = True
) -> None:
    """Fit the vertical axis to the values from `low` to `high`. It is linear if `low` <= 0."""
    if is_log and low > 0:
        ratio = max(high / low, 1.5)
        axes.set(yscale="log", ylim=(low / ratio**0.07, high * ratio**top_margin))
        format_log_axis(axes.yaxis)
    else:
        span = high - low or abs(high) or 1
        axes.set_ylim(low - 0.07 * span, high + top_margin * span)


def compute_loss_ceiling(lowest_loss: float, initial_loss: float) -> float:
    """Return the largest loss that an axis shows. Larger ones would compress all the others."""
    return 10 * initial_loss if lowest_loss > 0 else 2 * initial_loss - lowest_loss


def _format_power_of_ten(value: float, _: object) -> str:
    exponent = round(math.log10(value)) if 0 < value < math.inf else 0
    return f"{value:g}" if exponent in (0, 1) else "10" + str(exponent).translate(_SUPERSCRIPTS)


def format_integer_axis(axis: Axis, max_intervals: int = 6) -> None:
    axis.set_major_locator(MaxNLocator(max_intervals, integer=True, steps=[1, 2, 5, 10]))


def encode_figure(figure: Figure, image_format: str) -> bytes:
    """Encode `figure` as "png" or "svg"."""
    buffer, omitted_key = io.BytesIO(), "Date" if image_format == "svg" else "Software"
    figure.savefig(buffer, format=image_format, metadata={omitted_key: None})
    return buffer.getvalue()


def encode_animation(
    figure: Figure, animated_artists: Iterable[Artist], frames: Iterator[object]
) -> bytes:
    """Encode a GIF. Advancing `frames` updates `animated_artists`; the rest is rendered once."""
    canvas: Any = figure.canvas
    # The complete figure contains every color, and a palette shared by all frames avoids flicker.
    canvas.draw()
    palette = _capture_image(canvas).quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1)
    figure.set_layout_engine("none")
    artists = sorted(animated_artists, key=lambda artist: artist.get_zorder())
    for artist in artists:
        artist.set_animated(True)
    canvas.draw()
    background, images = canvas.copy_from_bbox(figure.bbox), []
    for _ in frames:
        canvas.restore_region(background)
        for artist in artists:
            figure.draw_artist(artist)
        images.append(_capture_image(canvas).quantize(palette=palette, dither=Image.Dither.NONE))
    buffer, durations = io.BytesIO(), [_FRAME_MS] * (len(images) - 1) + [_LAST_FRAME_MS]
    images[0].save(
        buffer, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0
    )
    return buffer.getvalue()


def _capture_image(canvas: Any) -> Image.Image:
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

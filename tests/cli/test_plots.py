import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from optdsl.experiments.plots import figures

NO_PLOT_SCRIPT = """
import contextlib, sys
from optdsl.cli.main import main
for line in ["race sgd --steps 2", "show cosine", "train sgd --steps 1"]:
    with contextlib.suppress(SystemExit):
        main(line.split())
print(sorted({"matplotlib", "PIL"} & sys.modules.keys()))
"""


@pytest.fixture
def plot_command(run_cli, monkeypatch):
    """A function that runs a command with `--plot` and returns the saved figure."""
    saved_figures, encode_figure = [], figures.encode_figure

    def record_figure(figure, image_format):
        saved_figures.append(figure)
        return encode_figure(figure, image_format)

    def run_with_plot(*arguments, status=0):
        run_cli(*arguments, "--plot", "out.png", status=status)
        with Image.open("out.png") as image:
            assert image.format == "PNG"
        return saved_figures[-1]

    monkeypatch.setattr(figures, "encode_figure", record_figure)
    return run_with_plot


def test_matplotlib_is_not_imported_without_plot_option():
    process = subprocess.run([sys.executable, "-c", NO_PLOT_SCRIPT], capture_output=True, text=True)
    assert (process.stdout.splitlines()[-1], process.stderr) == ("[]", "")


def test_race_plots_trajectory_and_loss(plot_command):
    trajectories, losses = plot_command(
        "race", "sgd(0.01)", "--problem", "quadratic", "--steps", 10
    ).axes
    x, y = -4 * 0.99 ** np.arange(11), 0.5 ** np.arange(11)
    np.testing.assert_allclose(trajectories.lines[0].get_data(), [x, y])
    np.testing.assert_allclose(losses.lines[0].get_ydata(), (x**2 + 50 * y**2) / 2)


def test_sweep_marks_diverged_values(plot_command):
    figure = plot_command("race", "sgd", "--problem", "quadratic", "--sweep", "lr=0.01:1")
    (crosses,) = (line for line in figure.axes[2].lines if line.get_marker() == "x")
    # Descent is stable below 2 / 50.
    assert list(crosses.get_xdata()) == [0.1, 0.316, 1]


def test_label_is_not_parsed_as_mathtext(plot_command, write_file):
    name = write_file("optimizer mine():\n    param *= 0.9\n", r"_$\frac{$.opt")
    texts = [text.get_text() for text in plot_command("race", name, "--steps", 5).findobj(Text)]
    assert [text for text in texts if "$" in text] == [name]


def test_svg_output_is_reproducible(run_cli):
    for name in ("a.svg", "b.SVG"):
        run_cli("race", "sgd", "--steps", 1, "--plot", name)
    assert b"<svg" in Path("a.svg").read_bytes() == Path("b.SVG").read_bytes()


def test_short_gif_has_one_frame_per_step(run_cli):
    run_cli("race", "sgd(0.03)", "--problem", "quadratic", "--steps", 6, "--plot", "out.gif")
    with Image.open("out.gif") as image:
        assert image.n_frames == 7


def test_schedule_plot_extends_past_last_change(plot_command):
    steps, values = (
        plot_command("show", "cosine(2)", "--set", "steps=300").axes[0].lines[0].get_data()
    )
    assert 300 < steps[-1] < 350
    np.testing.assert_allclose(values, 1 + np.cos(np.pi * np.minimum(steps / 300, 1)), atol=1e-12)


def test_infinite_decay_is_plotted_until_flat(plot_command):
    assert 90 < plot_command("show", "step_decay(1, 30)").axes[0].get_xlim()[1] < 300


def test_schedule_plot_ends_at_steps_option(plot_command):
    line = plot_command("show", "constant_schedule(0)", "--steps", 3).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[0, 0], [1, 0], [2, 0], [3, 0]]


def test_he_normal_doubles_variance_and_relu_halves_it(plot_command):
    histogram, variance_axes = plot_command("show", "he_normal", "--width", 512, "--depth", 4).axes
    curves = {line.get_label(): line.get_ydata() for line in variance_axes.lines}
    assert curves["no activation"] == pytest.approx([1, 2, 4, 8, 16], rel=0.05)
    assert curves["ReLU"] == pytest.approx([1, 2, 2, 2, 2], rel=0.25)
    max_density = max(bar.get_height() for bar in histogram.patches)
    assert max_density == pytest.approx(1 / np.sqrt(2 * np.pi * 2 / 512), rel=0.05)


@pytest.mark.parametrize(("value", "trend"), [(0, "vanishes"), (1e30, "explodes")])
def test_out_of_range_variance_is_labeled(plot_command, value, trend):
    variance_axes = plot_command("show", f"constant({value})", "--width", 8).axes[1]
    assert variance_axes.lines[0].get_label() == f"no activation: {trend}"


def test_training_plots_losses(plot_command, write_file):
    rule = write_file("optimizer blank():\n    param *= 0\n")
    batches, _, held_out = plot_command("train", rule, "--steps", 4).axes[0].lines
    assert batches.get_ydata()[1:] == pytest.approx([np.log(10)] * 3, rel=1e-4)
    assert held_out.get_xydata()[0] == pytest.approx([4, np.log(10)], rel=1e-4)


def test_diverged_training_is_plotted(plot_command, write_file):
    rule = write_file("optimizer bad():\n    param -= 0 * grad / (3 - step)\n")
    mark = plot_command("train", rule, status=1).axes[0].lines[-1]
    assert (mark.get_label(), mark.get_xdata()[0]) == ("diverged", 3)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("show adam --plot a.png", 1, "`optdsl race` plots an optimizer"),
        ("show cosine --plot a.png", 1, "needs `peak`"),
        ("show constant_schedule(inf) --plot a.png", 1, "no finite value"),
        ("show constant(inf) --plot a.png", 1, "not finite"),
        ("show he_normal --plot a.gif", 1, "must end in .png or .svg"),
        ("show he_normal --plot a.png --steps 3", 2, "--steps is for a schedule"),
        ("show he_normal --depth 3", 2, "need --plot"),
        ("show cosine(1,10)", 2, "need --plot"),
        ("train sgd --plot missing/a.png", 1, "cannot write"),
    ],
)
def test_invalid_arguments_write_no_output(run_cli, arguments, status, message):
    result = run_cli(*arguments.split(), status=status)
    assert message in result.err
    assert (result.out, list(Path().iterdir())) == ("", [])

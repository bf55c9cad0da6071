"""Classify synthetic digits: a bitmap font with random shift, rotation, scale and noise."""

import mlx.core as mx
import numpy as np

from optdsl.experiments.mlx_nn import Module, nn
from optdsl.experiments.problems.classification import Batch, ClassificationTask, Model

_FONT = """
.###. ..#.. .###. ##### ...#. ##### ..##. ##### .###. .###.
#...# .##.. #...# ...#. ..##. #.... .#... ....# #...# #...#
#...# ..#.. ....# ..#.. .#.#. ####. #.... ...#. #...# #...#
#...# ..#.. ...#. ...#. #..#. ....# ####. ..#.. .###. .####
#...# ..#.. ..#.. ....# ##### ....# #...# .#... #...# ....#
#...# ..#.. .#... #...# ...#. #...# #...# .#... #...# ...#.
.###. .###. ##### .###. ...#. .###. .###. .#... .###. .##..
"""
_IMAGE_SIZE = 12
_TRAINING_COUNT, _HELD_OUT_COUNT, _BATCH_SIZE = 10_000, 2_000, 64
_HIDDEN_WIDTH = 64
_NOISE_STD = 0.2


class DigitsTask(ClassificationTask):
    title, architecture = "A perceptron on 12x12 digits", "perceptron"
    description = (
        f"{_TRAINING_COUNT:,} generated {_IMAGE_SIZE}x{_IMAGE_SIZE} digits,"
        f" and {_HELD_OUT_COUNT:,} held out"
    )

    def __init__(self) -> None:
        # The data set does not depend on the run's seed, so that runs are comparable.
        rng = np.random.default_rng(0)
        self._labels = rng.integers(10, size=_TRAINING_COUNT + _HELD_OUT_COUNT, dtype=np.int32)
        images = _render_digits(self._labels, rng)
        training_images = images[:_TRAINING_COUNT]
        normalized = (images - training_images.mean()) / training_images.std()
        self._images = normalized.astype(np.float32)

    def build_model(self, seed: int) -> Model:
        return _Perceptron()

    def sample_batch(self, rng: np.random.Generator) -> Batch:
        indices = rng.integers(_TRAINING_COUNT, size=_BATCH_SIZE)
        return mx.array(self._images[indices]), mx.array(self._labels[indices])

    def get_held_out_batch(self) -> Batch:
        return mx.array(self._images[_TRAINING_COUNT:]), mx.array(self._labels[_TRAINING_COUNT:])


class _Perceptron(Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = [
            nn.Linear(_IMAGE_SIZE**2, _HIDDEN_WIDTH),
            nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH),
        ]
        self.head = nn.Linear(_HIDDEN_WIDTH, 10)

    def __call__(self, x: mx.array) -> mx.array:
        for layer in self.layers:
            # `nn.relu` uses `mx.compile`, which needs a C++ compiler on CPUs.
            x = mx.maximum(layer(x), 0)
        logits: mx.array = self.head(x)
        return logits


def _render_digits(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a flattened image for each label, by bilinear sampling of its glyph.

    Coordinates are complex numbers, so a multiplication rotates and scales them.
    """
    font_rows = [[list(glyph) for glyph in line.split()] for line in _FONT.strip().splitlines()]
    glyphs = np.pad(np.array(font_rows).swapaxes(0, 1) == "#", ((0, 0), (1, 2), (1, 2)))
    axis = np.arange(_IMAGE_SIZE) - (_IMAGE_SIZE - 1) / 2
    pixels = (axis + 1j * axis[:, None]).ravel()
    shift_x, shift_y, angle, zoom = rng.uniform(-1, 1, (4, len(labels), 1))
    points = (pixels + 1.5 * (shift_x + 1j * shift_y)) * np.exp(0.35j * angle) * (0.8 + 0.12 * zoom)
    x_fraction, column = np.modf(np.clip(points.real + 3, 0, 6))
    y_fraction, row = np.modf(np.clip(points.imag + 4, 0, 8))
    images: np.ndarray = rng.normal(0, _NOISE_STD, points.shape)
    for dx, x_weight in enumerate((1 - x_fraction, x_fraction)):
        for dy, y_weight in enumerate((1 - y_fraction, y_fraction)):
            intensity = glyphs[labels[:, None], row.astype(int) + dy, column.astype(int) + dx]
            images += x_weight * y_weight * intensity
    return images

"""Two problems for `--problem`: one that MLX differentiates, and one in NumPy.

optdsl tune examples/cautious.opt adamw --problem examples/problem.py:Spirals --plot tune.png
optdsl race sgd adam --problem examples/problem.py:LeastSquares --sweep lr=1e-3:1
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np


def sample_spirals(rng, count):
    """Return points on three interleaved spirals, and the index of each one's spiral."""
    labels, radii = rng.integers(3, size=count), rng.uniform(0.2, 2, count)
    angles = 3 * radii + 2 * np.pi * labels / 3 + rng.normal(0, 0.3, count)
    points = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return mx.array(points, mx.float32), mx.array(labels)


class Spirals:
    title = "A perceptron on three spirals"
    steps = 200

    def __init__(self):
        self.held_out_batch = sample_spirals(np.random.default_rng(1234), 1000)

    def build_model(self, seed):
        # MLX's random state already has this seed.
        return nn.Sequential(
            nn.Linear(2, 32), mx.tanh, nn.Linear(32, 32), mx.tanh, nn.Linear(32, 3)
        )

    def sample_batch(self, rng):
        return sample_spirals(rng, 64)

    def compute_loss(self, model, batch):
        points, labels = batch
        return nn.losses.cross_entropy(model(points), labels, reduction="mean")

    def evaluate_model(self, model):
        points, labels = self.held_out_batch
        accuracy = mx.mean(mx.argmax(model(points), axis=1) == labels)
        return {"loss": self.compute_loss(model, self.held_out_batch), "accuracy": accuracy}


class LeastSquares:
    """Features on scales from 1 to 0.03. Without `sample_batch`, every step sees all the data."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.features = rng.normal(size=(200, 20)) * np.geomspace(1, 0.03, 20)
        self.targets = self.features @ rng.normal(size=20) + rng.normal(0, 0.01, 200)

    def build_model(self, seed):
        return {"weight": np.random.default_rng(seed).normal(0, 0.1, 20)}

    def compute_loss_and_gradients(self, model, batch):
        errors = self.features @ model["weight"] - self.targets
        return np.mean(errors**2) / 2, {"weight": self.features.T @ errors / len(errors)}

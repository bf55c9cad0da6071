"""The methods that the built-in networks share. Importing this module requires MLX."""

from abc import ABC, abstractmethod
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from optdsl.experiments.mlx_nn import nn

type Model = Any
"""An `mlx.nn.Module` that maps features to logits."""

type Batch = tuple[mx.array, mx.array]
"""Features, and the class label for each row of logits."""


class ClassificationTask(ABC):
    hessian_description = "the Gauss-Newton-Bartlett estimate of the diagonal"

    @abstractmethod
    def get_held_out_batch(self) -> Batch:
        """Return examples that occur in no training batch."""

    def compute_loss(self, model: Model, batch: Batch) -> mx.array:
        features, labels = batch
        return _compute_cross_entropy(model(features), labels)

    def compute_hessian(self, model: Model, batch: Batch) -> Any:
        return estimate_hessian_diagonal(model, batch[0])

    def evaluate_model(self, model: Model) -> dict[str, mx.array]:
        features, labels = self.get_held_out_batch()
        logits = model(features)
        accuracy = mx.mean(mx.equal(mx.argmax(logits, -1), labels))
        return {"loss": _compute_cross_entropy(logits, labels), "accuracy": accuracy}


def estimate_hessian_diagonal(model: Model, features: mx.array) -> Any:
    """Apply Sophia's Gauss-Newton-Bartlett estimator (Liu et al. 2023).

    The estimate is the squared gradient for labels sampled from the model, times the label count.
    """
    labels = mx.random.categorical(model(features))
    _, grads = nn.value_and_grad(model, lambda: _compute_cross_entropy(model(features), labels))()
    return tree_map(lambda grad: labels.size * grad * grad, grads)


def _compute_cross_entropy(logits: mx.array, labels: mx.array) -> mx.array:
    loss: mx.array = nn.losses.cross_entropy(logits, labels, reduction="mean")
    return loss

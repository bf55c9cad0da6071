"""A stack of bfloat16 layers at batch size 1, trained by `minimize` or by `update`."""

import gc

import mlx.core as mx
import numpy as np
from mlx import nn

from tests.support.assertions import snapshot_bytes

WIDTH = 256


class LayerStack(nn.Module):
    def __init__(self, order, width=WIDTH, has_bias=False, is_checkpointed=False):
        """The forward pass applies the layers at the indices in `order`."""
        super().__init__()
        mx.random.seed(0)
        self.layers = [nn.Linear(width, width, bias=has_bias) for _ in range(max(order) + 1)]
        self.set_dtype(mx.bfloat16)
        self._order, self._is_checkpointed = list(order), is_checkpointed

    def __call__(self, x):
        for index in self._order:
            layer = self.layers[index]
            x = mx.sin(nn.utils.checkpoint(layer)(x) if self._is_checkpointed else layer(x))
        return x


def shuffle_layers(layer_count):
    return np.random.default_rng(0).permutation(layer_count).tolist()


def compute_loss(model, features):
    return model(features).sum()


def build_step(model, optimizer, uses_minimize=True, is_compiled=False, loss_fn=compute_loss):
    """Return a function of the features that returns the loss, and evaluates nothing."""

    def run_step(features):
        if uses_minimize:
            return optimizer.minimize(model, loss_fn, features)
        loss, gradients = nn.value_and_grad(model, loss_fn)(model, features)
        optimizer.update(model, gradients)
        return loss

    optimizer.init(model)
    mx.eval(state := [model.state, optimizer.state])
    return mx.compile(run_step, inputs=state, outputs=state) if is_compiled else run_step


def create_features(width=WIDTH, batch_size=1):
    mx.eval(features := mx.ones((batch_size, width), mx.bfloat16))
    return features


def train_model(model, optimizer, step_count=3, **options):
    """Return the bytes of the weights, of the state and of the losses."""
    run_step = build_step(model, optimizer, **options)
    losses = [run_step(create_features()) for _ in range(step_count)]
    return snapshot_bytes([model.parameters(), optimizer.state_dict(), losses])


def measure_extra_bytes(run_step, features, list_arrays):
    """Return how far the second step's peak exceeds the memory in use before it."""
    mx.eval(run_step(features), list_arrays())
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    initial_bytes = mx.get_active_memory()
    mx.eval(run_step(features), list_arrays())
    return mx.get_peak_memory() - initial_bytes

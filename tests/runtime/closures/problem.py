"""A loss that couples all parameters, with its derivatives in closed form.

It is `sum(w^4) / 4 + sum(w)^2 / 20` over all the weights, in NumPy or in MLX.
"""

import mlx.core as mx
import numpy as np

from tests.support.backend_configs import to_numpy

SHAPES = {"bias": (3,), "scale": (), "weight": (4, 3)}


def make_weights(dtype=np.float32):
    random = np.random.default_rng(0)
    return {name: np.array(random.uniform(-1, 1, shape), dtype) for name, shape in SHAPES.items()}


def compute_loss_and_gradients(params):
    total = sum(x.sum() for x in params.values())
    loss = sum((x * x * x * x).sum() for x in params.values()) / 4 + total * total / 20
    return loss, {name: (x * x * x + total / 10).astype(x.dtype) for name, x in params.items()}


def concatenate_weights(params):
    return np.concatenate([np.ravel(x).astype(np.float64) for x in to_numpy(params).values()])


def compute_loss(w):
    return np.sum(w**4) / 4 + np.sum(w) ** 2 / 20


def compute_gradient(w):
    return w**3 + np.sum(w) / 10


def multiply_hessian(w, v):
    return 3 * w**2 * v + np.sum(v) / 10


class Run:
    """Trains a tree in one `BackendConfig`, and counts the calls of the closure."""

    def __init__(self, optimizer, config, weights=None):
        self.optimizer, self.call_count = optimizer, 0
        self.params = config.copy_arrays(make_weights() if weights is None else weights)
        state = [self.params, optimizer.state]
        self._run_step = self._update_params
        if config.compiled:
            optimizer.init(self.params)
            self._run_step = mx.compile(self._update_params, inputs=state, outputs=state)

    def call_closure(self):
        self.call_count += 1
        return compute_loss_and_gradients(self.params)

    def run_steps(self, step_count):
        """Return all weights as one vector."""
        for _ in range(step_count):
            self._run_step()
            mx.eval(self.params, self.optimizer.state)
        return concatenate_weights(self.params)

    def _update_params(self):
        gradients = compute_loss_and_gradients(self.params)[1]
        self.optimizer.update(self.params, gradients, closure=self.call_closure)

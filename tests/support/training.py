"""Training steps on MLX trees, eager or compiled, as a training script writes them."""

import mlx.core as mx
import numpy as np
import pytest

MODES = ("eager", "compiled", "shapeless")


@pytest.fixture
def cpu_device():
    with mx.stream(mx.cpu):
        yield


def make_random_tree(shapes, seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {name: np.array(random.uniform(1, 2, shape), dtype) for name, shape in shapes.items()}


def make_step_function(optimizer, params, mode="compiled"):
    """Return a function that updates `params` from gradients, and evaluates the results."""
    state = [params, optimizer.state]

    def update(grads):
        optimizer.update(params, grads)

    if mode != "eager":
        update = mx.compile(update, inputs=state, outputs=state, shapeless=mode == "shapeless")

    def run_step(grads):
        update(grads)
        mx.eval(state)

    return run_step

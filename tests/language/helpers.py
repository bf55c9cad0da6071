"""Runs small rules and records the weights after each update."""

import numpy as np

from tests.support.backend_configs import BACKENDS, to_numpy
from tests.support.programs import build_optimizer

NUMPY_CONFIG = BACKENDS[0]
VECTOR_AND_MATRIX = {"b": np.zeros(2, np.float32), "w": np.zeros((2, 2), np.float32)}


def run_rule(
    body,
    helpers="",
    config=NUMPY_CONFIG,
    steps=1,
    params=None,
    use_evaluation_weights=False,
    **inputs,
):
    """Return the first element of each parameter after each step. Every gradient is 1."""
    params = params or {"w": np.zeros(2, np.float32)}
    grads = {name: np.ones_like(x) for name, x in params.items()}
    optimizer = build_optimizer(body, "", helpers, backend=config.backend)
    step, values = config.make_step_function(optimizer), []
    for _ in range(steps):
        weights = params = step(params, grads, **inputs)
        if use_evaluation_weights:
            weights = to_numpy(optimizer.evaluation_parameters(config.copy_arrays(params)))
        values += [float(weights[name].flat[0]) for name in grads]
    return values

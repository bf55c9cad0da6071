"""Rules that read an old value, or a view of it, after computing the new value."""

import numpy as np

from tests.support.backend_configs import parametrize_backends
from tests.support.programs import build_optimizer


@parametrize_backends
def test_states_and_parameter_swap_through_transposes(config):
    body = """
state a = grad
state b = 2 * param
old = a
a = b.T
b = param
param = old.T + param.T * amax(b, axis = 0)
"""
    step = config.make_step_function(build_optimizer(body, "", backend=config.backend))
    actual = param = np.array([[1, 2], [3, 4]], np.float32) / 4
    grad = np.array([[0, -1], [1, 0.5]], np.float32)
    a, b = grad, 2 * param
    for _ in range(3):
        a, b, param = b.T, param, a.T + param.T * param.max(0, keepdims=True)
        actual = step({"w": actual}, {"w": grad})["w"]
        np.testing.assert_allclose(actual, param, rtol=1e-6)

"""A weight of -inf with a zero gradient, such as a mask, stays -inf and affects no other weight."""

import ml_dtypes
import numpy as np
import pytest

from optdsl import std
from tests.support.backend_configs import BackendConfig

NUMPY_CONFIG = BackendConfig("numpy", "numpy")
EXTRA_CASES = [
    ("nadam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("radam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("qhadam", {"weight_decay": 0.1, "decouple_weight_decay": True}),
    ("adamw", {"weight_decay": std.linear(0, 0.1, 2)}),
    ("adamw", {"lr": 0}),
    ("asgd", {"t0": 0}),
    ("madgrad", {"momentum": 0}),
    ("mps_sgd", {"regularization": "l2"}),
    ("mps_sgd", {"regularization": "l1", "regularization_scale": 0.1}),
]


def assert_mask_is_preserved(optimizer, config=NUMPY_CONFIG, dtype=np.float32, **inputs):
    weights, grads = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(dtype)
    weights[1, 2], grads[1, 2] = -np.inf, 0
    params, run_step = {"w": weights}, config.make_step_function(optimizer)
    for _ in range(4):
        params = run_step(params, {"w": grads}, **inputs)
    evaluated = optimizer.evaluation_parameters(config.copy_arrays(params))
    for actual in (params["w"], evaluated["w"]):
        assert actual[1, 2] == -np.inf
        assert np.isfinite(actual).sum() == actual.size - 1


@pytest.mark.parametrize(("name", "arguments"), EXTRA_CASES, ids=str)
def test_arguments_preserve_mask(name, arguments):
    assert_mask_is_preserved(std[name](**arguments, backend="numpy"))


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_stochastic_rounding_preserves_mask(backend, dtype):
    optimizer = std.lion(backend=backend)
    assert_mask_is_preserved(optimizer, BackendConfig(backend, "numpy"), dtype)

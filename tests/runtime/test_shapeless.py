"""`mx.compile(shapeless=True)` gives the results of a plain `mx.compile`, on the default device."""

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import to_mlx
from tests.support.training import make_random_tree, make_step_function

SHAPES = {"a": (4, 3), "b": (4, 3), "bias": (5,)}


@pytest.mark.parametrize("backend", ["auto", "mlx"])
@pytest.mark.parametrize(
    ("make_optimizer", "dtype"),
    [
        (lambda **options: std.adamw(0.1, param_groups={"b": {"lr": 1}}, **options), np.float32),
        (lambda **options: std.sgd(0.1, momentum=0.5, state_dtype="int8", **options), np.float32),
        (lambda **options: std.clipped(std.sgd(0.5), **options), ml_dtypes.bfloat16),
    ],
    ids=["groups", "int8", "bfloat16"],
)
def test_shapeless_step_matches_numpy(make_optimizer, dtype, backend):
    expected, reference = make_random_tree(SHAPES, 0, dtype), make_optimizer(backend="numpy")
    actual, optimizer = to_mlx(expected), make_optimizer(backend=backend)
    run_step = make_step_function(optimizer, actual, "shapeless")
    for seed in range(1, 4):
        reference.update(expected, grads := make_random_tree(SHAPES, seed, dtype))
        run_step(to_mlx(grads))
    assert (optimizer.last_backend == "mlx") == (backend == "mlx")
    for name in SHAPES:
        assert_allclose(actual[name], expected[name].astype(np.float64), atol=1e-5)


@pytest.mark.parametrize("backend", ["auto", "mlx"])
def test_shapeless_step_rejects_other_shapes(backend):
    divide = optdsl.loads("transform divide(x):\n    return x / size").divide(backend=backend)
    transform = mx.compile(lambda x: divide.transform(x)[0], shapeless=True)
    assert_allclose(transform(mx.ones(4)), 1 / 4)
    with pytest.raises(ValueError, match="must keep the shapes that were traced"):
        transform(mx.ones(9))

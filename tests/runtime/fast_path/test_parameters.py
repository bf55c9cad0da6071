"""Repeated `Parameters` operations use the fast path, and still detect changes of the tree."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import optdsl
from tests.runtime.fast_path.helpers import flatten_arrays, make_tree, parametrize_libraries
from tests.support.assertions import assert_allclose, snapshot_bytes


@parametrize_libraries
def test_parameters_operations_use_fast_path(config, engine_calls):
    params, other, grads = (config.copy_arrays(make_tree(seed)) for seed in range(3))
    parameters = optdsl.Parameters(params)
    expected = make_tree(0)["t"][0]
    target = make_tree(1)["t"][0]
    expected_norm = np.sqrt(sum(np.sum(x**2) for x in flatten_arrays(make_tree(2)).values()))
    for step in range(1, 6):
        parameters.lerp(step / 10, other)
        parameters.clamp(max=2 - step / 10)
        expected = np.minimum(expected + step / 10 * (target - expected), 2 - step / 10)
        clipped, norm = parameters.clip_grad_norm(grads, step)
        assert_allclose(params["t"][0], expected)
        assert_allclose(norm, expected_norm)
        assert_allclose(clipped["t"][0], make_tree(2)["t"][0] * step / expected_norm)
    assert len(engine_calls) == 3 * 2
    assert snapshot_bytes([other, grads]) == snapshot_bytes([make_tree(1), make_tree(2)])


@parametrize_libraries
def test_parameters_fast_path_tracks_tree_changes(config):
    params, other = (
        config.copy_arrays({"a": np.full(2, x, "f"), "b": np.full(2, x, "f")}) for x in (0, 1)
    )
    parameters, source_parameters = optdsl.Parameters(params), optdsl.Parameters(other)
    selection, first, second = parameters["a"], source_parameters["a"], source_parameters["b"]
    for _ in range(3):
        parameters.clamp(max=5)
        selection.lerp(1, first)
    params["c"], other["b"] = config.copy_arrays([np.full(2, 9, "f"), np.full(2, 3, "f")])
    parameters.clamp(max=5)
    selection.lerp(1, second)
    assert [params[name][0].item() for name in "abc"] == [3, 0, 5]


@parametrize_libraries
def test_fast_path_norm_uses_current_gradients(config):
    parameters = optdsl.Parameters(
        config.copy_arrays({"critic": np.zeros(1, "f"), "actor": np.zeros(1, "f")})
    )
    for size, name in enumerate((["critic"] * 4 + ["actor"]) * 2, 1):
        assert_allclose(
            parameters.clip_grad_norm(config.copy_arrays({name: np.full(1, size, "f")}), 1)[1], size
        )


def test_overridden_parameters_method_is_called_each_time():
    class TrainableOnlyModule(nn.Module):
        def parameters(self):
            return self.trainable_parameters()

    model = TrainableOnlyModule()
    model.a, model.b = mx.full(2, 9.0), mx.full(2, 9.0)
    parameters = optdsl.Parameters(model)
    for bound in (8, 7, 6, 5):
        parameters.clamp(max=bound)
    model.freeze(keys="b")
    parameters.clamp(max=0)
    assert (parameters.names, model.a[0].item(), model.b[0].item()) == (["a"], 0, 5)

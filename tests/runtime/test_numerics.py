"""Sizes, memory layouts and precisions, on every backend."""

import mlx.core as mx
import numpy as np
import pytest
from ml_dtypes import bfloat16

import optdsl
from optdsl import std
from tests.support.assertions import (
    assert_allclose,
    make_float32,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.backend_configs import (
    BACKENDS,
    CONFIGS,
    BackendConfig,
    parametrize_backends,
    parametrize_configs,
    to_numpy,
)

SIZES = sorted({2**power + offset for power in range(17) for offset in (-1, 0, 1)})
parametrize_half_dtypes = pytest.mark.parametrize("dtype", [np.float16, bfloat16])

RULES = optdsl.loads("""
optimizer nan_operations():
    param = min(grad, 1) if matches("min") else param
    param = max(1, grad) if matches("max") else param
    param = clamp(grad, 0, 1) if matches("clamp") else param
    param = sign(grad) if matches("sign") else param
    param += amax(grad) if matches("amax") else 0
    param += amin(grad) if matches("amin") else 0
    param += global_max(grad) if matches("global") else 0
""")


def sample_array(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).uniform(1, 2, shape).astype(dtype)


@parametrize_backends
def test_update_handles_sizes_around_powers_of_two(config):
    shapes = [*SIZES, (), (0, 3), (1, 1), (3, 1, 5), (33, 31)]
    params, grads = ([sample_array(shape, seed=seed) for shape in shapes] for seed in (1, 2))
    optimizer = std.clipped(std.sgd(1), max_norm=100, backend=config.backend)
    scale = 100 / np.sqrt(sum(np.sum(g.astype("d") ** 2) for g in grads))
    actual = config.make_step_function(optimizer)(params, grads)
    for result, param, grad in zip(actual, params, grads, strict=True):
        assert (result.shape, result.dtype) == (param.shape, param.dtype)
        assert_allclose(result, param - scale * grad.astype("d"))


@pytest.mark.parametrize("config", [config for config in CONFIGS if not config.compiled], ids=str)
def test_gradients_may_be_views(config):
    library = mx if config.library == "mlx" else np
    base = config.copy_arrays(sample_array((18, 18)) - 1.5)
    grads = [base.T, base[::-1], base[::2, ::2], base.reshape(-1)[1:], base[3, 3]]
    grads += [library.broadcast_to(x, (18, 18)) for x in (base[0], base[:, :1], base[0, 0])]
    params = config.copy_arrays([np.ones(g.shape, "f") for g in grads])
    before = snapshot_bytes(base)
    std.sgd(1, backend=config.backend).update(params, grads)
    for param, grad in zip(params, to_numpy(grads), strict=True):
        assert_allclose(param, 1 - grad)
    assert snapshot_bytes(base) == before


@pytest.mark.parametrize("backend", ["numpy", "native", "mlx"])
def test_numpy_views_are_updated_in_place_within_bounds(backend):
    def make_views(memory):
        unaligned = memory.reshape(-1).view(np.uint8)[-83:-3].view("f")
        return [
            memory[:4].T,
            memory[4, ::2],
            memory[4, 1::2],
            memory[5, ::-1],
            memory[6, 1:],
            unaligned,
        ]

    actual, expected = np.zeros((2, 9, 40), "f")
    optimizer, params = std.sgd(1, backend=backend), make_views(actual)
    for seed in range(2):
        grads = [sample_array(view.shape, seed=seed) for view in params]
        optimizer.update(params, grads)
        for view, grad in zip(make_views(expected), grads, strict=True):
            view -= grad
    assert snapshot_bytes(actual) == snapshot_bytes(expected)


@pytest.mark.parametrize("config", [*BACKENDS[:2], BackendConfig("native", "mlx")], ids=str)
@pytest.mark.parametrize("shape", [(), (9,)])
def test_float64_parameters_use_float64_arithmetic(config, shape):
    step = config.make_step_function(std.adamw(0.1, backend=config.backend))
    params = [sample_array(shape, "d"), sample_array(shape)]
    grads = [sample_array(shape, "d", seed) for seed in range(3)]
    with mx.stream(mx.cpu):
        for grad in grads:
            params = step(params, [grad, grad])
    assert [param.dtype for param in params] == ["d", "f"]
    assert_allclose(params[0], run_reference_adamw(sample_array(shape, "d"), grads, 0.1), 1e-14, 0)


@parametrize_half_dtypes
@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_backends_round_identically(dtype, rounding):
    special = make_float32(np.nan, np.inf, -np.inf, 0, 65504, -65504, 1e-7, -6e-5).astype(dtype)
    params = {
        "a": sample_array(4099, dtype),
        "b": -sample_array((3, 11), dtype),
        "special": special,
    }
    grads = {
        "a": sample_array(4099, dtype, 1),
        "b": sample_array((3, 11), dtype),
        "special": np.zeros(8, dtype),
    }
    # A power of two keeps the float32 result exact, with or without a fused multiply-add.
    exact = params["a"].astype("d") - 2**-6 * grads["a"].astype("d")
    results = []
    for config in CONFIGS:
        step = config.make_step_function(
            std.sgd(2**-6, backend=config.backend, rounding=rounding, seed=5)
        )
        results.append([first := step(params, grads), step(first, grads)])
        assert_allclose(first["special"], special.astype("d"), 0, 0)
        for result in results[-1]:
            del result["special"]
    assert all(snapshot_bytes(result) == snapshot_bytes(results[0]) for result in results)
    errors = (results[0][0]["a"].astype("d") - exact) / float(np.spacing(dtype(1)))
    assert np.abs(errors).max() < 1 and abs(errors.mean()) < 0.03
    assert (snapshot_bytes(results[0][0]["a"]) == snapshot_bytes(exact.astype(dtype))) == (
        rounding == "nearest"
    )


@parametrize_configs
def test_operations_propagate_nan(config):
    names = ["min", "max", "clamp", "sign", "amax", "amin", "global"]
    grad = np.where(np.arange(70) == 37, np.nan, 0.5).astype("f")
    step = config.make_step_function(RULES.nan_operations(backend=config.backend))
    actual = step(dict.fromkeys(names, sample_array(70)), dict.fromkeys(names, grad))
    assert [np.isnan(actual[name]).sum() for name in names] == [1, 1, 1, 1, 70, 70, 70]

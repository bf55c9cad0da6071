"""Updates neither modify an array that the caller can observe nor retain one that it can modify."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.aliases import ALIAS_FACTORIES, evaluate_array
from tests.support.assertions import (
    assert_allclose,
    make_float32,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.backend_configs import CONFIGS, to_numpy

# Square matrices below and above the size from which a buffer is donated instead of copied.
parametrize_side_lengths = pytest.mark.parametrize("side_length", [4, 384])
parametrize_eager_configs = pytest.mark.parametrize(
    "config", [config for config in CONFIGS if not config.compiled], ids=str
)

RULES = optdsl.loads("""
optimizer delayed():
    state old_grad = 0
    state old_param = 0
    before = param
    param += old_grad + 10 * old_param
    old_grad = grad
    old_param = before

optimizer copy_gradient():
    param = grad

transform identity(g):
    return g
""")


def sample_array(*shape):
    return np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)


def get_address(x):
    return np.asarray(x).ctypes.data


def list_moments(optimizer):
    return [x for entry in optimizer.state["parameters"].values() for x in entry.values()]


@parametrize_side_lengths
@pytest.mark.parametrize("alias_kind", ALIAS_FACTORIES)
def test_aliased_parameters_and_state_are_not_modified(side_length, alias_kind):
    start, make_alias = sample_array(side_length, side_length), ALIAS_FACTORIES[alias_kind]
    optimizer, params = std.adamw(0.1, backend="native"), {"w": mx.array(start)}
    optimizer.update(params, {"w": mx.array(start)})
    expected = [
        np.array(make_alias(mx.array(np.array(x)))) for x in [params["w"], *list_moments(optimizer)]
    ]
    aliases = [make_alias(x) for x in [params["w"], *list_moments(optimizer)]]
    for _ in range(2):
        optimizer.update(params, {"w": mx.array(start)})
    assert snapshot_bytes([np.array(x) for x in aliases]) == snapshot_bytes(expected)
    assert_allclose(params["w"], run_reference_adamw(start, [start] * 3, 0.1))


@parametrize_side_lengths
def test_previous_module_parameters_are_not_modified(side_length):
    model, optimizer = nn.Linear(side_length, side_length), std.sgd(1, backend="native")
    aliases = model.parameters()
    before = to_numpy(aliases)
    optimizer.update(model, aliases)
    assert snapshot_bytes(aliases) == snapshot_bytes(before)
    assert_allclose(model.weight, 0)


@parametrize_side_lengths
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize(
    "make_view",
    [
        lambda x: mx.broadcast_to(x[0], x.shape),
        lambda x: mx.broadcast_to(x[0, 0], x.shape),
        lambda x: x.T,
        lambda x: x[::-1],
        lambda x: x[:, ::2],
        lambda x: x.reshape(-1)[1:],
    ],
)
@pytest.mark.parametrize("keep_base", [True, False])
def test_parameters_may_be_views(side_length, dtype, make_view, keep_base):
    base = mx.array(np.round(sample_array(side_length, 2 * side_length) * 16)).astype(dtype)
    before, params = to_numpy(base), {"w": evaluate_array(make_view(base))}
    grad = np.round(sample_array(*params["w"].shape) * 8)
    expected = to_numpy(params["w"]) - grad
    base = base if keep_base else None
    std.sgd(1, backend="native").update(params, {"w": mx.array(grad)})
    assert_allclose(params["w"], expected)
    assert params["w"].dtype == dtype
    assert not keep_base or snapshot_bytes(base) == snapshot_bytes(before)


@parametrize_side_lengths
def test_array_under_two_names_is_two_parameters(side_length):
    params = dict.fromkeys("ab", mx.ones((side_length, side_length)))
    std.sgd(1, backend="native").update(params, {"a": params["a"] * 2, "b": params["a"] * 3})
    assert_allclose(params["a"], -1)
    assert_allclose(params["b"], -2)


@pytest.mark.parametrize("tied", [[], [("w", "u")]])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)], ids=["dict", "tuple"])
def test_large_unaliased_buffer_is_reused(tied, wrap):
    names = [[f"{name}.0" if wrap(0) else name for name in tie] for tie in tied]
    optimizer = std.adamw(backend="native", tied=names)
    params = {name: wrap(mx.ones((384, 384))) for name in "wu"}
    grads = {name: wrap(mx.ones((384, 384))) for name in "wu"}
    addresses = []
    for _ in range(3):
        optimizer.update(params, grads)
        leaves = [params["w"][0] if wrap(0) else params["w"], *list_moments(optimizer)]
        addresses.append(list(map(get_address, leaves)))
        del leaves
    assert addresses[0] == addresses[1] == addresses[2]


def test_buffer_is_reused_with_lazy_gradient():
    optimizer, params, addresses = std.adamw(backend="native"), [mx.ones((384, 384))], set()
    for _ in range(10):
        optimizer.update(params, mx.grad(lambda params: (params[0] @ params[0]).sum())(params))
        addresses.add(get_address(params[0]))
    assert len(addresses) == 1


@parametrize_eager_configs
def test_gradients_aliasing_parameters_are_read_before_any_write(config):
    params = config.copy_arrays({"a": np.full(5000, 1, "f"), "b": np.full(5000, 3, "f")})
    optimizer = std.sgd(1, backend=config.backend)
    optimizer.update(
        params, config.copy_arrays({"a": np.zeros(5000, "f"), "b": np.zeros(5000, "f")})
    )
    optimizer.update(params, {"a": params["b"], "b": params["a"]})
    assert_allclose(params["a"], -2)
    assert_allclose(params["b"], 2)
    RULES.copy_gradient(backend=config.backend).update(params, {"a": params["b"], "b": params["a"]})
    assert_allclose(params["a"], 2)
    assert_allclose(params["b"], -2)


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("make_view", [lambda x: x[:-1], lambda x: x[:0:-1], lambda x: x[1:]])
def test_numpy_gradient_may_overlap_its_parameter(backend, make_view):
    memory = sample_array(1001)
    expected = memory[1:] - make_view(memory) / 2
    std.sgd(0.5, backend=backend).update(memory[1:], make_view(memory))
    assert_allclose(memory[1:], expected)


@parametrize_eager_configs
def test_state_does_not_alias_caller_arrays(config):
    params = config.copy_arrays({"w": make_float32(1, 1)})
    grads = config.copy_arrays({"w": make_float32(2, 2)})
    optimizer, first = RULES.delayed(backend=config.backend), params["w"]
    optimizer.update(params, grads)
    grads["w"][:] = 100
    if config.library == "mlx":
        first[:] = 100
    optimizer.update(params, grads)
    assert_allclose(params["w"], 1 + 2 + 10)
    optimizer.update(params, grads)
    assert_allclose(params["w"], 13 + 100 + 10)


@parametrize_eager_configs
def test_results_do_not_alias_arguments(config):
    param, grad = config.copy_arrays([make_float32(1, 1), make_float32(2, 2)])
    results = [
        RULES.copy_gradient(backend=config.backend).apply_gradients(grad, param),
        RULES.identity(backend=config.backend).transform(grad)[0],
        std.accumulate(std.sgd(backend=config.backend)).apply_gradients(grad, param),
        std.sgd(backend=config.backend).evaluation_parameters(param),
    ]
    for result in results:
        result[:] = 0
    assert_allclose(param, 1)
    assert_allclose(grad, 2)


@parametrize_eager_configs
@parametrize_side_lengths
def test_functional_api_does_not_modify_arguments(config, side_length):
    params, grads = config.copy_arrays([{"w": sample_array(side_length * side_length)}] * 2)
    optimizer = std.adamw(0.1, backend=config.backend)
    _, state = optimizer.apply(grads, params, optimizer.init_state(params))
    before = snapshot_bytes([params, grads, state])
    assert snapshot_bytes(optimizer.apply(grads, params, state)) == snapshot_bytes(
        optimizer.apply(grads, params, state)
    )
    assert optimizer.step == 0
    optimizer.apply_gradients(grads, params)
    assert snapshot_bytes([params, grads, state]) == before


def test_aliased_gradients_are_detected_after_scalar_gradient():
    params = {"s": np.array(0, "f"), "a": np.full(5, 1, "f"), "b": np.full(5, 3, "f")}
    grads = {"s": np.float32(7), "a": params["b"], "b": params["a"]}
    RULES.copy_gradient(backend="native").update(params, grads)
    assert_allclose(params["a"], 3)
    assert_allclose(params["b"], 1)

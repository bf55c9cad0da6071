"""Interoperability with MLX's modules, optimizers and transformations."""

import copy

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import optdsl
from optdsl import std
from optdsl.arrays.mlx_adapter import MlxAdapter
from tests import emulator
from tests.support.assertions import (
    assert_allclose,
    assert_rejected,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.training import cpu_device  # noqa: F401

parametrize_compilation = pytest.mark.parametrize(
    "compiled", [False, True], ids=["eager", "compiled"]
)
START, GRAD = np.array([1.0, -2.0, 3.0]), np.array([0.5, 1.5, -0.25])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed = nn.QuantizedLinear(32, 4, group_size=32)
        shared = nn.Linear(4, 4)
        self.layers = [shared, nn.Identity(), nn.Linear(4, 4), shared]
        self.layers[2].freeze(keys="bias")
        self.sizes, self._offset = (32, 4), mx.ones(4)

    def __call__(self, x):
        x = self.packed(x)
        for layer in self.layers:
            x = layer(x)
        return (x + self._offset).sum()


def train_model(optimizer, compiled=False, init=False):
    mx.random.seed(0)
    model, x = Network(), mx.random.normal((2, 32))
    if init:
        optimizer.init(model.trainable_parameters())

    def run_step(x):
        optimizer.update(model, nn.value_and_grad(model, model)(x)[1])

    state = [model.state, optimizer.state]
    run_step = mx.compile(run_step, inputs=state, outputs=state) if compiled else run_step
    for _ in range(3):
        run_step(x)
    return model


def assert_parameters_close(actual_model, expected_model):
    actual, expected = (
        dict(tree_flatten(model.parameters())) for model in (actual_model, expected_model)
    )
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert actual[name].dtype == array.dtype
        assert_allclose(actual[name], np.array(array), atol=1e-5)


@parametrize_compilation
def test_shared_frozen_and_quantized_layers_match_mlx_optimizer(compiled):
    expected = train_model(optim.AdamW(0.1, bias_correction=True))
    assert_parameters_close(actual := train_model(optimizer := std.adamw(0.1), compiled), expected)
    assert snapshot_bytes(optimizer.evaluation_parameters(actual)) == snapshot_bytes(
        actual.parameters()
    )
    optimizer.init(actual)
    assert not any("packed" in name or "2.bias" in name for name in optimizer.state_dict())


@parametrize_compilation
@pytest.mark.parametrize("init", [False, True])
def test_multi_optimizer_accepts_optdsl_optimizers(compiled, init):
    filters = [lambda name, _: name == "unused", lambda _, x: x.ndim == 2]
    mixed = optim.MultiOptimizer([std.sgd(), std.adamw(0.1), optim.SGD(0.01)], filters)
    references = [optim.SGD(1), optim.AdamW(0.1, bias_correction=True), optim.SGD(0.01)]
    assert_parameters_close(
        train_model(mixed, compiled, init), train_model(optim.MultiOptimizer(references, filters))
    )
    mixed.state = copy.deepcopy(mixed.state)
    mixed.learning_rate = 0.5
    assert [optimizer.learning_rate.item() for optimizer in mixed.optimizers] == [0.5] * 3


def test_tuple_inside_module_is_rebuilt():
    model = nn.Module()
    model.pair = (mx.ones(3), nn.Linear(1, 3))
    layer, bias = model.pair[1], model.pair[1].bias
    std.sgd(1).update(model, {"pair": (mx.ones(3), {"bias": mx.ones(3)})})
    assert type(model.pair) is tuple and model.pair[1] is layer
    assert_allclose(model.pair[0], 0)
    assert_allclose(layer.bias, np.array(bias) - 1)


def make_two_step_loss(optimizer):
    def compute_loss(grad, param):
        state = optimizer.init_state(param)
        for step_grad in (grad, grad * grad):
            param, state = optimizer.apply(step_grad, param, state)
        return (param.astype(mx.float32) ** 2).sum()

    return compute_loss


def clip_gradient(grad):
    return grad * min(1, 1 / (np.linalg.norm(grad) + 1e-6))


FORMULAS = {
    "adamw": (lambda: std.adamw(0.1), lambda g, p: run_reference_adamw(p, [g, g * g], 0.1)),
    "clipped": (
        lambda: std.clipped(std.sgd(0.1)),
        lambda g, p: p - 0.1 * (clip_gradient(g) + clip_gradient(g * g)),
    ),
    "accumulate": (lambda: std.accumulate(std.sgd(0.1), 2), lambda g, p: p - 0.05 * (g + g * g)),
    "accumulated adamw": (
        lambda: std.accumulate(std.adamw(0.1), 2),
        lambda g, p: run_reference_adamw(p, [(g + g * g) / 2], 0.1),
    ),
}


def compute_finite_differences(formula):
    def compute_slope(dg, dp):
        forward, backward = (
            np.sum(formula(GRAD + h * dg, START + h * dp) ** 2) for h in (1e-5, -1e-5)
        )
        return (forward - backward) / 2e-5

    return [[compute_slope(e, 0) for e in np.eye(3)], [compute_slope(0, e) for e in np.eye(3)]]


@pytest.mark.parametrize("name", FORMULAS)
def test_functional_api_is_differentiable(name):
    make_optimizer, formula = FORMULAS[name]
    gradient = mx.grad(make_two_step_loss(optimizer := make_optimizer()), argnums=(0, 1))
    assert_allclose(
        mx.stack(gradient(mx.array(GRAD), mx.array(START))),
        compute_finite_differences(formula),
        1e-3,
        1e-5,
    )
    optimizer.learning_rate = 0.2


def test_untaken_branch_does_not_affect_derivative():
    optimizer = std.accumulate(std.adamw(0.1), 2)

    def compute_loss(grad):
        param, state = mx.array(START), None
        # Adam's square root has no derivative at the first gradient, for which Adam does not run.
        for step_grad in (0 * grad, 2 * grad, grad * grad, grad * grad):
            param, state = optimizer.apply(step_grad, param, state)
        return (param**2).sum()

    expected = compute_finite_differences(FORMULAS["adamw"][1])[0]
    assert_allclose(mx.grad(compute_loss)(mx.array(GRAD)), expected, 1e-3, 1e-5)


@pytest.mark.parametrize("is_functional", [False, True])
def test_evaluating_intermediate_array_preserves_derivative(is_functional):
    def sum_after_update(grad):
        mx.eval(grad)
        optimizer, param = std.sgd(0.5), mx.ones(3)
        updated = (
            optimizer.apply(grad, param, None)[0]
            if is_functional
            else optimizer.apply_gradients(grad, param)
        )
        return updated.sum()

    assert_allclose(mx.grad(sum_after_update)(mx.ones(3)), -0.5)
    assert_allclose(mx.jvp(sum_after_update, [mx.ones(3)], [mx.ones(3)])[1][0], -1.5)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_derivative_passes_through_rounding(dtype, rounding):
    gradient = mx.grad(make_two_step_loss(std.sgd(0.1, rounding=rounding)), argnums=(0, 1))
    actual = mx.stack(gradient(mx.array(GRAD, dtype), mx.array(START, dtype)))
    assert_allclose(actual, compute_finite_differences(lambda g, p: p - 0.1 * (g + g * g)), 0.03)


def sum_after_two_int8_updates(grad, map_state=lambda x: x):
    optimizer = std.sgd(0.1, momentum=0.5, state_dtype="int8")
    params, state = [mx.zeros(3), mx.zeros(3)], None
    for _ in range(2):
        params, state = optimizer.apply([grad, grad], params, tree_map(map_state, state or {}))
    return params[0].sum() + params[1].sum()


def test_derivative_through_int8_state_is_rejected():
    with assert_rejected('"int8" has no derivative'):
        mx.grad(sum_after_two_int8_updates)(mx.ones(3))


def test_int8_state_supports_stop_gradient_and_export(tmp_path):
    assert_allclose(mx.grad(sum_after_two_int8_updates)(mx.ones(3), mx.stop_gradient), -0.1 * 2 * 2)
    mx.export_function(path := str(tmp_path / "f.mlxfn"), sum_after_two_int8_updates, mx.ones(3))
    assert_allclose(mx.import_function(path)(mx.ones(3))[0], -0.1 * (1 + 1.5) * 6)


def test_auto_keeps_custom_kernels_out_of_grad_and_vmap(monkeypatch, recorder):
    monkeypatch.setattr(MlxAdapter, "get_device", lambda self: "metal")
    make_optimizer, formula = FORMULAS["clipped"]
    grad = mx.array(GRAD)
    start = mx.array(START)
    compute_loss = make_two_step_loss(optimizer := make_optimizer())
    assert_allclose(
        mx.grad(compute_loss)(grad, start), compute_finite_differences(formula)[0], 1e-3, 1e-5
    )
    assert_allclose(
        emulator.run_exported(mx.grad(compute_loss), grad, start),
        compute_finite_differences(formula)[0],
        1e-3,
        1e-5,
    )
    expected = [np.sum(formula(g, START) ** 2) for g in (GRAD, -GRAD)]
    assert_allclose(mx.vmap(compute_loss, (0, None))(mx.stack([grad, -grad]), start), expected)
    assert_allclose(mx.grad(lambda p: make_optimizer().apply_gradients(grad, p).sum())(start), 1)
    assert not recorder.launches
    assert_allclose(
        emulator.run_exported(optimizer.apply_gradients, grad, start),
        START - 0.1 * clip_gradient(GRAD),
    )
    assert recorder.launches


def test_vmap_supports_optimizer_created_inside_it():
    rule = optdsl.loads("optimizer r():\n state s = 0\n s += sum(grad)\n param -= s").r

    def run_two_steps(grad):
        optimizer, params = rule(), {"a": mx.zeros(3), "b": mx.zeros(3)}
        for _ in range(2):
            params = optimizer.apply_gradients({"a": grad, "b": grad}, params)
        return params["b"]

    assert_allclose(
        mx.vmap(run_two_steps)(mx.array([GRAD.tolist(), START.tolist()]))[:, 0], [-3 * 1.75, -3 * 2]
    )


def test_vmap_supports_int8_state():
    optimizer = std.sgd(1, momentum=0.5, state_dtype="int8")

    def run_two_steps(grad):
        param, state = 0 * grad, optimizer.init_state(grad)
        for _ in range(2):
            param, state = optimizer.apply(grad, param, state)
        return param

    grads = np.float32([GRAD, START, 4 * START])
    assert_allclose(mx.vmap(run_two_steps)(mx.array(grads)), -2.5 * grads)


@pytest.mark.usefixtures("cpu_device")
def test_global_reduction_preserves_parameter_dtypes():
    optimizer = std.clipped(std.sgd(1), max_norm=1, backend="mlx")
    params = [mx.array([3.0]), mx.array([4.0], mx.float64)]
    actual = optimizer.apply_gradients(params, params)
    assert [x.dtype for x in actual] == [mx.float32, mx.float64]
    assert_allclose([x.item() for x in actual], [3 - 0.6, 4 - 0.8])


def test_metal_backend_is_rejected_inside_grad():
    with assert_rejected("`metal`.*mx.grad"):
        mx.grad(make_two_step_loss(std.sgd(backend="metal")))(mx.array(GRAD), mx.array(START))

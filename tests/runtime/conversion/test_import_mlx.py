"""After `import_state`, the next updates are those of MLX's optimizer."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import optimizers
from mlx.utils import tree_flatten, tree_map

import optdsl
import optdsl.mlx.optimizers as fused_optimizers
from optdsl import std
from tests.support.backend_configs import to_numpy

pytestmark = pytest.mark.filterwarnings("error::optdsl.OptdslWarning")
CASES = {
    "SGD": ({"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.9, "dampening": 0.5}),
    "RMSprop": ({}, {}),
    "Adagrad": ({}, {"eps": 1e-8}),
    "AdaDelta": ({}, {}),
    "Adam": ({"bias_correction": True}, {}),
    "AdamW": ({"betas": [0.0, 0.9]}, {"beta1": 0, "beta2": 0.9, "bias_correction": False}),
    "Adamax": ({}, {"bias_correction": False}),
    "Lion": ({}, {"weight_decay": 0}),
    "Adafactor": ({"relative_step": False}, {"eps1": 1e-15}),
    "Muon": ({"weight_decay": 0, "ns_steps": 1}, {"weight_decay": 0, "ns_steps": 1}),
}
"""The arguments of each class, and those of the rule that has its name in lower case."""


def create_params(has_bias=True, dtype=mx.float32):
    layer = {"weight": mx.array([[1, -2, 3], [0.5, 4, -1]], dtype)}
    return {"layers": [layer | ({"bias": mx.array([1, -1], dtype)} if has_bias else {})]}


def run_steps(optimizer, params, steps=range(3)):
    for step in steps:
        grads = tree_map(lambda x, step=step: mx.sin(x + step), params)
        params = optimizer.apply_gradients(grads, params)
    return params


def assert_continues(optimizer, peer, params):
    actual, expected = (tree_flatten(run_steps(x, params, range(3, 6))) for x in (optimizer, peer))
    for name, array in expected:
        np.testing.assert_allclose(dict(actual)[name], array, atol=1e-5)
    assert optimizer.step == 6


@pytest.mark.parametrize("is_fused_rule", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("class_name", CASES)
def test_run_continues(class_name, is_fused_rule):
    peer_arguments, arguments = CASES[class_name]
    peer = getattr(optimizers, class_name)(0.1, **peer_arguments)
    params = run_steps(peer, create_params(has_bias=class_name != "Muon"))
    if is_fused_rule:
        fused = getattr(fused_optimizers, class_name)(0.1, **peer_arguments)
        optimizer = fused.create_optimizer(backend="numpy")
    else:
        optimizer = std[class_name.lower()](0.1, **arguments, backend="numpy")
    optimizer.import_state(peer, params)
    assert_continues(optimizer, peer, params)


def test_sgd_without_momentum_continues_its_schedule():
    peer = optimizers.SGD(schedule := optimizers.linear_schedule(1, 0, 10))
    params, optimizer = run_steps(peer, create_params()), std.sgd(schedule, backend="numpy")
    optimizer.import_state(peer, params)
    assert_continues(optimizer, peer, params)


@pytest.mark.parametrize("is_saved", [False, True])
def test_multi_optimizer_continues_as_one_rule(is_saved):
    parts = [optimizers.Muon(0.1, weight_decay=0), optimizers.AdamW(0.1, bias_correction=True)]
    peer = optimizers.MultiOptimizer(parts, [lambda _, x: x.ndim == 2])
    params = run_steps(peer, create_params())
    optimizer = std.muon_adamw(0.1, weight_decay=0, backend="numpy")
    optimizer.import_state(peer.state if is_saved else peer, params)
    assert_continues(optimizer, peer, params)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
def test_bfloat16_file_is_converted_to_state_dtype(suffix, state_dtype, tmp_path):
    params = run_steps(peer := optimizers.Adam(0.1), create_params(dtype=mx.bfloat16))
    flat, path = dict(tree_flatten(peer.state)), tmp_path / f"state.{suffix}"
    mx.savez(path, **flat) if suffix == "npz" else mx.save_safetensors(path, flat)
    optimizer = std.adam(0.1, bias_correction=False, state_dtype=state_dtype, backend="numpy")
    params = tree_map(lambda x: x.astype(mx.float32), params)
    optimizer.import_state(path, params)
    stored = optimizer.state_dict()["layers.0.bias:scale_by_adam/v"]
    assert stored.dtype == getattr(mx, state_dtype.replace("int8", "uint8"))
    # Loading into a float32 optimizer decodes the stored values.
    (decoded := std.adam(backend="numpy")).load_state_dict(optimizer.state_dict())
    decoded.init(params)
    for key in ("m", "v"):
        np.testing.assert_allclose(
            decoded.state_dict()[f"layers.0.weight:scale_by_adam/{key}"],
            flat[f"layers.0.weight.{key}"].astype(mx.float32),
            rtol=0.1 if state_dtype == "int8" else 0,
        )


def test_compiled_wrappers_continue_with_the_schedule_and_assigned_arguments():
    peer = optimizers.Adam(schedule := optimizers.linear_schedule(0.1, 0, 10), eps=0.01)
    optimizer = std.skip_nonfinite(std.clipped(std.adam(schedule, bias_correction=False), 100))
    optimizer.init(create_params())
    compiled = mx.compile(
        optimizer.apply_gradients, inputs=optimizer.state, outputs=optimizer.state
    )
    compiled(create_params(), create_params())
    optimizer.eps = 0.01
    params = run_steps(peer, create_params())
    optimizer.import_state(peer, params)
    actual, expected = compiled(params, params), peer.apply_gradients(params, params)
    np.testing.assert_allclose(*(x["layers"][0]["weight"] for x in (actual, expected)), atol=1e-5)
    assert optimizer.step == 4


def test_other_settings_give_one_warning():
    params = run_steps(peer := optimizers.AdamW(0.1, betas=[0.5, 0.999]), create_params())
    with pytest.warns(optdsl.OptdslWarning) as records:
        std.adam(0.1, weight_decay=0.01).import_state(peer, params)
    assert [str(record.message).partition(": ")[2] for record in records] == [
        "beta1 is 0.9 (was 0.5), bias_correction is True (was False), its weight decay is decoupled"
    ]
    with pytest.warns(optdsl.OptdslWarning, match=r"lr is 0.001 \(was 0.1\), bias_correction"):
        std.adamw().import_state(peer.state, params)


@pytest.mark.parametrize(
    ("create_source", "message"),
    [
        (lambda state: state, "`v` of `layers.0.weight` has negative values"),
        (lambda state: state | {"step": mx.array(-1)}, "`step` is -1"),
        (lambda state: {"layers": state["layers"]}, "0 entries `step`"),
        (lambda state: {"step": state["step"]}, "no state"),
        (lambda state: state | {"head": {"v": mx.ones(2)}}, "`head`, which `params` lacks"),
        (lambda state: tree_map(lambda x: abs(x.T), state), r"shape \(3, 2\); expected \(2, 3\)"),
        (lambda _: std.rmsprop().state_dict(), "use `load_state`"),
        (lambda _: "missing.npz", "no such file"),
        (lambda _: None, "type NoneType"),
    ],
)
def test_invalid_source_changes_nothing(create_source, message):
    run_steps(peer := optimizers.SGD(0.1, momentum=0.9), create_params(), range(1))
    params = run_steps(optimizer := std.rmsprop(backend="numpy"), create_params())
    expected = to_numpy(optimizer.state_dict())
    with pytest.raises(optdsl.Error, match=message):
        optimizer.import_state(create_source(peer.state), params)
    np.testing.assert_equal(to_numpy(optimizer.state_dict()), expected)


def test_pickled_array_is_not_loaded(tmp_path):
    np.savez(path := tmp_path / "state.npz", step=np.array([{}], object))
    with pytest.raises(optdsl.Error, match="allow_pickle=False"):
        std.sgd().import_state(path, create_params())

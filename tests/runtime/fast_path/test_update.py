"""Repeated updates bypass the engine, but keep its validation and MLX's value semantics."""

import collections
import weakref

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import optdsl
from optdsl import std
from optdsl.runtime.fast_path import FastPath
from tests.runtime.fast_path.helpers import flatten_arrays, make_tree, parametrize_libraries
from tests.support.aliases import ALIAS_FACTORIES
from tests.support.assertions import assert_allclose, run_reference_adamw, snapshot_bytes
from tests.support.backend_configs import BackendConfig, to_numpy


def warm_up_optimizer(config, optimizer, **inputs):
    params = config.copy_arrays(make_tree())
    for seed in range(3):
        optimizer.update(params, config.copy_arrays(make_tree(seed)), **inputs)
    return params


@parametrize_libraries
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("method", ["update", "apply_gradients"])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda **options: std.adamw(std.cosine(0.1, 5), state_dtype="int8", **options),
        lambda **options: std.accumulate(std.clipped(std.lamb(0.1)), k=2, **options),
        lambda **options: std.muon_adamw(0.1, **options),
    ],
)
def test_fast_path_is_bit_identical_to_engine(
    config, dtype, method, make_optimizer, engine_calls, monkeypatch
):
    def run_training():
        optimizer = make_optimizer(backend="native")
        params = config.copy_arrays(make_tree(0, dtype))
        for seed in range(7):
            grads = config.copy_arrays(make_tree(seed, dtype))
            if method == "update":
                optimizer.update(params, grads)
            else:
                params = optimizer.apply_gradients(grads, params)
        return snapshot_bytes([flatten_arrays(params), optimizer.state_dict()])

    actual = run_training()
    assert len(engine_calls) == 2
    monkeypatch.setattr(FastPath, "record_step", lambda *_: False)
    assert run_training() == actual
    assert len(engine_calls) == 2 + 7


def test_fast_path_runs_for_module_with_lazy_gradients(engine_calls):
    def run_training(backend):
        mx.random.seed(0)
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 1))
        model.layers[2].freeze()
        optimizer, x = std.adamw(0.01, backend=backend), mx.random.normal((5, 6, 2))
        for _ in range(8):
            loss, grads = nn.value_and_grad(model, lambda: mx.mean((model(x) - 1) ** 2))()
            optimizer.update(model, grads)
            mx.eval(loss, model.parameters(), optimizer.state)
        return dict(tree_flatten(model.parameters()))

    actual = run_training("native")
    assert len(engine_calls) == 2
    for name, expected in run_training("mlx").items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5)


@pytest.mark.parametrize("alias_kind", ALIAS_FACTORIES)
@pytest.mark.parametrize("target", ["parameter", "moment"])
def test_fast_path_does_not_modify_aliased_arrays(alias_kind, target):
    start, make_alias = make_tree()["a"][0]["w"], ALIAS_FACTORIES[alias_kind]
    optimizer, params = std.adamw(0.1, backend="native"), {"w": mx.array(start)}
    for _ in range(3):
        optimizer.update(params, {"w": mx.array(start)})
    entries = params if target == "parameter" else next(iter(optimizer.state["packs"].values()))
    key = next(iter(entries))
    expected = np.array(make_alias(mx.array(np.array(entries[key]))))
    alias = make_alias(entries[key])
    for _ in range(3):
        optimizer.update(params, {"w": mx.array(start)})
    assert snapshot_bytes(np.array(alias)) == snapshot_bytes(expected)
    assert_allclose(params["w"], run_reference_adamw(start, [start] * 6, 0.1))


def test_fast_path_detects_weak_references_and_aliases_in_schedules():
    params, snapshots = {"w": mx.zeros(2)}, {}
    optimizer = std.sgd(
        lambda t: snapshots.update({int(t): params["w"] * 1}) or 1.0, backend="native"
    )
    for _ in range(5):
        optimizer.update(params, {"w": mx.ones(2)})
    assert [x[0].item() for x in snapshots.values()] == [0, -1, -2, -3, -4]
    optimizer = std.sgd(1, backend="native")
    for _ in range(3):
        optimizer.update(params, {"w": mx.ones(2)})
    reference = weakref.ref(params["w"])
    optimizer.update(params, {"w": mx.ones(2)})
    assert reference() is None


def _change_gradient_dtype(config, params, grads, optimizer):
    grads["a"][0]["w"] = config.copy_arrays(make_tree(5, ml_dtypes.bfloat16))["a"][0]["w"]


def _transpose_gradient(config, params, grads, optimizer):
    grads["a"][0]["w"] = config.copy_arrays(np.ascontiguousarray(make_tree(5)["a"][0]["w"].T)).T


def _add_parameter(config, params, grads, optimizer):
    params["a"][1]["new"], grads["a"][1]["new"] = config.copy_arrays(
        [make_tree(5)["s"], make_tree(6)["s"]]
    )


def _use_parameters_as_gradients(config, params, grads, optimizer):
    grads["a"][0]["w"], grads["t"] = params["t"][0], (params["a"][0]["w"], None)


def _halve_moments(optimizer):
    state_dict = optimizer.state_dict()
    return {name: x / 2 if x.ndim == 2 else x for name, x in state_dict.items()}


CHANGES = {
    "frozen": lambda config, params, grads, optimizer: grads["a"][0].update(w=None),
    "absent": lambda config, params, grads, optimizer: grads.pop("s"),
    "reordered": lambda config, params, grads, optimizer: grads.update(a=grads.pop("a")),
    "replaced": lambda config, params, grads, optimizer: params.update(
        config.copy_arrays(make_tree(9))
    ),
    "scalar": lambda config, params, grads, optimizer: optimizer.set_hyperparameter("lr", 0.5),
    "program": lambda config, params, grads, optimizer: optimizer.set_hyperparameter(
        "weight_decay", 0.5
    ),
    "loaded": lambda config, params, grads, optimizer: optimizer.load_state_dict(
        _halve_moments(optimizer), verify=False
    ),
    "dtype": _change_gradient_dtype,
    "transposed": _transpose_gradient,
    "added": _add_parameter,
    "swapped": _use_parameters_as_gradients,
}


@parametrize_libraries
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("method", ["update", "apply_gradients"])
def test_fast_path_detects_changes(config, change, method):
    def run_training(config):
        optimizer, params = std.adam(0.1, backend=config.backend), config.copy_arrays(make_tree())
        for step in range(5):
            grads = config.copy_arrays(make_tree(step))
            if step == 4:
                CHANGES[change](config, params, grads, optimizer)
            if method == "update":
                optimizer.update(params, grads)
            else:
                params = optimizer.apply_gradients(grads, params)
        return flatten_arrays(params)

    actual, expected = run_training(config), run_training(BackendConfig("numpy", "numpy"))
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert_allclose(actual[name], array)


@parametrize_libraries
@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (
            lambda grads, optimizer: grads["a"][0].update(w=grads["a"][0]["w"].reshape(4, 3)),
            "has shape",
        ),
        (lambda grads, optimizer: grads["a"][0].update(w=grads["a"][0]["w"] > 0), "has dtype"),
        (
            lambda grads, optimizer: grads["a"][0].update(x=grads["a"][0].pop("w")),
            "no such parameter",
        ),
        (lambda grads, optimizer: grads["a"].append(grads["s"]), "no such parameter"),
        (lambda grads, optimizer: grads.update(s=1.0), "is a float"),
        (lambda grads, optimizer: optimizer.state.update(learning_rate=grads["s"]), "not an entry"),
    ],
)
def test_fast_path_rejects_invalid_gradients_and_state(config, corrupt_input, message):
    params = warm_up_optimizer(config, optimizer := std.adam(backend="native"))
    before, grads = snapshot_bytes(flatten_arrays(params)), config.copy_arrays(make_tree())
    corrupt_input(grads, optimizer)
    with pytest.raises(optdsl.Error, match=message):
        optimizer.update(params, grads)
    assert snapshot_bytes(flatten_arrays(params)) == before
    assert optimizer.step == 3


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda p: p["s"].setflags(write=False), "read-only"),
        (lambda p: p.update(t=(p["a"][0]["w"][...], None)), "share memory"),
        (lambda p: p["a"][0].update(b=p["a"][0]["w"][1]), "share memory"),
    ],
)
def test_fast_path_rejects_read_only_and_overlapping_numpy_parameters(corrupt_input, message):
    params = warm_up_optimizer(
        BackendConfig("native", "numpy"), optimizer := std.adam(backend="native")
    )
    corrupt_input(params)
    with pytest.raises(optdsl.Error, match=message):
        optimizer.update(params, make_tree())


@parametrize_libraries
def test_fast_path_reads_and_validates_inputs_at_each_step(config, engine_calls):
    rule = optdsl.loads(
        "optimizer with_input():\n    input size\n    param -= size * grad"
    ).with_input
    optimizer, params = rule(backend="native"), config.copy_arrays([np.zeros(2, "f")])
    for size in range(5):
        optimizer.update(params, config.copy_arrays([np.ones(2, "f")]), size=size)
    assert_allclose(params[0], -10)
    with pytest.raises(optdsl.Error, match="needs the input"):
        optimizer.update(params, config.copy_arrays([np.ones(2, "f")]))
    assert len(engine_calls) == 2


def test_fast_path_is_bypassed_inside_trace():
    optimizer, params = std.sgd(0.5), [mx.ones(2)]
    for _ in range(3):
        optimizer.apply_gradients([mx.ones(2)], params)

    def sum_after_update(grad):
        mx.eval(grad)
        return optimizer.apply_gradients([grad], params)[0].sum()

    assert_allclose(mx.grad(sum_after_update)(mx.ones(2)), -0.5)


@parametrize_libraries
def test_fast_path_returns_new_arrays(config):
    optimizer, params = std.sgd(1, backend="native"), config.copy_arrays([np.zeros(2, "f")])
    grads = [config.copy_arrays([np.full(2, step, "f")]) for step in range(5)]
    results = [optimizer.apply_gradients(step_grads, params)[0] for step_grads in grads]
    assert [x[0] for x in to_numpy(results)] == [0, -1, -2, -3, -4]
    assert_allclose(params[0], 0)


@parametrize_libraries
def test_fast_path_falls_back_for_ordered_dict(config, engine_calls):
    optimizer, params = std.sgd(1, backend="native"), config.copy_arrays({"w": np.zeros(2, "f")})
    for _ in range(4):
        optimizer.update(params, collections.OrderedDict(tree_map(lambda x: x * 0 + 1, params)))
    assert_allclose(params["w"], -4)
    assert len(engine_calls) == 4


def test_newly_shared_container_is_updated_once():
    optimizer = std.sgd(1, backend="native")
    params, grads = ([{"w": mx.full(5, x)} for _ in range(3)] for x in (0.0, 1.0))
    for _ in range(3):
        optimizer.update(params, grads)
    params[1] = params[2] = params[0]
    optimizer.update(params, grads)
    assert_allclose(params[0]["w"], -4)


@pytest.mark.parametrize("depth", [0, 1])
def test_fast_path_does_not_modify_aliased_tuple(depth):
    optimizer, params, history = std.sgd(1, backend="native"), {"t": ((mx.zeros(2),),)}, []
    for step in range(8):
        if step > 3:
            history.append(params["t"][0] if depth else params["t"])
        optimizer.update(params, {"t": ((mx.ones(2),),)})
    assert [tree_flatten(snapshot)[0][1][0].item() for snapshot in history] == [-4, -5, -6, -7]


RULE_WITH_TENSOR_INPUT = optdsl.loads(
    "optimizer with_input():\n    input h like param\n    param -= h"
).with_input


@parametrize_libraries
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_fast_path_keeps_dtype_of_tensor_inputs(config, dtype, engine_calls):
    optimizer = RULE_WITH_TENSOR_INPUT(backend="native")
    params, grads = config.copy_arrays([[np.zeros(2, "f")], [np.ones(2, "f")]])
    for size in range(6):
        optimizer.update(params, grads, h=config.copy_arrays([np.full(2, size, dtype)]))
    assert_allclose(params[0], -15)
    assert len(engine_calls) == 2
    optimizer.update(params, grads, h=config.copy_arrays([np.full(2, 1.001, "f")]))
    assert_allclose(params[0], -16.001)
    for inputs in ({}, {"h": [None]}, {"h": config.copy_arrays([np.ones(3, dtype)])}):
        with pytest.raises(optdsl.Error, match="`h`"):
            optimizer.update(params, grads, **inputs)


@parametrize_libraries
def test_mixed_dtype_inputs_are_converted_at_each_step(config):
    optimizer = RULE_WITH_TENSOR_INPUT(backend="native")
    params = config.copy_arrays([np.zeros(2, "f"), np.zeros(2, "f")])
    for size in range(6):
        mixed = config.copy_arrays([np.full(2, size, "e"), np.full(2, size, ml_dtypes.bfloat16)])
        optimizer.update(params, config.copy_arrays([np.ones(2, "f")] * 2), h=mixed)
    assert_allclose(params[0], -15)
    assert_allclose(params[1], -15)

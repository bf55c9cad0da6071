"""`Parameters`, on MLX modules and on trees of NumPy and MLX arrays."""

import math
from collections import namedtuple

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import optdsl
from optdsl import Parameters, std
from optdsl.runtime import engine
from tests.support.backend_configs import parametrize_backends, to_numpy
from tests.support.parameters import (
    MLX_CONFIG,
    NUMPY_CONFIG,
    PARAMETER_NAMES,
    concatenate_leaves,
    make_module,
    make_tree,
    make_vector,
    parametrize_libraries,
)


@parametrize_libraries
def test_selection_by_index_name_slice_and_filter(config):
    p = Parameters(make_tree(0, config))
    assert (len(p), p.names, [parameter.name for parameter in p]) == (
        5,
        PARAMETER_NAMES,
        PARAMETER_NAMES,
    )
    assert [p[1].name, p[-1].name, p["scale"].name] == ["layers.0.bias", "scale", "scale"]
    assert p[1:3].names == PARAMETER_NAMES[1:3]
    assert "scale" in p and "scale" not in p[:2]
    biases = p.filter("*bias")
    assert (
        biases.names == p.filter(lambda name: name.endswith("bias")).names == PARAMETER_NAMES[1::2]
    )
    assert biases[1].name == biases.first("layers.1*").name == "layers.1.bias"
    assert biases.first("*weight") is None
    assert len(biases.filter("*weight")) == 0


def test_module_exposes_only_its_parameters():
    model = make_module().freeze()
    names = [name for name, _ in tree_flatten(model.parameters())]
    assert Parameters(model).names == names
    assert Parameters([model]).names == [f"0.{name}" for name in names]


def test_selection_tracks_updates():
    params = {"a": mx.zeros(2)}
    all_parameters, selection = Parameters(params), Parameters(params).filter("*")
    std.sgd(1).update(params, {"a": mx.ones(2)})
    params["b"] = mx.ones(1)
    assert (all_parameters.names, selection.copied().tolist()) == (["a", "b"], [-1, -1])
    del params["a"]
    with pytest.raises(optdsl.Error, match="`a` is no longer"):
        selection.copied()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[1], "slope", mx.ones(1)),
        lambda model: model.layers[0].pop("bias"),
        lambda model: model.layers[0].__setitem__("weight", model.layers[0].pop("weight")),
        lambda model: model.layers.insert(1, model.layers.pop()),
        lambda model: model.spare.append(mx.ones(1)),
        lambda model: model.spare.__setitem__(0, mx.ones(1)),
        lambda model: setattr(model.layers[0], "bias", [mx.ones(1)]),
        lambda model: model.layers.__setitem__(0, nn.Linear(1, 1)),
    ],
)
def test_unfiltered_parameters_track_module_changes(change):
    model = make_module()
    model.spare, model.layers[0]._parent = [None], model
    p = Parameters(model)
    change(model)
    expected = tree_flatten(model.parameters())
    for _ in range(2):
        assert p.names == [name for name, _ in expected]
        p.share(other := tree_map(mx.zeros_like, model.parameters()))
        assert list(map(id, list_leaves(model.parameters()))) == list(map(id, list_leaves(other)))


def list_leaves(tree):
    return [leaf for _, leaf in tree_flatten(tree)]


def test_module_may_override_parameters():
    class Doubled(nn.Module):
        def parameters(self):
            return {"w": 2 * self.w}

    source = Doubled()
    source.w = mx.ones(1)
    assert [Parameters(source).copied().item() for _ in range(2)] == [2, 2]


def test_copy_is_independent_of_later_source_assignment():
    params, other = {"w": mx.zeros(1)}, {"w": mx.ones(1)}
    Parameters(params).copy_from(other)
    other["w"][0] = 5
    assert params["w"].item() == 1


@parametrize_libraries
@pytest.mark.parametrize("source", [NUMPY_CONFIG, MLX_CONFIG], ids=str)
def test_copy_from_pairs_by_name_and_does_not_alias_source(config, source):
    params, other = make_tree(0, config), dict(reversed(make_tree(1, source).items()))
    Parameters(params).copy_from(other)
    np.testing.assert_array_equal(concatenate_leaves(params), concatenate_leaves(make_tree(1)))
    std.sgd(1).update(other, make_tree(2, source))
    np.testing.assert_array_equal(concatenate_leaves(params), concatenate_leaves(make_tree(1)))


@parametrize_libraries
def test_copy_from_pairs_by_position_and_keeps_dtypes(config):
    params = [
        make_vector(config, 0, dtype=ml_dtypes.bfloat16),
        make_vector(config, 0, 0, dtype=np.uint32),
    ]
    dtypes = [array.dtype for array in params]
    Parameters(params).copy_from({"a": np.array([1.5]), "b": np.array([2, 3], np.uint32)})
    assert [array.dtype for array in params] == dtypes
    assert [array.tolist() for array in params] == [[1.5], [2, 3]]


@parametrize_libraries
@pytest.mark.parametrize("action", [Parameters.copy_from, lambda p, other: p.lerp(1, other)])
def test_parameters_can_be_swapped(config, action):
    params = {"a": make_vector(config, 1), "b": make_vector(config, 2)}
    action(Parameters(params), {"a": params["b"], "b": params["a"]})
    assert concatenate_leaves(params).tolist() == [2, 1]


@parametrize_libraries
def test_single_parameter_is_copied_in_and_out(config):
    params, out = {"w": make_vector(config, 1, 2)}, np.zeros(2)
    p = Parameters(params)[0]
    copied = p.copied()
    p.copy_to(out)
    p.copy_from(make_vector(config, 3, 4))
    assert (type(copied), copied.dtype) == (type(params["w"]), params["w"].dtype)
    assert [copied.tolist(), out.tolist(), params["w"].tolist()] == [[1, 2], [1, 2], [3, 4]]


@parametrize_libraries
def test_share_aliases_source_arrays(config):
    params, other = make_tree(0, config), make_tree(1, config)
    Parameters(params).share(Parameters(other))
    assert params["layers"][1]["bias"] is other["layers"][1]["bias"]
    std.sgd(1).update(other, make_tree(2, config))
    expected = concatenate_leaves(make_tree(1)) - concatenate_leaves(make_tree(2)) * (
        config is NUMPY_CONFIG
    )
    np.testing.assert_allclose(concatenate_leaves(params), expected, rtol=1e-6)


@parametrize_libraries
def test_share_applies_renamer(config):
    params, other = make_tree(0, config), {"x": make_vector(config, 1, 2)}
    scale, calls = params["scale"], []
    Parameters(params).share(other, dict.fromkeys(PARAMETER_NAMES[1::2], "x").get)
    assert params["layers"][0]["bias"] is params["layers"][1]["bias"] is other["x"]
    assert params["scale"] is scale
    Parameters(params)[:2].share(other, lambda name, source_name: calls.append((name, source_name)))
    assert calls == [(PARAMETER_NAMES[0], "x"), (PARAMETER_NAMES[1], "")]


def test_tuples_inside_tree_are_rebuilt():
    pair = namedtuple("Pair", "first second")
    params = ({"pair": pair(mx.array([5.0]), (mx.array([-5.0]),))},)
    Parameters(params).clamp(-1, 1)
    assert type(params[0]["pair"]) is pair
    assert concatenate_leaves(params).tolist() == [1, -1]


@parametrize_backends
def test_lerp_matches_formula(config):
    params, other = make_tree(0, config), make_tree(1, config)
    p, expected = Parameters(params, backend=config.backend), concatenate_leaves(params)
    for weight in (0, 0.25, 0.75):
        p.lerp(weight, other)
        expected = (1 - weight) * expected + weight * concatenate_leaves(make_tree(1))
        np.testing.assert_allclose(concatenate_leaves(params), expected, atol=1e-6)
    p.lerp(1, other)
    np.testing.assert_array_equal(concatenate_leaves(params), concatenate_leaves(make_tree(1)))


@parametrize_libraries
def test_lerp_keeps_dtype_and_accepts_either_library(config):
    params = [make_vector(config, 6e4, dtype=np.float16)]
    for other, expected in [(np.array([-6e4]), 0), (mx.array([2.0]), 1)]:
        Parameters(params).lerp(0.5, [other])
        assert (to_numpy(params[0]).dtype, params[0].tolist()) == (np.float16, [expected])


def test_duplicate_numpy_array_is_updated_once():
    w = np.zeros(2, np.float32)
    Parameters([w, w]).lerp(0.5, [np.ones(2, np.float32)] * 2)
    assert w.tolist() == [0.5, 0.5]


@parametrize_backends
@pytest.mark.parametrize(
    ("bounds", "expected"),
    [({"min": -1, "max": 2}, [-1, 0, 2]), ({"min": 1}, [1, 1, 3]), ({"max": 0}, [-3, 0, 0])],
)
def test_clamp_applies_bounds_and_propagates_nan(config, bounds, expected):
    params = {"w": make_vector(config, -3, 0, 3, math.nan), "other": make_vector(config, 9)}
    Parameters(params, backend=config.backend)["w"].clamp(**bounds)
    np.testing.assert_array_equal(concatenate_leaves(params), [*expected, math.nan, 9])


def test_numpy_views_are_modified_in_place():
    base = np.arange(6, dtype=np.float32).reshape(2, 3)
    Parameters(base.T[::2]).clamp(max=0)
    assert base.tolist() == [[0, 1, 0], [0, 4, 0]]


def test_mlx_arrays_are_never_modified():
    model = nn.Linear(300, 300)
    for action in [
        lambda p: p.clamp(max=0),
        lambda p: p.lerp(0.5, nn.Linear(300, 300)),
        lambda p: p.copy_from(nn.Linear(300, 300)),
        lambda p: p.initialize(std.ones()),
    ]:
        previous = model.parameters()
        before = concatenate_leaves(previous)
        action(Parameters(model))
        assert not np.array_equal(concatenate_leaves(model.parameters()), before)
        np.testing.assert_array_equal(concatenate_leaves(previous), before)


def test_operations_alternate_between_eager_and_compiled():
    params = {"w": mx.zeros(2)}
    p = Parameters(params)

    def run_step(g):
        clipped, norm = p.clip_grad_norm({"w": g}, 1)
        p.lerp(0.5, clipped)
        return norm

    compiled = mx.compile(run_step, inputs=params, outputs=params)
    norms = [
        run(mx.array([3.0, 4]) * n).item() for n, run in enumerate([run_step, compiled] * 2, 1)
    ]
    assert norms == pytest.approx([5, 10, 15, 20])
    np.testing.assert_allclose(params["w"], np.array([0.6, 0.8]) * 15 / 16, rtol=1e-6)


@parametrize_libraries
def test_new_scalar_arguments_do_not_recompile(config, monkeypatch):
    def run_operations(p, value):
        p.filter("*weight").lerp(value, Parameters(make_tree(1, config)).filter("*weight"))
        p.clamp(max=value)
        p.clip_grad_norm(make_tree(1, config), value)

    run_operations(p := Parameters(make_tree(0, config)), 0.1)
    monkeypatch.setattr(engine, "Executable", None)
    run_operations(p, 0.9)


@parametrize_libraries
def test_empty_selections_and_arrays_are_accepted(config):
    params = config.copy_arrays({"w": np.zeros((0, 3), np.float32)})
    for p in (Parameters(params), Parameters(params).filter("x"), Parameters({})):
        p.copy_from(p)
        p.lerp(0.5, p)
        p.clamp(0, 1)
        p.initialize(std.random_normal())
    assert Parameters(params).clip_grad_norm(params, 1)[1].item() == 0
    assert params["w"].shape == (0, 3)


@parametrize_libraries
def test_initialize_uses_rng_key_for_each_name(config):
    params, initializer = make_tree(0, config), std.orthogonal(seed=1)
    Parameters(params).filter("layers.*.weight").initialize(initializer)
    for index, layer in enumerate(params["layers"]):
        expected = initializer.sample((2, 3), name=f"layers.{index}.weight")
        np.testing.assert_allclose(layer["weight"], expected, atol=1e-6)
        np.testing.assert_array_equal(layer["bias"], make_tree(0)["layers"][index]["bias"])


def test_initialize_accepts_mlx_initializer_and_keeps_dtype():
    model = make_module()
    model.set_dtype(mx.float16)
    Parameters(model).initialize(nn.init.constant(2))
    values = concatenate_leaves(model.parameters())
    assert (values.dtype, set(values.tolist())) == (np.float16, {2})


def make_modified_tree(config, **overrides):
    return {**make_tree(1, config), **config.copy_arrays(overrides)}


INVALID_CALLS = [
    (lambda p, config: p["layers.0.wieght"], "layers.0.weight"),
    (lambda p, config: p[5], "no parameter 5 among 5"),
    (lambda p, config: p[1.5], "index, slice or name"),
    (lambda p, config: p.name, "one parameter, not 5"),
    (lambda p, config: p.filter(3), "glob or a function"),
    (lambda p, config: p[0].copy_to(mx.zeros((2, 3))), "copied"),
    (lambda p, config: p[0].copy_to(np.zeros(3)), "shape"),
    (lambda p, config: p[0].copy_to(np.zeros((2, 3), np.int32)), "float32 to int32"),
    (
        lambda p, config: p.copy_from(make_modified_tree(config, scale=np.ones(1))),
        r"`scale` has shape \(\)",
    ),
    (
        lambda p, config: p.copy_from(make_modified_tree(config, scale=np.int32(1))),
        "int32 to float32",
    ),
    (lambda p, config: p.copy_from(make_modified_tree(config, extra=np.ones(1))), "no `extra`"),
    (
        lambda p, config: p.copy_from({"layers": make_tree(1)["layers"], "scael": np.ones(())}),
        "`scael`",
    ),
    (lambda p, config: p.copy_from([np.ones(2)]), "paired by position with 1"),
    (lambda p, config: p.copy_from({"w": 1.0}), "`w` is a float"),
    (
        lambda p, config: p.share(
            make_tree(1, MLX_CONFIG if config is NUMPY_CONFIG else NUMPY_CONFIG)
        ),
        "use copy_from",
    ),
    (
        lambda p, config: p.share(make_tree(1, config), lambda n: n.replace("le", "el")),
        "`scael`.*`scale`",
    ),
    (
        lambda p, config: p.share(make_tree(1, config), lambda name: PARAMETER_NAMES[0]),
        "its source `layers.0.weight`",
    ),
    (lambda p, config: p.share(make_tree(1, config), lambda name: 0), "a name or None"),
    (lambda p, config: p.share(make_tree(1, config), {}), "must be a function"),
    (lambda p, config: p.lerp(1.5, make_tree(1, config)), "`weight` must be from 0 to 1"),
    (lambda p, config: p.lerp(make_tree(1, config), 0.5), "`weight` must be one real number"),
    (
        lambda p, config: p.lerp(0.5, make_modified_tree(config, scale=np.ones(1))),
        "`scale` has shape",
    ),
    (lambda p, config: p.clamp(), "`min`, `max` or both"),
    (lambda p, config: p.clamp(1, 0), "`max` must be from 1"),
    (lambda p, config: p.clamp(math.nan), "`min` must be"),
    (lambda p, config: p.clip_grad_norm(make_tree(1, config), -1), "`max_norm`"),
    (lambda p, config: p.clip_grad_norm(make_tree(1, config), 1, 0), "`norm_type`"),
    (lambda p, config: p.clip_grad_norm({"scael": make_vector(config, 1)}, 1), "`scael`.*`scale`"),
    (lambda p, config: p.clip_grad_norm({"scale": make_vector(config, 1)}, 1), "has shape"),
    (lambda p, config: p.initialize(std.he_normal()), "two axes.*`layers.0.bias`"),
    (lambda p, config: p.initialize(std.zeros), "call it"),
    (lambda p, config: p.initialize(0), "needs an initializer"),
    (lambda p, config: p.initialize(lambda x: np.zeros((2, 3))), "`layers.0.bias` has shape"),
    (lambda p, config: Parameters(p, backend="numpi"), "numpy"),
]


@parametrize_libraries
@pytest.mark.parametrize(
    ("action", "message"), INVALID_CALLS, ids=[message for _, message in INVALID_CALLS]
)
def test_invalid_call_raises_before_any_write(config, action, message):
    params = make_tree(0, config)
    with pytest.raises(optdsl.Error, match=message):
        action(Parameters(params), config)
    np.testing.assert_array_equal(concatenate_leaves(params), concatenate_leaves(make_tree(0)))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (mx.ones(2), "bare array"),
        ((mx.ones(2),), "only by tuples"),
        ([np.ones(2), np.broadcast_to(1.0, 2)], "read-only"),
        ([np.ones(2), np.ones(2, np.int32)], "`1` has dtype int32"),
        ([np.ones(2), mx.ones(2)], "`1` is an MLX array"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "two parameters have the name `a.b`"),
    ],
)
def test_unmodifiable_trees_are_rejected(params, message):
    with pytest.raises(optdsl.Error, match=message):
        Parameters(params).clamp(max=0)
    assert np.all(concatenate_leaves(params) == 1)

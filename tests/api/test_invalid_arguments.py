"""Each invalid argument raises an `optdsl.Error` that names it, and changes nothing."""

import mlx.core as mx
import numpy as np
import pytest

from optdsl import std
from tests.support.assertions import assert_allclose, assert_rejected, make_float32
from tests.support.backend_configs import BACKENDS, BackendConfig

ONES = make_float32(1, 1, 1)
parametrize_libraries = pytest.mark.parametrize(
    "config",
    [BackendConfig("auto", "numpy"), BackendConfig("auto", "mlx")],
    ids=lambda config: config.library,
)


def run_updates(config, optimizer, step_count, **inputs):
    params = config.copy_arrays({"a": ONES, "gamma": ONES})
    for _ in range(step_count):
        optimizer.update(params, config.copy_arrays({"a": ONES, "gamma": ONES}), **inputs)
    return params


@parametrize_libraries
@pytest.mark.parametrize("step_count", [0, 1])
@pytest.mark.parametrize("tied", [[], [("a", "gamma")]])
def test_invalid_leaves_are_rejected(config, step_count, tied):
    params = run_updates(config, optimizer := std.adamw(tied=tied), step_count)
    valid = config.copy_arrays(ONES)
    other_library_array = mx.ones(3) if config.library == "numpy" else ONES
    arrays = [np.ones((3, 1), "f"), np.ones((), "f"), np.ones(3, "i"), np.ones(3, "F"), ONES > 0]
    for invalid in [
        *config.copy_arrays(arrays),
        other_library_array,
        1.0,
        "text",
        [1.0, 1.0, 1.0],
        {"w": valid},
    ]:
        with assert_rejected("gamma", optimizer, params):
            optimizer.update(params, {"a": valid, "gamma": invalid})
        with assert_rejected("gamma", optimizer, params):
            optimizer.apply_gradients({"a": valid, "gamma": valid}, {**params, "gamma": invalid})
    with assert_rejected("`gama`", optimizer, params):
        optimizer.update(params, {"a": valid, "gama": valid})


@parametrize_libraries
def test_parameter_shape_change_is_rejected(config):
    params = run_updates(config, optimizer := std.adamw(), 1)
    params["gamma"] = config.copy_arrays(make_float32(1, 1))
    with assert_rejected("`gamma`", optimizer, params):
        optimizer.update(params, params)


@parametrize_libraries
def test_mismatched_tree_roots_are_rejected(config):
    for params, grads in [(ONES, {"w": ONES}), ({"w": ONES}, ONES), (None, ONES)]:
        with assert_rejected(r"^the (whole tree|parameter)"):
            std.sgd().update(config.copy_arrays(params), config.copy_arrays(grads))


def test_update_rejects_unmodifiable_parameters():
    optimizer, ones = std.sgd(), mx.ones(3)
    for params in (ones, (ones,), np.float32(1)):
        with assert_rejected("apply_gradients", optimizer):
            optimizer.update(params, params)
    memory, read_only = np.ones(5, "f"), np.ones(3, "f")
    read_only.flags.writeable = False
    strided = np.lib.stride_tricks.as_strided
    for invalid in (
        read_only,
        strided(make_float32(1), (3,), (0,)),
        memory[2:],
        strided(np.ones(4, "f"), (2, 2), (4, 4)),
    ):
        with assert_rejected("`gamma`", optimizer, memory):
            optimizer.update(
                {"a": memory[:3], "gamma": invalid}, {"a": ONES, "gamma": np.ones_like(invalid)}
            )


def test_tied_parameter_overlapping_third_parameter_is_rejected():
    optimizer, memory = std.sgd(tied=[("a", "b")]), np.ones(5, "f")
    params = {"a": ONES.copy(), "b": memory[:3], "gamma": memory[2:]}
    with assert_rejected("`gamma`", optimizer, params):
        optimizer.update(params, dict.fromkeys(params, ONES))


@pytest.mark.parametrize("config", BACKENDS, ids=str)
def test_parameter_with_2_to_the_31_elements_is_rejected(config):
    library = mx if config.library == "mlx" else np
    huge = {"gamma": library.broadcast_to(config.copy_arrays(make_float32(1)), (2**16, 2**15))}
    optimizer = std.adamw(backend=config.backend)
    for call in (optimizer.update, optimizer.apply_gradients, lambda x, _: optimizer.init(x)):
        with assert_rejected(r"`gamma`.*2\^31", optimizer):
            call(huge, huge)


INVALID_VALUES = [-1, float("nan"), "0.1", None, 1j, [0.1], ONES, mx.ones(2), 10**400, std.cosine]
INVALID_VALUES += [std.he_normal(), std.sgd(), np.complex64(1j), mx.array(1j), np.array("0.1")]


@pytest.mark.parametrize("value", INVALID_VALUES, ids=lambda value: type(value).__name__)
def test_invalid_hyperparameter_values_are_rejected(value):
    with assert_rejected("lr"):
        std.adamw(lr=value)
    with assert_rejected("lr"):
        std.adamw(param_groups={"*": {"lr": value}})
    for step_count in (0, 1):
        run_updates(BACKENDS[0], optimizer := std.adamw(param_groups={"a": {}}), step_count)
        with assert_rejected("lr", optimizer):
            optimizer.learning_rate = value
        with assert_rejected("lr", optimizer):
            optimizer.param_groups["a"]["lr"] = value
        assert optimizer.param_groups["a"]["lr"] == 1e-3


@pytest.mark.parametrize(
    "keywords",
    [
        {"betas": (0.9, 0.99)},
        {"learning_rate": 0.1, "lr": 0.1},
        {"backend": "vulkan"},
        {"rounding": True},
        {"state_dtype": "float8"},
        {"layout": "keras"},
        {"seed": 1.5},
        {"tied": ("a", "b")},
        {"tied": [("a", "b"), ("b", "c")]},
        {"tied": ONES},
        {"param_groups": [{"lr": 1}]},
        {"param_groups": ONES},
    ],
    ids=lambda keywords: [*keywords][-1],
)
def test_invalid_keyword_arguments_are_rejected(keywords):
    with assert_rejected([*keywords][-1]):
        std.adamw(**keywords)


def test_invalid_inner_optimizer_is_rejected():
    run_updates(BACKENDS[0], used := std.sgd(), 1)
    for inner in (0.1, "adamw", std.adamw, used, std.momentum(), None, lambda step: 1):
        with assert_rejected("inner"):
            std.accumulate(inner)


def test_unknown_and_read_only_settings_are_rejected():
    params = run_updates(BACKENDS[0], optimizer := std.adamw(param_groups={"a": {}}), 1)
    for name in ("betas", "step", "hyper", "backend", "param_groups", "update"):
        with assert_rejected(name, optimizer):
            setattr(optimizer, name, 1)
    with assert_rejected("weight_decay", optimizer):
        optimizer.hyper["weight_deacy"] = 0
    with assert_rejected("`b`", optimizer):
        optimizer.param_groups["b"]["lr"] = 0
    with assert_rejected("`b`", optimizer):
        optimizer.param_groups["b"] = {"lr": 0}
    optimizer.state["learning_rate"] = np.array(0.5)
    with assert_rejected("learning_rate", optimizer, params):
        optimizer.update(params, params)


@parametrize_libraries
@pytest.mark.parametrize("glob", ["*bais", "gamma"])
def test_parameter_group_without_match_is_rejected(config, glob):
    optimizer = std.sgd(param_groups={glob: {"lr": 0}}, tied=[("a", "gamma")])
    params = run_updates(config, optimizer, 0)
    for _ in range(2):
        with assert_rejected(glob.strip("*"), optimizer, params):
            optimizer.update(params, params)


@parametrize_libraries
@pytest.mark.parametrize("step_count", [0, 1])
@pytest.mark.parametrize(
    "get_invalid_value",
    [lambda: -1.0, lambda: np.nan, lambda: None, lambda: ONES, lambda: 1 / 0, lambda: [][0]],
)
def test_failing_schedule_is_reported(config, step_count, get_invalid_value):
    params = run_updates(
        config,
        optimizer := std.adamw(lambda t: 0.1 if t < step_count else get_invalid_value()),
        step_count,
    )
    with assert_rejected("lr", optimizer, params):
        optimizer.update(params, params)


@pytest.mark.parametrize("config", BACKENDS[:3], ids=str)
def test_invalid_inputs_are_rejected(config):
    params = run_updates(config, optimizer := std.polyak(backend=config.backend), 1, loss=1.0)
    losses = [None, "1", config.copy_arrays(ONES), config.copy_arrays(np.array(1j, "F"))]
    for inputs in [{}, {"los": 1.0}, {"loss": 1, "lr": 1}, *({"loss": x} for x in losses)]:
        with assert_rejected("`lr`" if "lr" in inputs else "`loss`", optimizer, params):
            optimizer.update(params, params, **inputs)
    optimizer, valid = std.sophia(backend=config.backend), config.copy_arrays(ONES)
    for hessian in (
        1.0,
        None,
        {"a": valid},
        {"a": valid, "gamma": valid[:2]},
        {"a": valid, "gamma": 1},
    ):
        with assert_rejected("`hessian`", optimizer, params):
            optimizer.update(params, params, hessian=hessian)


def test_optimizer_remains_usable_after_error():
    params = run_updates(BACKENDS[0], optimizer := std.sgd(1, momentum=0.5), 1)
    with assert_rejected("`loss`", optimizer, params):
        optimizer.update(
            {**params, "0": make_float32(1)}, {"a": ONES, "0": make_float32(1)}, loss=1
        )
    optimizer.update(params, {"a": ONES})
    assert_allclose(params["a"], -1.5)

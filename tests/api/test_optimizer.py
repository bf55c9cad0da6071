"""The methods and attributes of optimizers and transforms, compared with formulas."""

from collections import namedtuple

import ml_dtypes
import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.support.assertions import (
    assert_allclose,
    assert_rejected,
    make_float32,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.backend_configs import (
    CONFIGS,
    BackendConfig,
    parametrize_backends,
    parametrize_configs,
)

ONES = make_float32(1, 1, 1)
Point = namedtuple("Point", "x y")
parametrize_libraries = pytest.mark.parametrize(
    "config",
    [BackendConfig("auto", "numpy"), BackendConfig("auto", "mlx")],
    ids=lambda config: config.library,
)

RULES = optdsl.loads("""
optimizer newton(lr = 1):
    input loss
    input hessian like param
    param -= lr * loss * grad / hessian

optimizer noisy():
    param = uniform()

optimizer derived(lr = 1, rate = 2 * lr):
    param -= rate * grad
""")


@parametrize_backends
def test_update_apply_gradients_and_apply_agree(config):
    grads = np.random.default_rng(0).normal(size=(3, 3)).astype("f")
    updating, applying = (std.adamw(0.1, backend=config.backend) for _ in range(2))
    updated, applied, functional = config.copy_arrays([{"w": ONES}] * 3)
    state = updating.init_state(functional)
    for grad in config.copy_arrays([{"w": grad} for grad in grads]):
        assert updating.update(model=updated, gradients=grad) is None
        applied = applying.apply_gradients(grad, applied)
        functional, state = updating.apply(grad, functional, state)
    assert_allclose(updated["w"], run_reference_adamw(ONES, grads, 0.1))
    assert snapshot_bytes(updated) == snapshot_bytes(applied) == snapshot_bytes(functional)
    assert updating.step == applying.step == state["step"] == 3


@pytest.mark.parametrize(
    "config", [BackendConfig(b, a) for b in ("numpy", "mlx") for a in ("numpy", "mlx")], ids=str
)
def test_results_keep_array_and_container_types(config):
    one = config.copy_arrays(ONES)
    params = {"a": [one + 0, (one + 0, Point(one + 0, {3: one + 0}))], "name": "x", "b": one + 0}
    grads = {"a": [None, (one, Point(one, {3: one}))]}
    result = std.sgd(0.5, backend=config.backend).apply_gradients(grads, params)
    std.sgd(0.5, backend=config.backend).update(params, grads)
    assert list(result) == ["a"]
    for tree in (result, params):
        unchanged, (first, point) = tree["a"]
        assert (type(tree["a"]), type(tree["a"][1]), type(point)) == (list, tuple, Point)
        assert_allclose(unchanged, 1)
        for leaf in (first, point.x, point.y[3]):
            assert type(leaf) is type(one)
            assert_allclose(leaf, 0.5)


@parametrize_libraries
def test_init_preserves_existing_state_and_root_dict(config):
    optimizer, params = std.adamw(0.1), config.copy_arrays({"b": ONES, "a": ONES})
    state = optimizer.state
    optimizer.update(params, config.copy_arrays({"b": ONES}))
    optimizer.init(params)
    assert optimizer.step == 1
    optimizer.update(params, config.copy_arrays({"b": -ONES, "a": ONES}))
    assert_allclose(params["b"], run_reference_adamw(1, [1, -1], 0.1))
    assert_allclose(params["a"], run_reference_adamw(1, [1], 0.1))
    assert optimizer.state is state
    state.clear()
    optimizer.update(params := config.copy_arrays({"b": ONES, "a": ONES}), params)
    assert_allclose(params["b"], run_reference_adamw(1, [1], 0.1))


def test_state_follows_parameters_between_libraries():
    optimizer, params = std.adamw(0.1), {"w": ONES}
    for grad, config in zip(
        [1, -2, 3, 4],
        [BackendConfig("auto", "numpy"), BackendConfig("auto", "mlx")] * 2,
        strict=True,
    ):
        params = config.make_step_function(optimizer)(params, {"w": grad * ONES})
    assert_allclose(params["w"], run_reference_adamw(1, [1, -2, 3, 4], 0.1))


@parametrize_libraries
def test_hyperparameters_are_accessible_by_every_alias(config):
    optimizer = std.accumulate(std.sgd(learning_rate=1), k=1)
    step, params = config.make_step_function(optimizer), {"w": 0 * ONES}
    assert (optimizer.hyper["k"], optimizer.lr, optimizer.learning_rate.item()) == (1, 1, 1)
    for name, rate in [("lr", 2), ("learning_rate", np.float32(4)), ("inner.lr", mx.array(8))]:
        optimizer.hyper[name] = rate
        params = step(params, {"w": ONES})
        assert optimizer.learning_rate.item() == dict(optimizer.hyper)["lr"] == rate
    optimizer.weight_decay = 0.5
    assert_allclose(step(params, {"w": ONES})["w"], -14 - 8 * (1 - 7))


@parametrize_libraries
def test_derived_default_tracks_its_argument(config):
    step = config.make_step_function(optimizer := RULES.derived())
    assert_allclose(step([ONES], [ONES])[0], -1)
    optimizer.lr = 2
    assert optimizer.rate == 4
    assert_allclose(step([ONES], [ONES])[0], -3)
    optimizer.rate = 1
    assert_allclose(step([ONES], [ONES])[0], 0)


@parametrize_backends
def test_last_matching_group_applies_and_reductions_span_groups(config):
    groups = {"x.*": {"lr": 2}, "*bias": {"lr": 3}}
    optimizer = std.clipped(std.sgd(1, param_groups=groups), max_norm=1, backend=config.backend)
    tree = {"w": ONES, "x": {"y": {"w": ONES, "bias": ONES}}}
    actual = config.make_step_function(optimizer)(tree, tree)
    assert_allclose(
        [actual["w"][0], *(x[0] for x in actual["x"]["y"].values())], [2 / 3, 1 / 3, 0], atol=1e-5
    )


def test_group_may_match_parameters_absent_from_init():
    optimizer = std.sgd(1, param_groups={"b": {"lr": 2}})
    params = {"a": make_float32(0), "b": make_float32(0)}
    optimizer.init({"a": params["a"]})
    optimizer.update(params, {"a": make_float32(1), "b": make_float32(1)})
    assert_allclose(params["b"], -2)


@parametrize_backends
@pytest.mark.parametrize(
    "schedule",
    [
        std.linear(1, 0, 4),
        mlx.optimizers.linear_schedule(1.0, 0.0, 4),
        lambda step: [1, 0.75, 0.5][int(step)],
        lambda step: 1 - step.astype(mx.float32) / 4,
    ],
    ids=["rule", "mlx", "host", "array"],
)
def test_schedule_starts_at_step_zero(config, schedule):
    step = config.make_step_function(optimizer := std.sgd(schedule, backend=config.backend))
    params = [0 * ONES]
    assert_allclose(optimizer.learning_rate, 1)
    for rate in (1, 0.75, 0.5):
        params = step(params, [ONES])
        assert_allclose(optimizer.learning_rate, rate)
    assert_allclose(params[0], -2.25)


@parametrize_configs
def test_inputs_reach_wrapped_rule_by_name(config):
    step = config.make_step_function(std.ema(RULES.newton(backend=config.backend)))
    params = {"a": ONES, "b": ONES}
    for loss in make_float32(1, 2, 3):
        params = step(params, params, loss=loss, hessian={"b": 8 * ONES, "a": 4 * ONES})
    assert_allclose(params["a"], 3 / 4 * 2 / 4 * 1 / 4)
    assert_allclose(params["b"], 7 / 8 * 6 / 8 * 5 / 8)


@parametrize_backends
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_input_may_have_lower_precision_than_parameter(config, dtype):
    step = config.make_step_function(RULES.newton(backend=config.backend))
    assert_allclose(step([ONES], [ONES], loss=1.0, hessian=[(3 * ONES).astype(dtype)])[0], 2 / 3)


@parametrize_backends
def test_scalar_input_accepts_any_numeric_type(config):
    optimizer = RULES.newton(backend=config.backend)
    (params, ones) = config.copy_arrays([[ONES], [ONES]])
    for loss in (1, 2.0, np.float16(3), np.array([4.0]), mx.array(5), mx.array([6], mx.bfloat16)):
        optimizer.update(params, ones, loss=loss, hessian=ones)
    assert_allclose(params[0], -20)


@parametrize_backends
def test_evaluation_parameters_returns_average_without_side_effects(config):
    optimizer = std.ema(std.sgd(1, backend=config.backend), decay=0.75, tied=[("a", "b")])
    params = config.copy_arrays(
        {"a": ONES, "b": ONES, "frozen": ONES, "count": np.arange(3, dtype="i")}
    )
    grads = config.copy_arrays({"a": ONES, "b": ONES})
    assert snapshot_bytes(optimizer.evaluation_parameters(params)) == snapshot_bytes(params)
    functional, state = optimizer.apply(grads, params, optimizer.init_state(params))
    optimizer.update(params, grads)
    before = snapshot_bytes([params, optimizer.state])
    actual = optimizer.evaluation_parameters(params)
    assert snapshot_bytes([params, optimizer.state]) == before
    assert snapshot_bytes(actual) == snapshot_bytes({**params, "a": ONES / 2, "b": ONES / 2})
    assert snapshot_bytes(
        optimizer.evaluation_parameters({**params, **functional}, state)
    ) == snapshot_bytes(actual)


@parametrize_libraries
@pytest.mark.parametrize("gradient_name", ["a", "b"])
def test_tied_parameters_share_result_if_one_has_no_gradient(config, gradient_name):
    params, grads = config.copy_arrays(
        [{"a": ONES, "b": ONES}, {"a": None, "b": None, gradient_name: ONES}]
    )
    optimizer = std.sgd(0.5, tied=[("a", "b")])
    result = optimizer.apply_gradients(grads, params)
    optimizer.update(params, grads)
    assert (
        snapshot_bytes(result)
        == snapshot_bytes(params)
        == snapshot_bytes({"a": ONES / 2, "b": ONES / 2})
    )


def test_random_numbers_depend_on_seed_name_and_step_on_every_backend():
    def collect_samples(config, **options):
        step = config.make_step_function(RULES.noisy(backend=config.backend, **options))
        tree = {"a": ONES, "b": ONES}
        return [x.tobytes() for _ in range(2) for x in step(tree, tree).values()]

    first = collect_samples(CONFIGS[0], seed=0)
    assert (
        len(
            {
                *first,
                *collect_samples(CONFIGS[0], seed=1),
                *collect_samples(CONFIGS[0], seed=-(2**70)),
            }
        )
        == 12
    )
    assert all(collect_samples(config, seed=0) == first for config in CONFIGS)


@parametrize_backends
def test_standalone_transform_does_not_modify_arguments(config):
    momentum = std.momentum(beta=0.5, backend=config.backend)
    grads = config.copy_arrays({"w": ONES, "u": None})
    _, state = momentum.transform(grads, state=None)
    before = snapshot_bytes([grads, state])
    output, next_state = momentum.transform(grads, state)
    assert snapshot_bytes([grads, state]) == before
    assert output["u"] is None and type(output["w"]) is type(grads["w"])
    assert_allclose(output["w"], 1.5)
    assert_allclose(momentum.transform(grads, next_state)[0]["w"], 1.75)


@parametrize_libraries
def test_transform_reads_parameters(config):
    decay, ones = std.add_weight_decay(0.5), config.copy_arrays(ONES)
    assert_allclose(decay.transform(ones, params=4 * ones)[0], 3)
    with assert_rejected("params="):
        decay.transform(ones)
    with assert_rejected("`momentum`"):
        decay.transform(ones, std.momentum().transform(ones)[1], params=ones)


@pytest.mark.parametrize("rule", [std.momentum(), std.sgd()], ids=["transform", "optimizer"])
def test_unknown_attribute_assignment_is_rejected(rule):
    with assert_rejected("`betta`"):
        rule.betta = 0.5

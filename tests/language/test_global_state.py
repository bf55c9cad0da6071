"""`global state` has one value, whichever parameters take part in a step."""

import io

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl.runtime.engine import Engine
from tests.language.helpers import NUMPY_CONFIG, VECTOR_AND_MATRIX, run_rule
from tests.support.backend_configs import CONFIGS, BackendConfig, make_config_mark
from tests.support.programs import build_optimizer

COUNTER = "global state t = start\nt += rate\nparam = 100 * global_step + t"
TENSOR = "global state h = 0 * eye(2)\nh = h + global_step * eye(2)\nparam = sum(h)"
# `b` joins late and `a` pauses. Each run of four equal steps reaches the fast path.
SCHEDULE = [*["a"] * 2, "ab", *["b"] * 4, "ab", "a", *["ab"] * 4]


def run_schedule(optimizer, config, schedule=SCHEDULE):
    """Return, for each step, the distinct values of the parameters that it has updated."""
    step, values = config.make_step_function(optimizer), []
    params = {"a": np.zeros(2, np.float32), "b": np.zeros((2, 3), np.float32)}
    for names in schedule:
        params = step(params, {name: np.ones_like(params[name]) for name in names})
        values.append({float(x) for name in names for x in params[name].flat})
    return values


@make_config_mark(CONFIGS)
def test_scalar_is_shared_with_late_and_paused_parameters(config):
    optimizer = build_optimizer(COUNTER, "start = 0, rate = 1", backend=config.backend)
    optimizer.start = 7
    assert run_schedule(optimizer, config) == [{7 + 101 * n} for n in range(1, 14)]


@make_config_mark([NUMPY_CONFIG, BackendConfig("native", "mlx"), CONFIGS[-1]])
def test_tensor_is_shared_with_late_and_paused_parameters(config):
    optimizer = build_optimizer(TENSOR, "", backend=config.backend)
    assert run_schedule(optimizer, config) == [{n * (n + 1)} for n in range(1, 14)]


def test_functional_state_and_checkpoint_keep_the_value():
    optimizer, params = build_optimizer(TENSOR, "", backend="numpy"), VECTOR_AND_MATRIX
    state = optimizer.init_state(params)
    for _ in range(2):
        _, state = optimizer.apply({"w": params["w"]}, params, state)
    optimizer.state = state
    resumed = build_optimizer(TENSOR, "", backend="numpy")
    resumed.load_state_dict(optimizer.state_dict())
    params = params | {"late": np.zeros(1, np.float32)}
    results = resumed.apply_gradients({"b": params["b"], "late": params["late"]}, params)
    assert results["b"][0] == results["late"][0] == 12


def test_state_advances_for_a_branch_that_does_not_read_it():
    body = "global state t = 0\nt += 1\nif ndim == 2:\n    param = t"
    values = run_schedule(build_optimizer(body, "", backend="numpy"), NUMPY_CONFIG, "aab")
    assert values == [{0}, {0}, {3}]


def test_call_in_a_compile_time_branch_counts_the_updates_that_reach_it():
    helpers = "optimizer counted(start):\n    global state t = start\n    t += 1\n    param = t"
    optimizer = build_optimizer("if ndim == 2:\n    counted(x)", "x = 0", helpers, backend="numpy")
    optimizer.x = 10
    assert run_schedule(optimizer, NUMPY_CONFIG, ["a", "b", "a", "ab"])[1::2] == [{11}, {0, 12}]


def test_call_under_a_per_parameter_condition_runs_if_any_parameter_reaches_it():
    helpers = (
        "optimizer counted():\n    global state t = 0\n    t += 1\n    param = 10 * global_step + t"
    )
    body = "if step == 2 * ndim:\n    counted()"
    values = run_rule(body, helpers, steps=4, params=VECTOR_AND_MATRIX)
    assert values == [0, 0, 11, 0, 11, 0, 11, 22]


def test_ring_buffer_under_a_per_parameter_condition_is_shared():
    helpers = (
        "optimizer recorded():\n    global state history = full(0, 2)\n    global state t = 0\n"
        "    t += 1\n    history[t % 2] = t\n    param = 10 * history[t % 2] + sum(history)"
    )
    body = "if step == 2 * ndim:\n    recorded()"
    values = run_rule(body, helpers, steps=4, params=VECTOR_AND_MATRIX)
    assert values == [0, 0, 11, 0, 11, 0, 11, 23]


def test_global_mean_and_minimum():
    params = {"b": np.float32([1, 2]), "w": np.float32([[3, 4], [5, 15]])}
    assert run_rule("param = global_mean(param)", params=params) == [5, 5]
    assert run_rule("param = global_mean(ndim)", params=params) == [1.5, 1.5]
    assert run_rule("param = global_min(param)", params=params) == [1, 1]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("t = sum(grad)", "computed from `grad`"),
        ("t = step", "computed from `step`"),
        ("t = size", "computed from the parameter's shape"),
        ("t = ndim", "parameter attribute `ndim`"),
        ("t = sum(normal())", "a random sample"),
        ("state s = 0\ns += 1\nt = s", "per-parameter state `s`"),
        ("global state u = norm(param)", "`u` cannot be computed from `param`"),
        ("if ndim == 2:\n    t = 1", "under a condition on the parameter attribute `ndim`"),
        ("if step > 2:\n    t = 1", "under a condition on `step`"),
        ("if norm(grad) > 2:\n    return\nt = 1", "under a condition on `grad`"),
    ],
)
def test_per_parameter_source_is_rejected(statement, expected):
    with pytest.raises(optdsl.Error, match=f"(?s)E208.*{expected}"):
        build_optimizer(f"global state t = 0\n{statement}\nparam = t", "")


def test_assignments_that_differ_between_branches_are_rejected():
    body = "global state t = 0\nt += 1 if ndim == 2 else 2\nparam = t"
    with pytest.raises(optdsl.Error, match="compute it differently"):
        run_rule(body, params=VECTOR_AND_MATRIX)


def test_groups_must_agree_on_an_argument_that_feeds_the_state():
    def build_with_group(rate):
        groups = {"b": {"rate": rate}}
        return build_optimizer(COUNTER, "start = 0, rate = 1", backend="numpy", param_groups=groups)

    with pytest.raises(optdsl.Error, match=r"`rate`, which is 1.0 for .*`a` and 2.0 for"):
        run_schedule(build_with_group(2), NUMPY_CONFIG, ["ab"])
    optimizer = build_with_group(1)
    assert run_schedule(optimizer, NUMPY_CONFIG, ["ab"]) == [{101}]
    with pytest.raises(optdsl.Error, match="depends on `rate`"):
        optimizer.rate = 3
    assert run_schedule(optimizer, NUMPY_CONFIG, ["ab"]) == [{202}]


def test_require_cannot_read_global_step():
    with pytest.raises(optdsl.Error, match="`require` cannot read `global_step`"):
        build_optimizer("require global_step > 1\nparam = 0", "")


def test_tensor_is_not_quantized():
    body = "global state h = 0 * eye(1)\nh += 1.001\nparam = h"
    optimizer, param = (
        build_optimizer(body, "", backend="numpy", state_dtype="int8"),
        np.zeros((1, 1)),
    )
    optimizer.update(param, param)
    assert optimizer.state_dict()[":(global)/h"] == 1.001


def test_shapeless_step_updates_omitted_parameters():
    optimizer = build_optimizer(COUNTER, "start = 0, rate = 1")
    params = {"a": mx.zeros(2), "b": mx.zeros(2)}
    optimizer.init(params)
    step = mx.compile(
        lambda x: optimizer.apply_gradients({"a": x}, {"a": x}),
        inputs=optimizer.state,
        outputs=optimizer.state,
        shapeless=True,
    )
    assert [step(params["a"])["a"][0].item() for _ in range(3)] == [101, 202, 303]
    assert optimizer.apply_gradients({"b": params["b"]}, params)["b"][0] == 404


def test_fast_path_updates_omitted_parameters(monkeypatch):
    optimizer = build_optimizer(COUNTER, "start = 0, rate = 1", backend="native")
    params = {"a": np.zeros(2, np.float32), "b": np.zeros(2, np.float32)}
    optimizer.init(params)
    for count in range(1, 6):
        if count == 4:
            monkeypatch.setattr(Engine, "run_step", None)
        optimizer.update(params, {"a": np.ones(2, np.float32)})
    assert optimizer.state_dict()["b@(global)/t"] == 5


def test_eager_mlx_step_skips_a_branch_on_a_global_state():
    body = "global state t = 0\nt += 1\nif t == 3:\n    param = tanh(grad)"
    optimizer, has_branch = build_optimizer(body, "", backend="mlx"), []
    for _ in range(4):
        graph = io.StringIO()
        mx.export_to_dot(graph, optimizer.apply_gradients(mx.ones(2), mx.ones(2)))
        has_branch.append("Tanh" in graph.getvalue())
    assert has_branch == [False, False, True, False]

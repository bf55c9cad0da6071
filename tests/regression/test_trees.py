"""Frozen parameters, tied parameters and tree structures."""

import numpy as np
import pytest

from optdsl import std
from tests.support.assertions import (
    assert_allclose,
    assert_rejected,
    make_float32,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.backend_configs import parametrize_configs
from tests.support.training_run import TrainingRun

ONES = make_float32(1, 1)


@parametrize_configs
def test_parameter_added_later_starts_at_step_zero(config):
    run = TrainingRun(
        config, std.adamw, {"early": 0 * ONES, "added later": 0 * ONES}, 0.1, weight_decay=0
    )
    before = run({"early": ONES}, 1000)["early"]
    actual = run(1)
    assert_allclose(actual["added later"], -0.1)
    assert_allclose(actual["early"] - before, -0.1, 1e-3)


@parametrize_configs
@pytest.mark.parametrize("absent", [{}, {"b": None}])
def test_missing_gradient_differs_from_zero_gradient(config, absent, tmp_path):
    run = TrainingRun(config, std.adamw, {"a": ONES, "b": ONES}, 0.1)
    before = run(1)["b"]
    assert snapshot_bytes(run({"a": ONES, **absent}, 3)["b"]) == snapshot_bytes(before)
    run.optimizer.save_state(tmp_path / "state.safetensors")
    run = TrainingRun(config, std.adamw, run.params, 0.1)
    run.optimizer.load_state(tmp_path / "state.safetensors")
    run({"a": ONES, **absent})
    assert_allclose(run(-2)["b"], run_reference_adamw(1, [1, -2], 0.1))


@parametrize_configs
def test_tied_parameters_take_one_summed_step(config):
    run = TrainingRun(config, std.sgd, {"a": ONES, "b": ONES}, 0.1, tied=[("a", "b")])
    assert_allclose(list(run({"a": 2 * ONES, "b": 3 * ONES}).values()), 0.5)


@parametrize_configs
@pytest.mark.parametrize(
    "make_tree",
    [
        lambda x: x,
        lambda x: [x, x],
        lambda x: {"layers": [{}, {"w": x}, []], "empty": {}},
        lambda x: dict.fromkeys(["step", "learning_rate", "parameters", "a.w", "0", ""], x),
        lambda x: {},
    ],
    ids=["bare", "list", "weightless", "names", "empty"],
)
def test_any_tree_structure_is_accepted(config, make_tree):
    run = TrainingRun(config, std.sgd, make_tree(ONES), 0.25)
    assert snapshot_bytes([run(1, 2)]) == snapshot_bytes([make_tree(ONES / 2)])


@parametrize_configs
@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_scalar_and_empty_parameters_keep_their_shape(config, name):
    shapes = [(), (0,), (0, 3), (3, 0)]
    actual = TrainingRun(
        config, std[name], [np.ones(shape, "f") for shape in shapes], 0.1, weight_decay=0
    )(1)
    assert [x.shape for x in actual] == shapes
    assert_allclose(actual[0], 0.9)


@parametrize_configs
def test_gradient_is_not_broadcast(config):
    with assert_rejected(r"`w`.*\(3, 1\).*\(3,\)"):
        TrainingRun(config, std.sgd, {"w": make_float32(1, 1, 1)})({"w": np.ones((3, 1), "f")})


@parametrize_configs
def test_gradient_is_not_modified(config):
    run = TrainingRun(config, std.sgd, [ONES], 1, weight_decay=0.5)
    assert_allclose(run(1)[0], -0.5)
    assert_allclose(run.grads[0], 1, 0, 0)


@parametrize_configs
@pytest.mark.parametrize("dtype", ["complex64", "int32", "uint32"])
def test_complex_and_integer_parameters_are_rejected_only_with_gradient(config, dtype):
    params = {"w": ONES, "non_float": np.ones(2, dtype)}
    with assert_rejected(f"`non_float`.*{dtype}"):
        TrainingRun(config, std.sgd, params)(1)
    assert snapshot_bytes(TrainingRun(config, std.sgd, params, 0.5)({"w": ONES})) == snapshot_bytes(
        {**params, "w": ONES / 2}
    )

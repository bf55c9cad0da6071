"""Settings stay consistent across a rollback, a restart and several functional states."""

import copy
import pickle

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map

import optdsl
from optdsl import std
from optdsl.runtime import engine
from optdsl.runtime.specializer import Specializer
from tests.runtime.state.scenarios import transfer_by_state_dict
from tests.runtime.state.test_run_settings import (
    LOCAL_RULES,
    ONES,
    ZEROS,
    compute_step_size,
    create_sgd,
    sample_values,
)
from tests.runtime.test_compiled import CompiledLoop
from tests.support.assertions import assert_allclose


def test_functional_restart_adopts_assignments_once(monkeypatch):
    source = std.clipped(create_sgd(1), 100)
    source.lr = 4
    state = source.apply(ONES, ZEROS, source.init_state(ZEROS))[1]
    target = std.clipped(inner := create_sgd(1), 100)
    state = target.apply(ONES, ZEROS, state)[1]
    with monkeypatch.context() as patch:
        patch.delattr(Specializer, "set_hyperparameters")
        state = target.apply(ONES, ZEROS, state)[1]
    assert target.learning_rate == 4
    inner.learning_rate *= 0.5
    assert target.apply(ONES, ZEROS, state)[0]["w"][0] == -2


@pytest.mark.parametrize("has_own_run", [False, True])
def test_functional_states_keep_their_own_assignments(has_own_run):
    source, target = create_sgd(1), create_sgd(1)
    states = {1: source.init_state(ZEROS)}
    for rate in (2, 3):
        source.lr = rate
        states[rate] = source.init_state(ZEROS)
    if has_own_run:
        compute_step_size(target)
    for rate in (2, 3, 1, 2):
        assert target.apply(ONES, ZEROS, states[rate])[0]["w"][0] == -rate
    assert target.lr == (1 if has_own_run else 2)


@pytest.mark.parametrize("copy_state", [dict, copy.deepcopy])
def test_tree_map_pairs_states_with_different_assignments(copy_state):
    optimizer = create_sgd(1)
    state = optimizer.init_state(ZEROS)
    for rate in (2, 3, 4):
        optimizer.lr = rate
        new_state = optimizer.apply(ONES, ZEROS, state)[1]
        tree_map(np.maximum, state, new_state)
        state = copy_state(tree_map(np.minimum, new_state, state))
    assert state["step"] == 0
    assert create_sgd(1).apply(ONES, ZEROS, state)[0]["w"][0] == -4


def test_compiled_apply_distinguishes_states_with_different_assignments():
    source, apply, ones = std.sgd(1), mx.compile(std.sgd(1).apply), mx.ones(3)
    state = source.init_state(ones)
    for rate in (2, 3):
        source.lr = rate
        state = source.apply(ones, ones, state)[1]
        result, new_state = apply(ones, ones, state)
        assert result[0].item() == 1 - rate
        tree_map(mx.maximum, new_state, state)


@pytest.mark.parametrize("copy_optimizers", [tuple, lambda x: pickle.loads(pickle.dumps(x))])
def test_rollback_undoes_only_assignments_after_first_update(copy_optimizers):
    def create_optimizers():
        inner = create_sgd(1, param_groups={"w": {}})
        return inner, std.clipped(inner, 100)

    (_, source), (inner, target) = create_optimizers(), create_optimizers()
    compute_step_size(source)
    inner.lr = 2
    compute_step_size(target)
    inner.lr, target.maximize, target.param_groups["w"]["lr"] = 3, True, 4
    later = target.state_dict()
    inner, target = copy_optimizers((inner, target))
    for flat, step_size, rate in [(source.state_dict(), 2, 2), (later, -4, 3)] * 2:
        target.load_state_dict(flat)
        assert (compute_step_size(target), inner.lr) == (step_size, rate)


def test_compiled_step_follows_rollback():
    loop = CompiledLoop(optimizer := std.sgd(1))
    loop()
    saved = optimizer.state_dict()
    optimizer.lr = 10
    loop()
    optimizer.load_state_dict(saved)
    assert_allclose(loop(), -12)


def test_replaced_function_does_not_prevent_pickling():
    compute_step_size(optimizer := create_sgd(lambda step: 1.0))
    optimizer.lr = 2
    assert compute_step_size(pickle.loads(pickle.dumps(optimizer))) == 2


@pytest.mark.parametrize(
    "create_schedule",
    [
        lambda rate: optim.linear_schedule(rate, 0, 4),
        lambda rate: lambda step: rate * [1, 0.75, 0.5][step],
    ],
)
def test_schedule_is_identified_by_its_values(create_schedule):
    source, constructed, assigned = create_sgd(), create_sgd(create_schedule(4)), create_sgd()
    for _ in range(2):
        source.lr = create_schedule(4)
        compute_step_size(source)
    assigned.lr = create_schedule(4)
    for target in (constructed, assigned):
        assert compute_step_size(transfer_by_state_dict(source, target, None)) == 2
    copied = copy.deepcopy(source)
    copied.lr = create_schedule(5)
    for target in (create_sgd(create_schedule(5)), copied):
        with pytest.raises(optdsl.Error, match="assign `lr` again"):
            compute_step_size(transfer_by_state_dict(source, target, None))


def test_each_new_state_draws_a_seed():
    samples = []
    for _ in range(2):
        optimizer, transform = LOCAL_RULES.jitter(backend="numpy"), std.add_noise(backend="numpy")
        mx.random.seed(0)
        results = [optimizer.apply(ZEROS, ZEROS, optimizer.init_state(ZEROS)) for _ in range(2)]
        results += [transform.transform(ZEROS) for _ in range(2)]
        samples.append([sample_values(optimizer), *(tree["w"].tolist() for tree, _ in results)])
    assert samples[0] == samples[1]
    assert len(set(map(tuple, samples[0]))) == 5


def test_alternating_seeds_reuse_their_executables(monkeypatch):
    optimizer = LOCAL_RULES.jitter(backend="numpy")
    states = [optimizer.init_state(ZEROS) for _ in range(2)]
    expected = [optimizer.apply(ZEROS, ZEROS, state)[0]["w"].tolist() for state in states]
    monkeypatch.delattr(engine, "Executable")
    assert [optimizer.apply(ZEROS, ZEROS, state)[0]["w"].tolist() for state in states] == expected


def test_state_created_in_trace_does_not_advance_captured_generator():
    optimizer = LOCAL_RULES.jitter()
    mx.random.seed(0)
    mx.compile(optimizer.init_state, inputs=mx.random.state, outputs=mx.random.state)(mx.ones(3))
    assert mx.random.state[0].tolist() == mx.random.key(0).tolist()


@pytest.mark.parametrize("has_own_run", [False, True])
def test_update_of_state_dict_in_place_loads_assignments(has_own_run):
    source, target = create_sgd(1), create_sgd(1)
    compute_step_size(source)
    source.lr = 2
    if has_own_run:
        compute_step_size(target)
    target.state.update(copy.deepcopy(source.state))
    assert (compute_step_size(target), target.lr) == (2, 2)


def test_default_that_groups_override_for_every_parameter_is_rejected():
    model = {"weight": np.ones(1), "bias": np.ones(1)}
    optimizer = create_sgd(1, param_groups={"*bias": {"lr": 2}, "*weight": {}})
    optimizer.apply_gradients(model, model)
    optimizer.lr = 3
    optimizer.param_groups["*weight"]["lr"] = 4
    with pytest.raises(optdsl.Error, match=r"`lr` = 0\.0 has no effect.*every parameter"):
        optimizer.lr = 0
    assert optimizer.lr == 3

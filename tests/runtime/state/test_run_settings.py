"""A state carries the arguments that its run assigned, and the seed that its run drew."""

import pickle
from unittest.mock import create_autospec

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.runtime.distributed import collectives
from optdsl.runtime.seeds import choose_seed
from optdsl.runtime.settings.options import Options
from tests.runtime.state.scenarios import (
    ALL_TRANSFERS,
    LOADING_TRANSFERS,
    RULES,
    make_tree,
    snapshot_arrays,
    transfer_by_state_dict,
)
from tests.runtime.state.test_invalid_state import assert_action_rejected
from tests.runtime.test_compiled import CompiledLoop
from tests.support.assertions import assert_allclose

pytestmark = pytest.mark.filterwarnings("error::optdsl.OptdslWarning")
parametrize_all_transfers = pytest.mark.parametrize("transfer", ALL_TRANSFERS)
ONES = {"w": np.ones(3, np.float32)}
ZEROS = {"w": np.zeros(3, np.float32)}
LOCAL_RULES = optdsl.loads("""
schedule halved(t, initial = 1):
    return initial / 2

optimizer jitter(scale = 1):
    param += scale * uniform()

optimizer optional_noise(noise = false):
    param -= 0.01 * grad
    if noise:
        param += normal()
""")


def create_sgd(*arguments, **keywords):
    return std.sgd(*arguments, backend="numpy", **keywords)


def compute_step_size(optimizer):
    return -float(optimizer.apply_gradients(ONES, ZEROS)["w"][0])


@parametrize_all_transfers
@pytest.mark.parametrize("step_count", [0, 1])
def test_assignments_in_groups_and_wrapped_optimizers_are_restored(transfer, step_count, tmp_path):
    def create_optimizers():
        inner = create_sgd(0.1, param_groups={"*.b": {}})
        return inner, std.clipped(std.clipped(inner, 100), 100)

    params = {"w": np.zeros(1), "a": {"b": np.zeros(1)}}
    grads = {"w": np.ones(1), "a": {"b": np.ones(1)}}
    (inner, source), (target_inner, target) = create_optimizers(), create_optimizers()
    for _ in range(step_count):
        source.apply_gradients(grads, params)
    inner.learning_rate, source.maximize, source.max_norm = 1 / 3, True, np.inf
    source.param_groups["*.b"]["lr"] = 2
    target = transfer(source, target, tmp_path)
    result = target.apply_gradients(grads, params)
    assert_allclose([result["w"][0], result["a"]["b"][0]], [1 / 3, 2])
    assert (target.lr, target.max_norm, target.maximize) == (1 / 3, np.inf, True)
    assert transfer not in LOADING_TRANSFERS or target_inner.lr == 1 / 3


def test_pickled_wrapper_follows_its_pickled_inner_optimizer():
    wrapper = std.clipped(inner := create_sgd(0.1), 100)
    inner, wrapper = pickle.loads(pickle.dumps((inner, wrapper)))
    inner.learning_rate = 2
    assert compute_step_size(wrapper) == 2


def test_constructor_arguments_are_not_restored():
    source = create_sgd(0.1)
    source.maximize = True
    assert compute_step_size(transfer_by_state_dict(source, create_sgd(2), None)) == -2


def test_assignment_that_adds_state_is_restored():
    source, target = create_sgd(1), create_sgd(1)
    source.momentum = 0.5
    assert compute_step_size(source) == compute_step_size(target) == 1
    assert compute_step_size(transfer_by_state_dict(source, target, None)) == 1.5


def test_assignment_in_missing_group_is_rejected():
    source, target = create_sgd(param_groups={"w": {}}), create_sgd()
    source.param_groups["w"]["lr"] = 1
    assert_action_rejected(target, "group `w`", lambda: target.load_state_dict(source.state_dict()))


@pytest.mark.parametrize("settings", ["{", '{"seed":"a"}', '{"arguments":[[null,"lr",{}]]}'])
def test_malformed_settings_are_rejected(settings):
    optimizer = create_sgd()
    flat = optimizer.state_dict() | {"rule": np.frombuffer(f"sgd{settings}".encode(), np.uint8)}
    assert_action_rejected(optimizer, "expected a", lambda: optimizer.load_state_dict(flat))


@pytest.mark.parametrize("transfer", LOADING_TRANSFERS)
def test_compiled_step_uses_loaded_assignments(transfer, tmp_path):
    source, target = CompiledLoop(std.sgd(0.1)), CompiledLoop(std.sgd(0.1))
    source(2), target(2)
    trace_count = source.trace_count
    for rate in (1, 2, 3):
        source.optimizer.learning_rate = rate
        source()
    assert source.trace_count == trace_count
    transfer(source.optimizer, target.optimizer, tmp_path)
    assert_allclose(target(), -3.2)


@parametrize_all_transfers
def test_assigned_standard_schedule_is_restored(transfer, tmp_path):
    source = create_sgd(0.1)
    source.lr = optdsl.join_schedules([4, std.linear(3, 1, 2)], [1])
    assert compute_step_size(source) == 4
    target = transfer(source, create_sgd(0.1), tmp_path)
    assert [compute_step_size(target) for _ in range(3)] == [3, 2, 1]


@pytest.mark.parametrize("schedule", [lambda step: 2.0, LOCAL_RULES.halved(4)])
def test_assigned_custom_schedule_must_be_assigned_again(schedule):
    source, early, late = create_sgd(0.1), create_sgd(0.1), create_sgd(lambda step: 5.0)
    source.lr = early.lr = schedule
    for target in (early, late):
        target.load_state_dict(source.state_dict())
    assert_action_rejected(late, "assign `lr` again", lambda: compute_step_size(late))
    late.lr = schedule
    assert compute_step_size(early) == compute_step_size(late) == 2


def test_later_function_with_equal_name_is_not_confused():
    source, target = create_sgd(), create_sgd()
    source.lr = target.lr = lambda step: 1.0
    source.lr = lambda step: 2.0
    target.load_state_dict(source.state_dict())
    with pytest.raises(optdsl.Error, match="assign `lr` again"):
        compute_step_size(target)


def test_functional_state_carries_assignments():
    source, target = create_sgd(0.1), create_sgd(0.1)
    state = source.init_state(ZEROS)
    source.lr = 2
    _, state = source.apply(ONES, ZEROS, state)
    for _ in range(2):
        result, state = target.apply(ONES, ZEROS, state)
        assert (result["w"][0], target.lr) == (-2, 2)
    target.lr = 3
    assert target.apply(ONES, ZEROS, state)[0]["w"][0] == -3


def sample_values(optimizer):
    return optimizer.apply_gradients(ZEROS, ZEROS)["w"].tolist()


def sample_noise(transform):
    return transform.transform(ZEROS)[0]["w"].tolist()


@pytest.mark.parametrize(
    "sample",
    [
        lambda: sample_values(std.sgld(backend="numpy")),
        lambda: sample_values(std.ema(LOCAL_RULES.jitter(backend="numpy"))),
        lambda: sample_noise(std.add_noise(backend="numpy")),
    ],
)
def test_default_seed_follows_mlx_generator(sample):
    samples = []
    for seed in (1, 2, 1):
        mx.random.seed(seed)
        samples.append([sample(), sample()])
    assert samples[0] == samples[2]
    assert len({tuple(values) for pair in samples[:2] for values in pair}) == 4


def test_rounding_alone_neither_reads_nor_advances_mlx_generator():
    results, params = [], make_tree(0, "ab", np.float16)
    for seed in (1, 2):
        mx.random.seed(seed)
        results.append(snapshot_arrays(create_sgd(0.01).apply_gradients(params, params)))
        assert mx.random.state[0].tolist() == mx.random.key(seed).tolist()
    assert results[0] == results[1]


def test_rounding_ignores_drawn_seed_while_no_branch_samples():
    params = make_tree(0, "abcdef", np.float16)
    replicas = [LOCAL_RULES.optional_noise(backend="numpy") for _ in range(2)]
    for noise in (False, True):
        results = []
        for optimizer in replicas:
            optimizer.noise = noise
            results.append(snapshot_arrays(optimizer.apply_gradients(params, params)))
        assert (results[0] != results[1]) == noise


def test_compiled_step_with_captured_generator_resumes_samples():
    def compile_step(optimizer):
        state = [optimizer.state, mx.random.state]
        step = mx.compile(optimizer.apply_gradients, inputs=state, outputs=state)
        return lambda: step(mx.zeros(3), mx.zeros(3)).tolist()

    source, target = LOCAL_RULES.jitter(), LOCAL_RULES.jitter()
    run_source, run_target = compile_step(source), compile_step(target)
    assert all(run_source() != run_target() for _ in range(2))
    target.state = source.state
    assert run_source() == run_target()


def test_sharded_rank_takes_seed_of_rank_0(monkeypatch):
    communicator_class = create_autospec(collectives.Communicator)
    communicator_class.return_value.all_gather_bytes.side_effect = lambda own: [bytes([7]), own]
    monkeypatch.setattr(collectives, "Communicator", communicator_class)
    assert choose_seed(LOCAL_RULES.jitter().hyperparameters, Options(shard=object())) == 7


def test_functional_states_resume_samples():
    source, target = (LOCAL_RULES.jitter(backend="numpy") for _ in range(2))
    state = source.init_state(ZEROS)
    first, second = (std.add_noise(backend="numpy") for _ in range(2))
    _, noise_state = first.transform(ZEROS)
    results = [
        snapshot_arrays(
            {
                "optimizer": optimizer.apply(ZEROS, ZEROS, state)[0]["w"],
                "transform": transform.transform(ZEROS, noise_state)[0]["w"],
            }
        )
        for optimizer, transform in [(source, first), (target, second)]
    ]
    assert results[0] == results[1]


def test_format_1_means_seed_0_and_seed_option_takes_precedence():
    reference = LOCAL_RULES.jitter(backend="numpy", seed=0)
    sample_values(reference)
    flat = reference.state_dict()
    del flat["checksums"]
    flat |= {"format": np.int32(1), "rule": np.frombuffer(b"jitter", np.uint8)}
    unseeded, seeded = (LOCAL_RULES.jitter(backend="numpy", seed=seed) for seed in (None, 1))
    for optimizer in (unseeded, seeded):
        optimizer.load_state_dict(flat)
    assert sample_values(unseeded) == sample_values(reference) != sample_values(seeded)


def test_reset_draws_new_seed_and_keeps_assignments():
    optimizer = LOCAL_RULES.jitter(backend="numpy")
    optimizer.scale = -1
    first = sample_values(optimizer)
    optimizer.state = {}
    resumed = transfer_by_state_dict(optimizer, LOCAL_RULES.jitter(backend="numpy"), None)
    assert first != sample_values(optimizer) == sample_values(resumed)
    assert resumed.scale == -1


def test_trace_shows_samples_and_functions_of_the_run():
    mx.random.seed(0)
    optimizer = LOCAL_RULES.jitter(backend="numpy")
    optimizer.scale = lambda step: 2.0
    params = {"w": np.zeros(1, np.float32)}
    text = str(optdsl.trace(optimizer, params, params, steps=1))
    assert text == str(optdsl.trace(optimizer, params, params, steps=1))
    optimizer.update(params, {"w": np.zeros(1, np.float32)})
    assert f"{params['w'][0]:.4f}"[:4] in text


@pytest.mark.parametrize("to_array", [np.array, mx.array])
def test_calling_step_names_update(to_array):
    optimizer, params = RULES.stateless(), to_array(ONES["w"])
    for step_count in range(2):
        with pytest.raises(optdsl.Error, match=r"`update\(model, gradients\)`"):
            optimizer.step()
        restored = pickle.loads(pickle.dumps(optimizer.step))
        assert restored == step_count
        assert type(restored) in (np.ndarray, mx.array)
        assert not callable(optimizer.step + 1)
        optimizer.apply_gradients(params, params)

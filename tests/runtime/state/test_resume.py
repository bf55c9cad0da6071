"""A resumed run matches an uninterrupted run."""

from itertools import permutations

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import optdsl
from optdsl import std
from tests.runtime.state.scenarios import (
    ALL_TRANSFERS,
    LOADING_TRANSFERS,
    RULES,
    SPECIAL_NAMES,
    make_accumulating_optimizer,
    make_initial_parameters,
    make_tree,
    run_training,
    snapshot_arrays,
)
from tests.support.backend_configs import CONFIGS, BackendConfig, parametrize_configs, to_mlx

parametrize_all_transfers = pytest.mark.parametrize("transfer", ALL_TRANSFERS)
parametrize_loading_transfers = pytest.mark.parametrize("transfer", LOADING_TRANSFERS)
NUMPY_CONFIG, COMPILED_CONFIG = CONFIGS[0], CONFIGS[-1]
pytestmark = pytest.mark.filterwarnings("error")


@parametrize_configs
def test_resumed_run_is_bit_identical(config, tmp_path):
    """Covers a schedule, partial accumulation, bfloat16 rounding, frozen and added parameters."""
    uninterrupted = make_accumulating_optimizer(config.backend)
    step = config.make_step_function(uninterrupted)
    midpoint = run_training(step, make_initial_parameters(), range(5))
    resumed = {
        transfer: transfer(uninterrupted, make_accumulating_optimizer(config.backend), tmp_path)
        for transfer in ALL_TRANSFERS
    }
    rate, expected = float(uninterrupted.learning_rate), run_training(step, midpoint, range(5, 10))
    for transfer, optimizer in resumed.items():
        assert int(optimizer.step) == 5
        assert float(optimizer.learning_rate) == pytest.approx(rate)
        assert snapshot_arrays(
            run_training(config.make_step_function(optimizer), midpoint, range(5, 10))
        ) == snapshot_arrays(expected), transfer
        assert snapshot_arrays(optimizer.state_dict()) == snapshot_arrays(
            uninterrupted.state_dict()
        ), transfer


@parametrize_loading_transfers
def test_state_resumes_under_any_other_config(transfer, tmp_path):
    first = make_tree(100, ["w", "frozen", "late"])
    optimizers = {config: make_accumulating_optimizer(config.backend) for config in CONFIGS}
    midpoints = {
        config: run_training(config.make_step_function(optimizer), first, range(5))
        for config, optimizer in optimizers.items()
    }
    expected = run_training(
        NUMPY_CONFIG.make_step_function(make_accumulating_optimizer("numpy")), first, range(8)
    )
    for source, target in permutations(CONFIGS, 2):
        optimizer = transfer(
            optimizers[source], make_accumulating_optimizer(target.backend), tmp_path
        )
        assert snapshot_arrays(optimizer.state_dict()) == snapshot_arrays(
            optimizers[source].state_dict()
        )
        actual = run_training(target.make_step_function(optimizer), midpoints[source], range(5, 8))
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], 1e-5, 1e-6)


@parametrize_configs
@parametrize_loading_transfers
def test_loading_rewinds_running_optimizer(config, transfer, tmp_path):
    optimizer = make_accumulating_optimizer(config.backend)
    step = config.make_step_function(optimizer)
    midpoint = run_training(step, make_initial_parameters(), range(5))
    saved = transfer(optimizer, make_accumulating_optimizer(config.backend), tmp_path)
    expected = run_training(step, midpoint, range(5, 9))
    transfer(saved, optimizer, tmp_path)
    assert snapshot_arrays(run_training(step, midpoint, range(5, 9))) == snapshot_arrays(expected)


def test_compiled_step_follows_reset_and_numpy_state():
    ones = {"w": np.ones(3, np.float32)}
    source, optimizer = RULES.stateless(1.0), RULES.stateless(1.0)
    for _ in range(3):
        source.apply_gradients(ones, ones)
    step = COMPILED_CONFIG.make_step_function(optimizer)
    step(ones, ones)
    optimizer.state = {}
    optimizer.learning_rate = 0.5
    assert step(ones, ones)["w"][0] == 1 - 0.5
    optimizer.state = {}
    optimizer.load_state_dict(source.state_dict())
    assert step(ones, ones)["w"][0] == 1 - 0.5 / 4


@parametrize_all_transfers
@pytest.mark.parametrize("config", [NUMPY_CONFIG, BackendConfig("mlx", "mlx")], ids=str)
@pytest.mark.parametrize("rule", ["descend", "stateless"])
def test_special_parameter_names_round_trip(rule, config, transfer, tmp_path):
    source, target = (RULES[rule](0.1, backend=config.backend) for _ in range(2))
    step, params = config.make_step_function(source), make_tree(0, SPECIAL_NAMES)
    # Gives each parameter a different step count.
    for t in range(len(SPECIAL_NAMES)):
        params = step(params, make_tree(t, SPECIAL_NAMES[t:]))
    target = transfer(source, target, tmp_path)
    state_dict, grads = target.state_dict(), make_tree(20, SPECIAL_NAMES[::-1])
    assert [int(state_dict[f"{name}@step"]) for name in SPECIAL_NAMES] == [
        *range(1, len(SPECIAL_NAMES) + 1)
    ]
    assert snapshot_arrays(config.make_step_function(target)(params, grads)) == snapshot_arrays(
        step(params, grads)
    )


@parametrize_all_transfers
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("shape", [(), (0,), (2,)])
def test_bare_array_state_keeps_dtype(shape, dtype, transfer, tmp_path):
    source, param = RULES.descend(0.1, backend="numpy"), np.ones(shape, dtype)
    source.update(param, np.full(shape, 2.0**-24, dtype))
    if transfer.__name__ == "transfer_by_mlx" and dtype is np.float64:
        pytest.skip("MLX cannot save float64")
    target = transfer(source, RULES.descend(0.1, backend="numpy"), tmp_path)
    assert snapshot_arrays(target.state_dict()) == snapshot_arrays(source.state_dict())
    if param.size:
        np.testing.assert_allclose(target.state_dict()[":m"], 0.1 * 2.0**-24, 1e-6)


@parametrize_all_transfers
def test_empty_state_round_trips(transfer, tmp_path):
    target = transfer(RULES.stateless(), RULES.stateless(), tmp_path)
    assert target.apply_gradients(np.ones(1), np.ones(1)) == pytest.approx(0.9)


@parametrize_configs
def test_state_dict_is_copied_on_save_and_load(config):
    source = make_accumulating_optimizer(config.backend)
    target = make_accumulating_optimizer(config.backend)
    midpoint = run_training(config.make_step_function(source), make_initial_parameters(), range(3))
    before = snapshot_arrays(state_dict := source.state_dict())
    target.load_state_dict(state_dict)
    for optimizer in (source, target):
        run_training(config.make_step_function(optimizer), midpoint, range(3, 5))
    assert snapshot_arrays(state_dict) == before


def test_lazily_loaded_state_is_independent_of_file(tmp_path):
    path, source, target = tmp_path / "state.safetensors", std.adam(), std.adam()
    source.update(to_mlx(make_tree(0, "w")), to_mlx(make_tree(1, "w")))
    mx.save_safetensors(str(path), dict(tree_flatten(source.state)))
    target.state = tree_unflatten(list(mx.load(str(path)).items()))
    path.write_bytes(bytes(path.stat().st_size))
    assert snapshot_arrays(target.state_dict()) == snapshot_arrays(source.state_dict())


def test_module_state_resumes(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    source, target = RULES.descend(0.1), RULES.descend(0.1)
    source.update(model, grads := model.parameters())
    source.save_state(tmp_path / "state")
    target.load_state(tmp_path / "state")
    target.update(model, grads)
    assert int(target.state_dict()["layers.2.bias@step"]) == 2


def test_labels_and_random_numbers_ignore_comments_and_local_names():
    text = """
optimizer rule(lr = 0.1):
    fast = momentum(grad, 0.5)
    slow = momentum(grad, 0.9) if step > 1 else grad
    param -= lr * (fast + slow + uniform())
"""
    edited = "# A comment.\n\n" + text.replace("fast", "a").replace("slow", "b")
    edited = edited.replace(
        "    param", "    # Another.\n    alias = lr\n    lr = alias\n    param"
    )
    results = []
    for rule_source in (text, edited):
        optimizer = optdsl.loads(rule_source).rule(backend="numpy", seed=0)
        params = run_training(
            NUMPY_CONFIG.make_step_function(optimizer), make_initial_parameters(), range(3)
        )
        results.append(snapshot_arrays(params | optimizer.state_dict()))
    assert results[0] == results[1]
    assert {"w:momentum/velocity", "w:momentum#2/velocity"} < results[0].keys()

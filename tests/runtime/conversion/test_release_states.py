"""Every run that the release of format 1 saved continues as it did under that release."""

import functools
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from safetensors.numpy import load_file

from optdsl import std
from tests.runtime.conversion import release_scenarios as scenarios

FIXTURE_PATH = Path(__file__).parents[1] / "state" / "fixtures" / "format1" / "release.npz"
SGLD_SCENARIO = "sgld-arrays-mlx"
CONTINUED_STEPS = range(
    scenarios.SAVED_STEP_COUNT, scenarios.SAVED_STEP_COUNT + scenarios.CONTINUED_STEP_COUNT
)


@functools.cache
def load_fixture():
    with np.load(FIXTURE_PATH) as file:
        return dict(file)


def restore_run(scenario, directory):
    """Return the model with its saved weights, and the path of the saved state."""
    (path := directory / "state").write_bytes(load_fixture()[f"{scenario} file"].tobytes())
    model, values = scenarios.create_model(scenario), load_fixture()[f"{scenario} weights"][0]
    weights = scenarios.read_weights(model)
    offsets = np.cumsum([x.size for x in weights.values()])[:-1]
    for x, part in zip(weights.values(), np.split(values, offsets), strict=True):
        x[...] = part.reshape(x.shape)
    if type(model) is dict:
        return weights, path
    return model.load_weights([(name, mx.array(x)) for name, x in weights.items()]), path


def assert_continues(scenario, optimizer, model):
    weights = scenarios.run_steps(scenario, optimizer, model, CONTINUED_STEPS)
    actual = np.concatenate([x.ravel() for x in weights.values()])
    tolerance = 1e-9 if actual.dtype == np.float64 else 2e-6
    expected = load_fixture()[f"{scenario} weights"][1]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * name.endswith("-torch"))
        for name in scenarios.SCENARIOS
        if name != SGLD_SCENARIO
    ],
)
def test_saved_run_continues_without_warning(scenario, tmp_path):
    optimizer = scenarios.create_optimizer(scenario)
    model, path = restore_run(scenario, tmp_path)
    with warnings.catch_warnings(action="error"):
        optimizer.load_state(path)
    assert_continues(scenario, optimizer, model)


def test_saved_sgld_run_continues_with_its_seed_and_step(tmp_path):
    """That release's `normal()` gave other samples, so its continuation is not the reference."""
    optimizer = scenarios.create_optimizer(SGLD_SCENARIO)
    model, path = restore_run(SGLD_SCENARIO, tmp_path)
    with warnings.catch_warnings(action="error"):
        optimizer.load_state(path)
    actual = scenarios.run_steps(SGLD_SCENARIO, optimizer, model, CONTINUED_STEPS)
    # Format 1 has no seed, and its runs used 0.
    reference = std.sgld(seed=0, backend="numpy")
    earlier_steps = range(scenarios.SAVED_STEP_COUNT)
    scenarios.run_steps(SGLD_SCENARIO, reference, model, earlier_steps)
    model, _ = restore_run(SGLD_SCENARIO, tmp_path)
    expected = scenarios.run_steps(SGLD_SCENARIO, reference, model, CONTINUED_STEPS)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    "scenario", ["soap-arrays-jax", "adafactor-arrays-torch", "muon_adamw-modules-mlx"]
)
@pytest.mark.parametrize("is_tree", [False, True])
def test_facts_survive_another_save_and_an_initialized_optimizer(scenario, is_tree, tmp_path):
    first, second = (scenarios.create_optimizer(scenario) for _ in range(2))
    model, path = restore_run(scenario, tmp_path)
    first.load_state(path)
    second.init(model)
    if is_tree:
        second.state = tree_unflatten(tree_flatten(first.state))
    else:
        second.load_state_dict(first.state_dict())
    assert_continues(scenario, second, model)


@pytest.mark.parametrize(
    ("scenario", "create_optimizer"),
    [
        ("clipped-arrays-mlx", lambda: std.skip_nonfinite(std.clipped(std.adam(backend="numpy")))),
        ("skip_nonfinite-arrays-mlx", lambda: std.adam(backend="numpy")),
        ("prodigy-arrays-mlx", lambda: std.skip_nonfinite(std.prodigy(backend="numpy"))),
        ("soap-arrays-jax", lambda: std.clipped(std.soap(backend="numpy", layout="jax"), np.inf)),
        (
            "lookahead-arrays-mlx",
            lambda: std.skip_nonfinite(
                std.lookahead(std.clipped(std.adam(backend="numpy"), np.inf))
            ),
        ),
    ],
)
def test_saved_run_continues_with_other_wrappers(scenario, create_optimizer, tmp_path):
    model, path = restore_run(scenario, tmp_path)
    (optimizer := create_optimizer()).load_state_dict(load_file(path))
    assert_continues(scenario, optimizer, model)


def test_converted_run_continues_from_format_2(tmp_path):
    """The file is the result of loading this scenario into this optimizer, and saving it."""
    scenario = "soap-arrays-jax"
    optimizer = std.layerwise_decay(scenarios.create_optimizer(scenario), 1)
    optimizer.load_state(FIXTURE_PATH.parents[1] / "format2" / "converted.safetensors")
    assert_continues(scenario, optimizer, restore_run(scenario, tmp_path)[0])

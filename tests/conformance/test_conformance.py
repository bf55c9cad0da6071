"""Compares rules with the weights that PyTorch, optax and other implementations computed."""

import json
from pathlib import Path

import numpy as np
import pytest

import optdsl
from tests.support.backend_configs import CONFIGS, GPU, TORCH, BackendConfig, to_numpy

CONFORMANCE_DIRECTORY = Path(__file__).parent
CASES = json.loads((CONFORMANCE_DIRECTORY / "cases.json").read_text())
PROBLEM = json.loads((CONFORMANCE_DIRECTORY / "problem.json").read_text())

parametrize_cases = pytest.mark.parametrize(
    "case", CASES, ids=[f"{index}-{case['rule']}" for index, case in enumerate(CASES)]
)


def run_training(case, config, initial_params, curvature, targets):
    """Return the weights after each update, followed by the evaluation weights."""
    rule = optdsl.load(CONFORMANCE_DIRECTORY / "rules" / case["file"])[case["rule"]]
    optimizer = rule(**case["arguments"], backend=config.backend)
    step, params, history = config.make_step_function(optimizer), initial_params, []
    for step_index, target in enumerate(targets):
        grads = {name: np.array(curvature[name] * (params[name] - target[name])) for name in params}
        if case["poisoned"] and step_index in (0, 4, 5, 11):
            grads["b"][2] = np.inf if step_index == 4 else np.nan
        loss = sum(
            np.sum(curvature[name] * (params[name] - target[name]) ** 2) / 2 for name in params
        )
        params = step(params, grads, **dict.fromkeys(case["inputs"], loss))
        history.append(params)
    return [*history, to_numpy(optimizer.evaluation_parameters(config.copy_arrays(params)))]


def assert_matches_recorded(case, config, dtype, tolerance):
    def select_parameters(tree):
        return {name: np.array(tree[name], dtype) for name in case["parameters"]}

    targets = [select_parameters(target) for target in PROBLEM["targets"][:20]]
    history = run_training(
        case,
        config,
        select_parameters(PROBLEM["start"]),
        select_parameters(PROBLEM["curvature"]),
        targets,
    )
    expected = {int(step) - 1: weights for step, weights in case["expected"].items()}
    for index, weights in {**expected, 20: case["expected_evaluation"]}.items():
        for name, expected_weights in weights.items():
            assert history[index][name].dtype == dtype
            np.testing.assert_allclose(
                history[index][name], expected_weights, rtol=0, atol=tolerance
            )


@parametrize_cases
@pytest.mark.parametrize("config", [*CONFIGS, TORCH], ids=str)
def test_float32_matches_recorded_weights(case, config):
    assert_matches_recorded(case, config, np.float32, 1e-4)


@parametrize_cases
@pytest.mark.parametrize("config", [*CONFIGS[:2], TORCH], ids=str)
def test_float64_matches_recorded_weights(case, config):
    assert_matches_recorded(case, config, np.float64, 1e-9)


@parametrize_cases
@pytest.mark.parametrize("config", [BackendConfig("native", "numpy"), GPU], ids=str)
def test_large_odd_shapes_match_numpy_backend(case, config):
    shapes = {"b": (257,), "tall": (301, 131), "wide": (67, 259), "conv": (33, 3, 5, 7)}
    if case["rule"] != "shampoo":
        shapes |= {"long": (3, 16411), "vector": (40003,)}
    if case["rule"] == "muon":
        shapes = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    if case["rule"] == "shampoo":
        # Float32 cannot represent the small eigenvalues of a large Gram matrix of low rank.
        case = case | {"arguments": case["arguments"] | {"eps": 1.0}}
    random = np.random.default_rng(0)

    def make_random_tree(low, high):
        return {
            name: random.uniform(low, high, shape).astype(np.float32)
            for name, shape in shapes.items()
        }

    problem = (
        make_random_tree(-1, 1),
        make_random_tree(0.5, 2),
        [make_random_tree(2, 3) for _ in range(7)],
    )
    reference, actual = (
        run_training(case, run_config, *problem)
        for run_config in (BackendConfig("numpy", "numpy"), config)
    )
    for expected, weights in zip(reference[-2:], actual[-2:], strict=True):
        for name in shapes:
            np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=1e-4)

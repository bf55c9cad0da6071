"""The standard optimizers: comparisons with reference implementations, and edge cases."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import optdsl
from optdsl import std
from tests.library.cases.core import OPTIMIZERS, WRAPPERS
from tests.library.catalog import get_recorded_weights, get_representative_case
from tests.library.comparison import (
    build_case_optimizer,
    parametrize_cases,
    run_optimizer,
    select_inputs,
)
from tests.library.problem import compute_gradients
from tests.support.backend_configs import BackendConfig, parametrize_backends

REPRESENTATIVE_CASES = [*map(get_representative_case, sorted({case.rule for case in OPTIMIZERS}))]


def run_updates(optimizer, initial_value, *grads, **inputs):
    """Return the weights of one parameter after each of `grads`."""
    param, history = np.array(initial_value, np.float32), []
    for grad in grads:
        optimizer.update(param, np.full_like(param, grad), **inputs)
        history.append(param.copy())
    return np.array(history)


def apply_problem_update(optimizer, rule, params, t):
    """Apply update `t` of the quadratic problem to `params` in place."""
    grads, inputs = compute_gradients(params, t)
    optimizer.update(params, grads, **select_inputs(rule, inputs))


def get_tensor_state_shapes(optimizer, shape):
    run_updates(optimizer, np.ones(shape), 1)
    return [x.shape for key, x in optimizer.state_dict().items() if ":" in key]


@parametrize_cases([case for case in REPRESENTATIVE_CASES if case.rule in ("radam", "adopt")])
def test_step_conditions_under_mx_compile(case):
    # MLX builds kernels for each shape. These rules are elementwise, so the vector can run alone.
    config, vector_case = (
        BackendConfig("auto", "mlx", compiled=True),
        replace(case, parameter_names=("vector",)),
    )
    actual = run_optimizer(vector_case, build_case_optimizer(case), config, np.float32)
    expected = get_recorded_weights(case)[:, 1:6]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=case.float32_tolerance)


def test_state_labels_match_checkpoint_format(golden):
    lines = []
    for case in [*REPRESENTATIVE_CASES, *(case for case in WRAPPERS if len(case.wrappers) > 2)]:
        optimizer, params = build_case_optimizer(case, backend="numpy"), case.make_initial_params()
        apply_problem_update(optimizer, case.rule, params, 1)
        labels = set(re.findall(r"[:@](\S+)", " ".join(optimizer.state_dict())))
        lines.append(f"{optimizer.hyperparameters.name}: {' '.join(sorted(labels))}\n")
    golden("library/state_names.txt", "".join(sorted(lines)))


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize(
    ("name", "arguments", "setting", "last_change"),
    [
        ("sgd", {"momentum": 0.5}, "dampening", 0.5 * 1.5 + 0.5),
        ("adagrad", {"eps": 0}, "lr_decay", 1 / (1 + 2 * 0.5) / np.sqrt(3)),
    ],
)
def test_wrapped_call_counts_steps_while_argument_is_zero(
    name, arguments, setting, last_change, backend
):
    optimizer = std.accumulate(std[name](1, **arguments), k=2, backend=backend)
    params, grads = {"w": np.zeros(1)}, {"w": np.ones(1)}
    for _ in range(5):
        optimizer.update(params, grads)
    assert optimizer.state_dict()["w@inner/step"] == 2
    before, optimizer.hyper[f"inner.{setting}"] = params["w"].copy(), 0.5
    optimizer.update(params, grads)
    np.testing.assert_allclose(before - params["w"], last_change)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("sgd", {"nesterov": True}, "needs momentum"),
        ("sgd", {"dampening": 0.1}, "needs momentum"),
        ("mps_sgd", {"regularization_scale": 0.1}, "a scale needs"),
        ("mps_adam", {"regularization": "l3"}, "regularization"),
        ("mps_rmsprop", {"clip_min": 1, "clip_max": -1}, "clip_min <= clip_max"),
        ("muon", {}, "muon_adamw"),
        ("rprop", {"lr": 0}, "lr > 0"),
        ("adadelta", {"rho": 1.5}, "does not hold"),
    ],
)
def test_incompatible_arguments_are_rejected(name, arguments, message):
    with pytest.raises(optdsl.Error, match=message):
        run_updates(std[name](**arguments, backend="numpy"), [0.0], 1)


@pytest.mark.parametrize(
    ("name", "arguments", "shapes"),
    [
        ("sgd", {}, []),
        ("mps_sgd", {}, []),
        ("rmsprop", {}, [(6, 4)]),
        ("adam", {}, [(6, 4), (6, 4)]),
        ("adafactor", {}, [(6, 1), (1, 4)]),
        ("sm3", {"momentum": 0}, [(6, 1), (1, 4)]),
        ("schedule_free_sgd", {}, [(6, 4)]),
        ("shampoo", {"max_precond_dim": 5}, [(6, 1), (4, 4), (4, 4)]),
        ("soap", {"max_precond_dim": 5}, [(6, 4), (6, 4), (4, 4), (4, 4)]),
    ],
)
def test_only_live_states_are_allocated(name, arguments, shapes):
    assert sorted(
        get_tensor_state_shapes(std[name](**arguments, backend="numpy"), (6, 4))
    ) == sorted(shapes)


@pytest.mark.parametrize(
    ("name", "arguments", "initial_value", "expected"),
    [
        ("adam", {}, 0, -0.1),
        ("adamax", {}, 0, -0.1),
        ("sgd", {"momentum": 0.9, "dampening": 0.5}, 0, -0.1),
        ("adamw", {"weight_decay": 0.1}, 1, 0.89),
    ],
)
def test_first_step_matches_documented_variant(name, arguments, initial_value, expected):
    assert run_updates(
        std[name](lr=0.1, **arguments, backend="numpy"), initial_value, 1
    ) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["muon", "lion"])
def test_weight_decay_is_outside_sign_and_orthogonalization(name):
    optimizer = std[name](lr=0.1, weight_decay=0.01, backend="numpy")
    np.testing.assert_allclose(
        run_updates(optimizer, np.eye(3), 0)[0], 0.999 * np.eye(3), atol=1e-7
    )


def test_schedule_free_has_training_and_evaluation_weights():
    optimizer = std.schedule_free_sgd(lr=0.1, momentum=0.9, backend="numpy")
    trained = run_updates(optimizer, [0.0], 1, 1, 1)[-1]
    assert trained == pytest.approx(-0.21)
    assert optimizer.evaluation_parameters(trained) == pytest.approx(-0.2)


def test_momentum_accepts_schedule():
    optimizer = std.sgd(lr=1, momentum=lambda t: 0.25 * (t + 1), backend="numpy")
    assert run_updates(optimizer, 0, 1, 1, 1).tolist() == [-1, -2.5, -4.625]


def test_rprop_rescales_steps_when_lr_changes():
    optimizer = std.rprop(lr=lambda t: 1 / (1 + t), eta_plus=4, backend="numpy")
    assert run_updates(optimizer, 0, 1, 1).tolist() == [-1, -3]


def test_centered_rmsprop_is_finite_for_constant_gradient():
    optimizer = std.rmsprop(alpha=0.5, centered=True, backend="numpy")
    assert np.isfinite(run_updates(optimizer, np.zeros(64), *[np.linspace(0.1, 3, 64)] * 40)).all()


@pytest.mark.parametrize("name", ["prodigy", "dadapt_adam"])
def test_late_parameter_gets_shared_lr_estimate(name):
    optimizer, params = std[name](backend="numpy"), {"early": np.zeros(2), "late": np.zeros(2)}
    for t in range(12):
        optimizer.update(params, {"early": np.ones(2), "late": np.ones(2) if t > 8 else None})
    state = optimizer.state_dict()
    assert state["late@(global)/d"] == state["early@(global)/d"] > 1e-5


@pytest.mark.parametrize("name", ["shampoo", "soap"])
def test_singular_gram_matrices_reduce_error_in_float32(name):
    target = 100 * np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    optimizer, param = std[name](lr=3, backend="numpy"), np.zeros_like(target)
    for _ in range(30):
        optimizer.update(param, param - target)
    assert np.linalg.norm(param - target) < np.linalg.norm(target)


@pytest.mark.parametrize(
    ("name", "lr", "expected"), [("mps_sgd", 0.5, [0.95, -0.9]), ("mps_adam", 0.25, [0.75, -0.75])]
)
def test_mps_steps_match_apple_mps_crate(name, lr, expected):
    actual = run_updates(std[name](lr=lr, backend="numpy"), [1, -1], [0.1, -0.2])[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_mps_clipping_toggles_between_steps():
    optimizer, param = std.mps_sgd(lr=1, gradient_rescale=2, backend="numpy"), np.zeros(2)
    for low, high, expected in [(-np.inf, np.inf, [10, -10]), (-1, 3, [12, -16])] * 2:
        optimizer.hyper.update(clip_min=low, clip_max=high)
        param *= low != -np.inf
        optimizer.update(param, np.array([-5.0, 5.0]))
        assert param.tolist() == expected


@parametrize_backends
def test_sgld_noise_matches_temperature(config):
    step = config.make_step_function(
        std.sgld(lr=0.02, temperature=3, backend=config.backend, seed=0)
    )
    zeros = np.zeros(4000, np.float32)
    first, second = (step({"w": zeros}, {"w": zeros + 5})["w"] for _ in range(2))
    assert stats.kstest(first, stats.norm(-0.1, np.sqrt(0.12)).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


def test_sgld_samples_gaussian_posterior():
    # The chain x' = (1 - a) x + noise has the variance 2 lr / (1 - (1 - a)^2), with a = 4 lr.
    optimizer, param = std.sgld(lr=0.02, weight_decay=1, backend="numpy", seed=0), np.zeros(4000)
    for _ in range(100):
        optimizer.update(param, 3 * (param - 2))
    assert stats.kstest(param, stats.norm(1.5, np.sqrt(0.04 / (1 - 0.92**2))).cdf).pvalue > 1e-3

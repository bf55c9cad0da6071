"""Properties of every optimizer and wrapper, on NumPy. `RuleTraits` declares the exceptions."""

import functools
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optdsl
from tests.library import catalog
from tests.library.problem import get_center
from tests.library.property_run import PropertyRun, has_argument, is_exempt

DECAY_ARGUMENTS = ("beta", "beta1", "beta2", "beta3", "rho", "decay", "dampening", "shampoo_beta")
CONVERGENCE_STEP_COUNT = 60
MIN_CONVERGENCE_STEP_COUNT = 12
"""Includes the work that some rules do every tenth step."""
CONVERGENCE_RATES = (0.05, 1, 0.3, 0.01, 5)
CONVERGED_LOSS_RATIO = 0.25


def compute_feasible_loss(case):
    """Return the loss at the minimum's projection onto the rule's constraint, if it has one."""
    if not (project := catalog.get_traits(case.tested_rules[0]).project):
        return 0
    initial_params = case.make_initial_params()
    params = {name: project(get_center(name, x.shape), x) for name, x in initial_params.items()}
    return case.compute_gradients(params, None)[1]["loss"]


def measure_loss_ratio(run, target_ratio):
    """Return the final loss over the first. Stop early if it is below `target_ratio`."""

    def compute_loss():
        return run.case.compute_gradients(run.params, None)[1]["loss"] - feasible_loss

    feasible_loss = compute_feasible_loss(run.case)
    initial_loss = compute_loss()
    for step_index in range(CONVERGENCE_STEP_COUNT):
        run.run_step(None)
        if (
            step_index >= MIN_CONVERGENCE_STEP_COUNT
            and compute_loss() < target_ratio * initial_loss
        ):
            break
    return compute_loss() / initial_loss


def test_zero_gradients_and_weights_stay_finite(rule_name):
    def zero_gradients(grads):
        for grad in grads.values():
            grad[...] = 0

    run = PropertyRun(rule_name)
    run.get_tested_weights()[...] = 0
    for t in range(3):
        run.run_step(t, zero_gradients)
        assert run.is_finite()
        assert is_exempt(rule_name, "zero_fixed_point") or not run.get_tested_weights().any()
    before = run.params
    for t in range(3, 8):
        run.run_step(t)
        assert run.is_finite()
    assert any((run.params[name] != before[name]).any() for name in before)


def test_nan_gradient_propagates_to_weights(rule_name):
    def insert_nan(grads):
        grads[run.tested_name].flat[0] = np.nan

    run = PropertyRun(rule_name)
    run.run_step(0)
    run.run_step(1, insert_nan)
    for t in range(2, 5):
        run.run_step(t)
    assert np.isnan(run.get_tested_weights().flat[0]) != is_exempt(rule_name, "nan_propagation")


def test_warmup_from_zero_learning_rate(rule_name):
    if not has_argument(rule_name, "lr") or is_exempt(rule_name, "zero_lr"):
        pytest.skip("the rule has no `lr` that can be 0")
    run = PropertyRun(rule_name, {"lr": lambda t: 0.1 * t})
    initial_params = run.params
    run.run_step(0)
    for name, x in initial_params.items():
        np.testing.assert_allclose(run.params[name], x, rtol=0, atol=1e-6)
    run.run_step(1)
    run.run_step(2)
    assert run.is_finite()
    assert (run.get_tested_weights() != initial_params[run.tested_name]).any()


def test_out_of_range_values_are_rejected(rule_name):
    # `rho` is a radius in some rules, so only a negative value is always invalid.
    unbounded_arguments = ("rho", *catalog.get_traits(rule_name).unbounded_arguments)
    invalid_values = dict.fromkeys(["lr", "weight_decay", "eps"], -1) | {
        name: -1.5 if name in unbounded_arguments else 1.5 for name in DECAY_ARGUMENTS
    }
    for argument, value in invalid_values.items():
        if has_argument(rule_name, argument):
            with pytest.raises(optdsl.Error, match=rf"(?s)\b{argument}\b"):
                PropertyRun(rule_name, {argument: value}).run_step(0)


@pytest.mark.exhaustive
def test_hyperparameters_change_between_steps(rule_name):
    case = catalog.get_representative_case(rule_name)
    run = PropertyRun(rule_name, catalog.get_rule_arguments(case, rule_name))
    run.run_step(0)
    rates = () if is_exempt(rule_name, "lr_assignment") else ("lr",)
    for argument in (*rates, "weight_decay", "beta1", "beta2"):
        if has_argument(rule_name, argument):
            if not is_exempt(rule_name, "zero_assignment"):
                run.optimizer.hyper[argument] = 0
            run.optimizer.hyper[argument] = 0.5
    before = run.get_tested_weights()
    run.run_step(1)
    run.run_step(2)
    assert run.is_finite() and (run.get_tested_weights() != before).any()


def test_resumed_run_is_bitwise_identical(rule_name):
    unbroken, resumed = PropertyRun(rule_name), PropertyRun(rule_name)
    for t in range(6):
        if t in (1, 4):
            previous, resumed = resumed, PropertyRun(rule_name)
            resumed.params = previous.params
            state = pickle.loads(pickle.dumps(previous.optimizer.state_dict()))
            resumed.optimizer.load_state_dict(state)
        unbroken.run_step(t)
        resumed.run_step(t)
    np.testing.assert_equal(resumed.params, unbroken.params)
    np.testing.assert_equal(resumed.optimizer.state_dict(), unbroken.optimizer.state_dict())


@functools.cache
def find_convergence_arguments(rule_name):
    """Return the first arguments with which the rule converges in float32."""
    declared, ratios = catalog.get_traits(rule_name).convergence_arguments, {}
    rates = [{"lr": lr} for lr in CONVERGENCE_RATES] if has_argument(rule_name, "lr") else [{}]
    # The margin is for the runs in low precision.
    target_ratio = CONVERGED_LOSS_RATIO / 2
    for arguments in rates if declared is None else [declared]:
        ratios[str(arguments)] = measure_loss_ratio(PropertyRun(rule_name, arguments), target_ratio)
        if ratios[str(arguments)] < target_ratio:
            return arguments
    pytest.fail(f"declare `convergence_arguments`; the ratios of final to initial loss: {ratios}")


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        (bfloat16, "int8"),
        pytest.param(bfloat16, "int4", marks=pytest.mark.exhaustive),
        pytest.param(bfloat16, "bfloat16", marks=pytest.mark.exhaustive),
        pytest.param(np.float16, "float32", marks=pytest.mark.exhaustive),
    ],
)
def test_converges_in_float32_and_low_precision(rule_name, dtype, state_dtype):
    run = PropertyRun(
        rule_name, find_convergence_arguments(rule_name), dtype, state_dtype=state_dtype
    )
    assert measure_loss_ratio(run, CONVERGED_LOSS_RATIO) < CONVERGED_LOSS_RATIO
    assert run.get_tested_weights().dtype == dtype


def assert_infinite_weight_is_isolated(rule_name, arguments):
    def mask_gradient(grads):
        grads[run.tested_name].flat[1] = 0

    run = PropertyRun(rule_name, arguments)
    run.get_tested_weights().flat[1] = -np.inf
    for t in range(6):
        run.run_step(t, mask_gradient)
    for params in (run.params, run.optimizer.evaluation_parameters(run.params)):
        assert params[run.tested_name].flat[1] == -np.inf
        assert sum((~np.isfinite(x)).sum() for x in params.values()) == 1


@pytest.mark.exhaustive
def test_infinite_weight_affects_no_other_weight(rule_name):
    """A weight of -inf with a zero gradient is a mask."""
    if is_exempt(rule_name, "infinite_weight"):
        pytest.skip("the rule reduces over the weights")
    has_decay = has_argument(rule_name, "weight_decay")
    assert_infinite_weight_is_isolated(rule_name, {"weight_decay": 0} if has_decay else {})
    if has_decay and not is_exempt(rule_name, "infinite_weight_with_decay"):
        assert_infinite_weight_is_isolated(rule_name, {"weight_decay": 0.1})

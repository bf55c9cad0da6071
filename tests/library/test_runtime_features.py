"""The library's optimizers under `check_finite`, `trace`, `mx.grad` and each transfer of state."""

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.frontend.semantic.modules import collect_reachable_definitions
from optdsl.frontend.syntax import walk
from tests.library.comparison import list_input_names
from tests.library.property_run import (
    PropertyRun,
    has_argument,
    is_exempt,
    parametrize_sampled_optimizers,
)
from tests.runtime.state.scenarios import ALL_TRANSFERS, transfer_by_state_dict
from tests.support.assertions import snapshot_bytes
from tests.support.backend_configs import BackendConfig

pytestmark = parametrize_sampled_optimizers("name")
UNDIFFERENTIABLE_FUNCTIONS = {"eigh", "svd", "qr", "cholesky", "solve_triangular"}
MLX_CONFIG = BackendConfig("auto", "mlx")


@pytest.mark.parametrize(
    "state_dtype", ["int8", pytest.param("int4", marks=pytest.mark.exhaustive)]
)
def test_finite_check_and_skipped_step_change_nothing(name, state_dtype):
    def insert_nan(grads):
        for grad in grads.values():
            grad[...] = np.nan

    snapshots = []
    for check_finite in (False, True):
        run = PropertyRun(name, state_dtype=state_dtype, check_finite=check_finite)
        for t in range(3):
            if check_finite and t == 1 and not is_exempt(name, "nan_propagation"):
                with pytest.raises(optdsl.Error, match="update 2 was skipped"):
                    run.run_step(t, insert_nan)
            run.run_step(t)
        snapshots.append(snapshot_bytes([run.params, run.optimizer.state_dict()]))
    assert snapshots[0] == snapshots[1]


def test_traced_parameters_match_updates(name):
    def evaluate_closure(params):
        grads, inputs = run.case.compute_gradients(params, None)
        return inputs["loss"], grads

    run = PropertyRun(name)
    grads, inputs = run.case.compute_gradients(run.params, 0)
    inputs = {key: x for key, x in inputs.items() if key in list_input_names(name, run.case.rule)}
    inputs["closure"] = evaluate_closure
    trace = optdsl.trace(run.optimizer, run.params, grads, steps=5, **inputs)
    for summary in trace.steps("param", run.tested_name):
        run.params = run.optimizer.apply_gradients(grads, run.params, **inputs)
        actual = run.get_tested_weights()
        np.testing.assert_allclose(summary.mean, actual.mean(), rtol=1e-5, atol=1e-6)
        if summary.values is not None:
            np.testing.assert_allclose(summary.values, actual, rtol=1e-6)
    assert trace.fault is None


@pytest.mark.filterwarnings("error::optdsl.OptdslWarning")
def test_run_with_assignment_resumes_at_every_step(name, tmp_path):
    unbroken, resumed = PropertyRun(name), PropertyRun(name)
    for t, transfer in enumerate([transfer_by_state_dict, *ALL_TRANSFERS[::-1]]):
        resumed.optimizer = transfer(resumed.optimizer, PropertyRun(name).optimizer, tmp_path)
        for run in (unbroken, resumed):
            run.run_step(t)
            if (
                t == 0
                and has_argument(run.case.rule, "lr")
                and not is_exempt(name, "lr_assignment")
            ):
                run.optimizer.learning_rate = 0.5 * run.optimizer.lr
    assert snapshot_bytes([resumed.params, resumed.optimizer.state_dict()]) == snapshot_bytes(
        [unbroken.params, unbroken.optimizer.state_dict()]
    )


def test_derivatives_are_finite_at_zero(name):
    run = PropertyRun(name, config=MLX_CONFIG)
    called_names = {
        call.function.text
        for definition in collect_reachable_definitions([std[name].definition])
        for call in walk.find_calls(definition.declaration)
    }
    if list_input_names(name, run.case.rule) or called_names & UNDIFFERENTIABLE_FUNCTIONS:
        pytest.skip("the rule needs inputs, or MLX has no derivative of its decomposition")

    def sum_weights(grads, params):
        return sum(x.sum() for x in run.optimizer.apply(grads, params, None)[0].values())

    zeros = {run.tested_name: mx.zeros(run.get_tested_weights().shape)}
    for tree in mx.grad(sum_weights, argnums=(0, 1))(zeros, zeros):
        assert np.isfinite(tree[run.tested_name]).all() or is_exempt(name, "zero_derivative")

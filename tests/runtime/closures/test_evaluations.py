"""`gradient_at`, `loss_at` and `hessian_product` give the values of their formulas."""

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.ir.types import DType
from tests.runtime.closures.problem import (
    Run,
    compute_gradient,
    compute_loss,
    compute_loss_and_gradients,
    concatenate_weights,
    make_weights,
    multiply_hessian,
)
from tests.support.assertions import assert_allclose, snapshot_bytes
from tests.support.backend_configs import CONFIGS, GPU_BACKENDS, BackendConfig, to_mlx
from tests.support.programs import build_optimizer

NUMPY_CONFIG = BackendConfig("numpy", "numpy")
EAGER, COMPILED = BackendConfig("native", "mlx"), BackendConfig("native", "mlx", compiled=True)
INITIAL = concatenate_weights(make_weights())
TRACE_COUNT = 2
"""The first trace adds the arguments to the captured state, so MLX traces again."""
SAM = "param -= lr * gradient_at(param + 0.3 * grad / global_norm(grad))"
SEARCH = """
state m = 0
state v = 0
m = 0.5 * m + grad
v = 0.5 * v + grad^2
d = m / sqrt(v)
start = loss_at(param)
t = lr
is_accepted = false
repeat 6:
    if not is_accepted:
        is_accepted = loss_at(param - t * d) < start
        t = t if is_accepted else t / 4
param -= t * d
"""


def mark_configs(default_configs):
    """Run on every backend, but on those that compile slowly only in the exhaustive tests."""
    others = [x for x in dict.fromkeys(CONFIGS[:-1] + GPU_BACKENDS) if x not in default_configs]
    exhaustive = [pytest.param(config, marks=pytest.mark.exhaustive) for config in others]
    return pytest.mark.parametrize("config", [*default_configs, *exhaustive], ids=str)


def run_sam(w, step_count, lr=0.5):
    for _ in range(step_count):
        g = compute_gradient(w)
        w = w - lr * compute_gradient(w + 0.3 * g / np.linalg.norm(g))
    return w


def run_search(w, step_count, lr):
    """Also return the number of evaluations."""
    m = v = call_count = 0
    for _ in range(step_count):
        g = compute_gradient(w)
        m, v = 0.5 * m + g, 0.5 * v + g**2
        d, t, call_count = m / np.sqrt(v), lr, call_count + 1
        for _ in range(6):
            call_count += 1
            if compute_loss(w - t * d) < compute_loss(w):
                break
            t /= 4
        w = w - t * d
    return w, call_count


@mark_configs([NUMPY_CONFIG, BackendConfig("native", "numpy"), EAGER, COMPILED])
def test_gradient_at_matches_formula(config):
    run = Run(build_optimizer(SAM, backend=config.backend), config)
    assert_allclose(run.run_steps(4), run_sam(INITIAL, 4), atol=1e-6)
    assert run.call_count == (TRACE_COUNT if config.compiled else 4)
    assert int(run.optimizer.step) == 4


@mark_configs([NUMPY_CONFIG, EAGER, COMPILED])
def test_line_search_matches_formula_and_stops_early(config):
    run = Run(build_optimizer(SEARCH, lr=2, backend=config.backend), config)
    expected, call_count = run_search(INITIAL, 4, lr=2)
    assert_allclose(run.run_steps(4), expected, atol=1e-5)
    assert 8 < call_count < 28
    assert run.call_count == (7 * TRACE_COUNT if config.compiled else call_count)


@mark_configs([NUMPY_CONFIG, BackendConfig("numpy", "mlx"), COMPILED])
def test_hessian_product_is_taken_at_initial_weights(config):
    body = "param *= 0.5\nparam -= lr * hessian_product(grad)"
    run = Run(build_optimizer(body, backend=config.backend), config)
    expected = 0.5 * INITIAL - 0.5 * multiply_hessian(INITIAL, compute_gradient(INITIAL))
    assert_allclose(run.run_steps(1), expected, atol=1e-6 if config.library == "mlx" else 1e-4)


@pytest.mark.parametrize(("reads_loss", "expected_call_count"), [(False, 1), (True, 3)])
def test_hessian_product_allows_closure_that_evaluates_arrays(reads_loss, expected_call_count):
    params, losses = to_mlx(make_weights()), []

    def evaluate_model():
        loss, gradients = mx.value_and_grad(lambda x: compute_loss_and_gradients(x)[0])(params)
        losses.append(loss.item() if reads_loss else None)
        return loss, gradients

    optimizer = build_optimizer("param = hessian_product(grad)", backend="numpy")
    optimizer.update(params, compute_loss_and_gradients(params)[1], closure=evaluate_model)
    expected = multiply_hessian(INITIAL, compute_gradient(INITIAL))
    assert_allclose(concatenate_weights(params), expected, atol=1e-4)
    assert len(losses) == expected_call_count


def test_central_difference_in_float64_has_ten_digits():
    optimizer = build_optimizer("param = hessian_product(1e6 * grad)", backend="numpy")
    weights = make_weights(np.float64)
    w = concatenate_weights(weights)
    actual = Run(optimizer, NUMPY_CONFIG, weights).run_steps(1)
    assert_allclose(actual / 1e6, multiply_hessian(w, compute_gradient(w)), rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("second_point", "call_count"), [("param - grad", 1), ("param - grad * ndim", 2)]
)
def test_calls_at_one_point_share_evaluation(second_point, call_count):
    body = f"param = loss_at(param - grad) * gradient_at({second_point})"
    run = Run(build_optimizer(body, backend="numpy"), NUMPY_CONFIG)
    g, ranks = compute_gradient(INITIAL), np.repeat([1, 0, 2], [3, 1, 12])
    point = INITIAL - g * (1 if call_count == 1 else ranks)
    expected = compute_loss(INITIAL - g) * compute_gradient(point)
    assert_allclose(run.run_steps(1), expected, atol=1e-6)
    assert run.call_count == call_count


@pytest.mark.parametrize("condition", ["ndim == 2", "sum(0 * param + 1) > 5"])
def test_parameter_that_does_not_reach_call_keeps_its_weights(condition):
    body = f"if {condition}:\n    grad = gradient_at(2 * param)\nparam -= grad"
    run = Run(build_optimizer(body, backend="numpy"), NUMPY_CONFIG)
    is_matrix = np.arange(16) >= 4
    perturbed = compute_gradient(np.where(is_matrix, 2 * INITIAL, INITIAL))
    expected = INITIAL - np.where(is_matrix, perturbed, compute_gradient(INITIAL))
    assert_allclose(run.run_steps(1), expected, atol=1e-6)


def test_parameter_contributes_point_without_reading_result():
    body = "g = gradient_at(2 * param)\nif ndim == 2:\n    param -= g"
    run = Run(build_optimizer(body, backend="numpy"), NUMPY_CONFIG)
    expected = INITIAL - (np.arange(16) >= 4) * compute_gradient(2 * INITIAL)
    assert_allclose(run.run_steps(1), expected, atol=1e-6)


@pytest.mark.parametrize("call", ["_ = gradient_at(param)", "if lr > 1:\n    grad = loss_at(0)"])
def test_dead_evaluation_needs_no_closure(call):
    params = make_weights()
    build_optimizer(f"{call}\nparam -= lr * grad", backend="numpy").update(params, make_weights())
    assert_allclose(concatenate_weights(params), INITIAL / 2)


def test_rule_without_evaluations_ignores_closure():
    run = Run(std.sgd(lr=0.1, backend="numpy"), NUMPY_CONFIG)
    assert_allclose(run.run_steps(1), INITIAL - 0.1 * compute_gradient(INITIAL))
    assert run.call_count == 0


def test_evaluation_inside_wrappers_runs_with_inner_rule():
    inner = build_optimizer(SAM)
    run = Run(std.accumulate(std.clipped(inner, 1e3), k=3, backend="numpy"), NUMPY_CONFIG)
    assert_allclose(run.run_steps(7), run_sam(INITIAL, 2), atol=1e-6)
    assert run.call_count == 2


def test_groups_perturb_with_their_own_arguments():
    groups = {"weight": {"rho": 0}}
    body = "param -= gradient_at(param + rho * grad)"
    optimizer = build_optimizer(body, "rho = 0.5", param_groups=groups, backend="numpy")
    point = INITIAL + 0.5 * (np.arange(16) < 4) * compute_gradient(INITIAL)
    actual = Run(optimizer, NUMPY_CONFIG).run_steps(1)
    assert_allclose(actual, INITIAL - compute_gradient(point), atol=1e-6)


@pytest.mark.parametrize("library", ["numpy", "mlx"])
def test_tied_weights_move_together_and_sum_their_gradients(library):
    w = np.array([0.5, -0.25], np.float32)
    optimizer = build_optimizer("param -= gradient_at(param + grad)", tied=[("a", "b")])
    run = Run(optimizer, BackendConfig("auto", library), {"a": w, "b": w})
    both = np.tile(w, 2)
    expected = both - 2 * compute_gradient(both + 2 * compute_gradient(both))
    assert_allclose(run.run_steps(1), expected)


@pytest.mark.parametrize("library", ["numpy", "mlx"])
def test_closure_sees_16_bit_weights(library):
    weights = make_weights(NUMPY.get_dtype(DType.BFLOAT16))
    optimizer = build_optimizer(SAM, backend="numpy", rounding="nearest")
    run, dtypes = Run(optimizer, BackendConfig("numpy", library), weights), set()
    call_closure = run.call_closure
    run.call_closure = lambda: (dtypes.add(str(run.params["bias"].dtype)), call_closure())[1]
    assert_allclose(run.run_steps(1), run_sam(concatenate_weights(weights), 1), atol=2**-6)
    assert [name.rpartition(".")[2] for name in dtypes] == ["bfloat16"]


def test_compiled_substeps_see_schedules_and_assignments():
    body = "param -= lr * gradient_at(param + rho * grad)"
    optimizer = build_optimizer(body, "lr = 1, rho = 0.5", lr=lambda t: 0.1 / (1 + t))
    run, expected = Run(optimizer, COMPILED), INITIAL
    for t, rho in enumerate([0.5, 0.25, 1.0]):
        optimizer.rho = rho
        point = expected + rho * compute_gradient(expected)
        expected = expected - 0.1 / (1 + t) * compute_gradient(point)
        assert_allclose(run.run_steps(1), expected, atol=1e-6)


@pytest.mark.parametrize("library", ["numpy", "mlx"])
def test_functional_methods_pass_parameters_to_closure(library):
    params = BackendConfig("auto", library).copy_arrays(make_weights())
    optimizer, closure = build_optimizer(SAM), compute_loss_and_gradients
    gradients, before = closure(params)[1], snapshot_bytes(params)
    applied = optimizer.apply_gradients(gradients, params, closure=closure)
    functional, _ = optimizer.apply(
        gradients, params, optimizer.init_state(params), closure=closure
    )
    assert snapshot_bytes(params) == before
    for result in (applied, functional):
        assert_allclose(concatenate_weights(result), run_sam(INITIAL, 1), atol=1e-6)


def test_derivative_passes_through_evaluation():
    optimizer = build_optimizer("param -= gradient_at(2 * param)")

    def closure(params):
        return (params["w"] ** 3).sum(), {"w": 3 * params["w"] ** 2}

    def compute_next_weight(w):
        params = {"w": w}
        state = optimizer.init_state(params)
        return optimizer.apply(params, params, state, closure=closure)[0]["w"].sum()

    # The next weight is w - 12 w^2.
    assert_allclose(mx.grad(compute_next_weight)(mx.array([0.5, 1.0])), [-11, -23])


def test_closure_may_reuse_gradient_buffers_or_return_weights():
    body = "param = grad + 10 * gradient_at(2 * param) + 100 * gradient_at(3 * param)"
    weights, buffer = np.ones(2), np.ones(2)
    closures = (lambda: (0, weights), lambda: (0, np.multiply(weights, 1, out=buffer)))
    for closure in closures:
        weights[:] = buffer[:] = 1
        build_optimizer(body, backend="numpy").update(weights, buffer, closure=closure)
        assert weights.tolist() == [321, 321]


def test_trace_shows_evaluations_and_calls_closure_once_for_each():
    body = "g = gradient_at(2 * param)\nunused = loss_at(2 * param)\nparam -= g"
    params, points = to_mlx(make_weights()), []

    def closure(point):
        points.append(point)
        return compute_loss_and_gradients(point)

    gradients = compute_loss_and_gradients(params)[1]
    trace = optdsl.trace(build_optimizer(body), params, gradients, steps=1, closure=closure)
    assert_allclose(trace.steps("g", "bias")[0].values, compute_gradient(2 * INITIAL)[:3])
    assert_allclose(trace.steps("unused", "bias")[0].mean, compute_loss(2 * INITIAL))
    assert len(points) == 1


def test_explain_lists_evaluation_between_passes():
    explanation = build_optimizer(SAM).explain({"w": np.zeros(8, np.float32)})
    works = [stage.work for stage in explanation.stages]
    assert works == [
        *("kernel: sum", "global_sum", "kernel: store result"),
        *("gradient_at", "kernel: store param"),
    ]
    assert explanation.bytes_per_element == 4 + 12 + 12

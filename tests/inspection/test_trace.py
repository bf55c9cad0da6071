import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import optdsl
from optdsl import std

pytestmark = pytest.mark.filterwarnings("ignore::optdsl.OptdslWarning")

WEIGHTS, GRADIENT = np.array([1.0, -2.0]), np.array([0.0, 4.0])


def make_optimizer(body, **options):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return optdsl.loads(f"optimizer rule():\n{lines}").rule(**options)


def get_step_values(trace, name, parameter=None):
    return [summary and summary.values.tolist() for summary in trace.steps(name, parameter)]


def test_adam_moments_match_formulas():
    trace, steps = optdsl.trace(std.adam(lr=0.1), WEIGHTS, GRADIENT), np.arange(1, 4)[:, None]
    assert np.allclose(get_step_values(trace, "scale_by_adam/m"), (1 - 0.9**steps) * GRADIENT)
    assert np.allclose(get_step_values(trace, "scale_by_adam/v_hat"), [GRADIENT**2] * 3)
    assert np.allclose(get_step_values(trace, "param"), WEIGHTS - 0.1 * steps * np.sign(GRADIENT))
    assert trace.fault is None


def test_trace_starts_from_current_state_without_mutating_it():
    optimizer, params = std.sgd(lr=1, momentum=0.5), WEIGHTS.copy()
    optimizer.update(params, GRADIENT)
    before = optimizer.state_dict()
    trace = optdsl.trace(optimizer, params, GRADIENT, steps=2)
    assert np.allclose(
        get_step_values(trace, "momentum/velocity"), [1.5 * GRADIENT, 1.75 * GRADIENT]
    )
    np.testing.assert_equal(optimizer.state_dict(), before)
    np.testing.assert_equal(params, WEIGHTS - GRADIENT)


def test_trace_accepts_module_and_gradient_function():
    model = nn.Linear(8, 4)
    first = np.array(model.weight)
    trace = optdsl.trace(
        std.sgd(lr=0.5), model, lambda params: {"weight": mx.add(params["weight"], 0)}, 2
    )
    last, expected = trace.steps("param")[1], first / 4
    assert (last.shape, last.values) == ((4, 8), None)
    statistics = [expected.mean(), np.sqrt(np.mean(expected**2)), expected.min(), expected.max()]
    assert np.allclose([last.mean, last.rms, last.min, last.max], statistics, atol=1e-7)
    np.testing.assert_equal(np.array(model.weight), first)


def test_trace_supports_groups_schedules_ties_and_global_norms():
    params = {"a": np.ones(1), "b": np.ones(1), "c": np.ones(1)}
    grads = {"a": np.array([1.0]), "b": np.array([2.0]), "c": np.array([4.0])}
    options = {"tied": [("a", "b")], "param_groups": {"c": {"lr": lambda step: step}}}
    trace = optdsl.trace(std.clipped(std.sgd(1), **options), params, grads, steps=2)
    assert np.allclose(get_step_values(trace, "param", "a"), [[0.4], [-0.2]], atol=1e-5)
    assert np.allclose(get_step_values(trace, "param", "c"), [[1], [0.2]], atol=1e-5)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
def test_trace_decodes_low_precision_state(state_dtype):
    ones = np.ones(4096, np.float32)
    optimizer = make_optimizer("state m = 0\nm += grad\nparam -= m", state_dtype=state_dtype)
    assert [summary.mean for summary in optdsl.trace(optimizer, ones, ones).steps("m")] == [1, 2, 3]


def test_copies_unused_states_and_skipped_lines_have_rows():
    body = "state n = 0\nn += 2\ncopy = grad\nif step == 2:\n    x = 5\nif grad > 0:\n    y = grad"
    trace = optdsl.trace(make_optimizer(body), WEIGHTS, GRADIENT)
    assert get_step_values(trace, "n") == [2, 4, 6]
    assert get_step_values(trace, "copy")[0] == [0, 4]
    assert get_step_values(trace, "x") == [None, 5, None]
    assert get_step_values(trace, "y")[0] == [None, 4]


@pytest.mark.parametrize(
    ("body", "faults"),
    [
        ("x = grad\nparam -= 0 * x + log(2.5 - step)", [("NaN", 3, 3, "log(2.5 - step)")]),
        ("x = 1 / grad\nparam -= x - x", [("infinity", 1, 2, "1 / grad"), ("NaN", 1, 3, "x - x")]),
        ("if step == 2:\n    param -= sqrt(-grad)", [("NaN", 2, 3, "sqrt(-grad)")]),
        ("state low = inf\nparam -= 1 / low + grad\nlow = min(low, 1)", []),
        ("if step > 3:\n    x = grad / grad\n    param -= x", []),
        ("param -= grad / grad if grad != 0 else 0", []),
        ("if grad != 0:\n    x = grad / grad\n    param -= x", []),
        ("param -= min(1, 1 / grad)", []),
    ],
)
def test_non_finite_origin_has_source_line(body, faults):
    origins = optdsl.trace(make_optimizer(body), WEIGHTS, GRADIENT).faults
    assert [(origin.kind, origin.step, origin.line, origin.source) for origin in origins] == faults


def test_nan_in_global_reduction_is_attributed_to_source_parameter():
    grads = {"a": GRADIENT, "b": np.array([np.nan, 1])}
    fault = optdsl.trace(std.clipped(std.sgd()), {"a": WEIGHTS, "b": WEIGHTS}, grads).fault
    assert (fault.parameter, fault.source, fault.line) == ("b", "grad", None)


def test_overflow_of_stored_weights_is_reported():
    weights = np.full(2, 60000, np.float16)
    fault = optdsl.trace(make_optimizer("param += grad"), weights, weights).fault
    assert (fault.kind, fault.step, fault.line) == ("infinity", 1, 2)


def test_html_escapes_parameter_names():
    html = optdsl.trace(std.sgd(), {"<b>": WEIGHTS}, {"<b>": GRADIENT})._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((std.sgd, WEIGHTS, GRADIENT), "takes an optimizer"),
        ((std.sgd(), WEIGHTS, GRADIENT, 0), "positive integer"),
        ((std.sgd(), WEIGHTS, np.ones(3)), "shape"),
        ((std.sgd(), {"w": WEIGHTS}, {"v": GRADIENT}), "no such parameter"),
        ((std.sgd(), {"w": WEIGHTS}, {}), "nothing to trace"),
        ((std.sgd(), [1.0], [1.0]), "not a NumPy or MLX array"),
        ((std.polyak(), WEIGHTS, GRADIENT), "needs the input `loss`"),
    ],
)
def test_trace_rejects_invalid_arguments(arguments, message):
    with pytest.raises(optdsl.Error, match=message):
        optdsl.trace(*arguments)


def test_evaluate_that_reads_step_is_traced():
    optimizer = make_optimizer("param -= grad\nevaluate param / step")
    trace = optdsl.trace(optimizer, WEIGHTS, GRADIENT, steps=2)
    assert get_step_values(trace, "param") == [[1, -6], [1, -10]]

"""`metric` reports a scalar for each parameter, and costs nothing without `metrics=True`."""

import numpy as np
import pytest

import optdsl
from tests.language.helpers import VECTOR_AND_MATRIX
from tests.support.backend_configs import parametrize_configs
from tests.support.programs import build_optimizer, emit_optimizer_source

UPDATE = "param -= lr * grad"
BODY = f"{UPDATE}\nmetric total = sum(param)\nif ndim == 2 and step == 2:\n    metric late = step"
GRADS = {name: x + 1 for name, x in VECTOR_AND_MATRIX.items()}


def convert_metrics(metrics):
    return {name: {key: float(x) for key, x in values.items()} for name, values in metrics.items()}


@parametrize_configs
def test_metrics_have_their_latest_values(config):
    optimizer = build_optimizer(BODY, backend=config.backend, metrics=True)
    step, params = config.make_step_function(optimizer), VECTOR_AND_MATRIX
    assert optimizer.metrics == {}
    for count in range(1, 5):
        params = step(params, GRADS)
        expected = {
            "total": {"b": -count, "w": -2 * count},
            "late": {"w": 2 if count > 1 else np.nan},
        }
        np.testing.assert_equal(convert_metrics(optimizer.metrics), expected)


def test_metrics_generate_no_code_by_default():
    optimizer = build_optimizer(f"{UPDATE}\nmetric total = global_sum(param)")
    assert emit_optimizer_source(optimizer, "c") == emit_optimizer_source(
        build_optimizer(UPDATE), "c"
    )
    with pytest.raises(optdsl.Error, match="metrics=True"):
        optimizer.get_metrics()


@pytest.mark.parametrize("has_metrics", [False, True])
def test_state_loads_with_the_other_setting(has_metrics):
    saver = build_optimizer(BODY, backend="numpy", metrics=has_metrics)
    saver.apply_gradients(GRADS, VECTOR_AND_MATRIX)
    assert not any("total" in key for key in saver.state_dict())
    loader = build_optimizer(BODY, backend="numpy", metrics=not has_metrics, check_finite=True)
    _, state = loader.apply(GRADS, VECTOR_AND_MATRIX, saver.state)
    assert state["step"] == 2
    assert has_metrics or loader.get_metrics(state)["late"] == {"w": 2}


def test_ambiguous_names_keep_their_call_paths():
    helpers = "transform probe(g):\n    metric peak = amax(g)\n    return 2 * g"
    for body, expected in [
        ("param -= probe(grad)", {"peak": 1}),
        ("param -= probe(probe(grad))", {"probe/peak": 2, "probe#2/peak": 1}),
    ]:
        optimizer = build_optimizer(body, "", helpers, backend="numpy", metrics=True)
        optimizer.apply_gradients(GRADS, VECTOR_AND_MATRIX)
        assert {name: values["w"] for name, values in optimizer.metrics.items()} == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [("metric m = grad", "is a tensor"), ("if grad > 0:\n    metric m = 1", "tensor condition")],
)
def test_tensor_metric_is_rejected(body, expected):
    with pytest.raises(optdsl.Error, match=expected):
        build_optimizer(f"{body}\n{UPDATE}").init(VECTOR_AND_MATRIX)


def test_trace_shows_metrics_and_global_states():
    body = f"global state t = 0\nt += global_sum(grad)\nmetric twice = 2 * t\n{UPDATE}"
    text = str(optdsl.trace(build_optimizer(body), VECTOR_AND_MATRIX, GRADS, steps=2))
    assert "24" in next(line for line in text.splitlines() if "twice" in line)
    assert "(global)" not in text and "(metric)" not in text

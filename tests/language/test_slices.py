"""Subscripts, `concatenate`, `pad`, `sort`, `take` and `quantile` against NumPy."""

import mlx.core as mx
import numpy as np
import pytest

import optdsl
from tests.support.assertions import assert_allclose
from tests.support.backend_configs import BACKENDS, CONFIGS, GPU_BACKENDS, make_config_mark
from tests.support.programs import build_optimizer, emit_optimizer_source

SHAPE = (4, 6, 3)
SUBSCRIPTS = [
    *("1", "-1", ":2", "1:", "-3:-1", ":99", "::2", "::-1", "3:0:-2", ":", "...", "..., 1"),
    *(":, 2:5", "1, ..., :2", "1:3, -2", "1:2, 1::3, ::-1", "1, 2", "1, 2, -1", ":, :, 2:"),
]


def make_tensor(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def evaluate_rule(body, grad, backend="numpy"):
    """Return the state `y` after one update."""
    optimizer = build_optimizer(f"{body}\nparam -= sum(y)", "", backend=backend)
    optimizer.update({"w": np.zeros_like(grad)}, {"w": grad})
    state = optimizer.state
    return state["numbers"]["y"][0] if "y" in state["numbers"] else state["parameters"]["/w"]["y"]


def evaluate_expression(expression, grad, backend="numpy"):
    return evaluate_rule(f"state y = {expression}", grad, backend)


@pytest.mark.parametrize("subscript", SUBSCRIPTS)
def test_subscript_reads_like_numpy(subscript):
    grad = make_tensor()
    expected = eval(f"grad[{subscript}]", {"grad": grad})
    actual = evaluate_expression(f"grad[{subscript}]", grad)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("subscript", SUBSCRIPTS)
@pytest.mark.parametrize("statement", ["y[{0}] = y[3, 2, 1]", "y[{0}] += 2 * grad[{0}]"])
def test_subscript_assigns_like_numpy(subscript, statement):
    grad, statement = make_tensor(), statement.format(subscript)
    exec(statement, {"grad": grad, "y": (expected := grad.copy())})
    assert_allclose(evaluate_rule(f"state y = grad\n{statement}", grad), expected)


@pytest.mark.parametrize(
    ("expression", "compute_expected"),
    [
        ("concatenate([grad, 2 * grad], 0)", lambda g: np.concatenate([g, 2 * g])),
        ("concatenate([grad[:, 4:], grad[:, :4]], -2)", lambda g: np.roll(g, 2, 1)),
        ("concatenate([1, amax(grad), 3], 0)", lambda g: np.float32([1, g.max(), 3])),
        ("concatenate([grad[0, 0, 1:], 5], 0)", lambda g: np.append(g[0, 0, 1:], np.float32(5))),
        ("pad(grad, 1, 8)", lambda g: np.pad(g, [(0, 0), (0, 2), (0, 0)])),
        ("pad(grad, -1, 3)", lambda g: g),
        ("sort(grad, 1)", lambda g: np.sort(g, 1)),
        ("argsort(round(grad), 1)", lambda g: np.argsort(g.round(), 1, "stable").astype("f")),
        ("take(grad, argsort(grad, 0), 0)", lambda g: np.sort(g, 0)),
        ("take(grad, concatenate([-1, 2, 2], 0), 1)", lambda g: g[:, [-1, 2, 2]]),
        ("quantile(grad, 0.3, 1)", lambda g: np.quantile(g, 0.3, 1, keepdims=True)),
        ("quantile(grad, 1, -1)", lambda g: g.max(-1, keepdims=True)),
        ("quantile(grad, step / 7)", lambda g: np.quantile(g, 1 / 7)),
        ("full(size, 2, rows(grad))", lambda g: np.full((2, 4), g.size, np.float32)),
        ("full(3, [1, 2])", lambda g: np.full((1, 2), 3, np.float32)),
    ],
)
def test_builtin_matches_numpy(expression, compute_expected):
    actual, expected = evaluate_expression(expression, g := make_tensor()), compute_expected(g)
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "q", "expected"),
    [
        ([1, np.nan, 2], "0", np.nan),
        ([1, 2, np.inf], "0.5", 2),
        ([1, np.inf, np.inf], "0.75", np.inf),
        ([-np.inf, 1, 2], "0.25", -np.inf),
        ([1, 2, 3], "step * 1.5", np.nan),
        ([1, 2, 3], "-step / 2", np.nan),
    ],
)
def test_quantile_of_special_values(values, q, expected):
    actual = evaluate_expression(f"quantile(grad, {q})", np.float32(values))
    np.testing.assert_array_equal(actual, expected)


COMBINED_RULE = """
state history = full(0, 3, length(grad, 0), length(grad, 1))
state count = 0
if amax(grad) > 1.5:
    history[count % 3] = grad
    count += 1
else:
    history[-1, 0] = 1
top = take(grad, argsort(-norm(grad, axis = 1), 0)[:2], 0)
rolled = concatenate([grad[:, -1:], grad[:, :-1]], 1)
param[::-1] -= lr * (history[(step + 1) % 3] + rolled + pad(top, 0, length(grad, 0)))
param[0, 1:] = quantile(grad, 0.4)
"""


def run_combined_rule(param, grads):
    history, count, param = np.zeros((3, *param.shape)), 0, param.astype(np.float64)
    for step, grad in enumerate(grads, 1):
        if grad.max() > 1.5:
            history[count % 3], count = grad, count + 1
        else:
            history[-1, 0] = 1
        top = np.zeros_like(grad)
        top[:2] = grad[np.argsort(-np.linalg.norm(grad, axis=1))[:2]]
        param[::-1] -= 0.5 * (history[(step + 1) % 3] + np.roll(grad, 1, 1) + top)
        param[0, 1:] = np.quantile(grad, 0.4)
    return param


def make_combined_problem():
    """Parameters of equal shape share a call, and take different branches."""
    params = {name: make_tensor(index, (4, 3)) for index, name in enumerate("abc")}
    params["d"] = make_tensor(3, (5, 3))
    grads = [
        {name: make_tensor([step, ord(name)], x.shape) for name, x in params.items()}
        for step in range(6)
    ]
    expected = {k: run_combined_rule(x, [g[k] for g in grads]) for k, x in params.items()}
    return params, grads, expected


def check_combined_rule(config, **options):
    params, grads, expected = make_combined_problem()
    optimizer = build_optimizer(COMBINED_RULE, backend=config.backend, **options)
    step = config.make_step_function(optimizer)
    for step_grads in grads:
        params = step(params, step_grads)
    for name, values in expected.items():
        assert_allclose(params[name], values, atol=1e-5)


@make_config_mark([config for config in CONFIGS if config is not BACKENDS[3]])
def test_backend_runs_combined_rule(config):
    check_combined_rule(config)


@pytest.mark.parametrize("target", ["numpy", "mlx"])
def test_emitted_module_runs_combined_rule(target):
    params, grads, expected = make_combined_problem()
    exec(emit_optimizer_source(build_optimizer(COMBINED_RULE), target), module := {})
    convert_array = mx.array if target == "mlx" else np.array
    results = [convert_array(params["a"])]
    states = [module["init"](results[0])]
    for step_grads in grads:
        results = module["apply"](results, [convert_array(step_grads["a"])], states)
    assert_allclose(results[0], expected["a"], atol=1e-5)


def test_trace_follows_combined_rule():
    params, grads, _ = make_combined_problem()
    assert "history" in repr(optdsl.trace(build_optimizer(COMBINED_RULE), params, grads[0]))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("grad[4]", "index 4 is out of range for axis 0, which has length 4"),
        ("grad[:, -7]", "index -7 is out of range for axis 1, which has length 6"),
        ("grad[1e30]", "out of range"),
        ("grad[4:]", "the slice 4: of an axis of length 4 is empty"),
        ("grad[:0]", "is empty"),
        ("grad[::0]", "must not be 0"),
        ("grad[0.5]", "must be an integer, not 0.5"),
        ("grad[:step]", "must be known before the update"),
        ("grad[0, 0, 0, 0]", "at most 3 indices, not 4"),
        ("grad[..., 0, ...]", "only one `...`"),
        ("grad[grad]", "an index must be a scalar"),
        ("step[0]", "a scalar cannot be indexed"),
        ("concatenate([grad, grad[:, :2]], 0)", r"\(4, 6, 3\) and \(4, 2, 3\) along axis 0"),
        ("concatenate([], 0)", "at least one value"),
        ("concatenate(grad, 0)", "needs a list"),
        ("pad(grad, 1, 5)", "at least 6, not 5"),
        ("take(grad, grad[0], 0)", r"`indices` has shape \(6, 3\)"),
        ("quantile(grad, 2)", "from 0 to 1, not 2"),
        ("full(grad, 2)", "needs a scalar"),
        ("full(0, 0)", "at least 1, not 0"),
        ("full(0, 1e6, 1e6)", "at most 4,294,967,296 elements"),
        ("pad(grad, 0, 2e9)", "at most 4,294,967,296 elements"),
        ("full(0, 2^25)[step]", "at most 16,777,216"),
        ("normal(2, key = grad)", "`key` must be a scalar"),
    ],
)
def test_misuse_is_diagnosed(expression, message):
    with pytest.raises(optdsl.RuleError, match=message):
        evaluate_expression(expression, make_tensor())


def test_each_concatenated_part_counts_towards_size_limit():
    body = f"parts = [{'grad, ' * 1000}]\nrepeat 100:\n    param -= sum(concatenate(parts, 0))"
    with pytest.raises(optdsl.RuleError, match="more than 50,000 expressions"):
        build_optimizer(body, "")


def test_assigned_value_must_fit():
    with pytest.raises(optdsl.RuleError, match=r"has shape \(6, 3\), but .* \(2, 6, 3\)"):
        evaluate_rule("state y = grad\ny[0] = grad[:2]", make_tensor())


@make_config_mark(BACKENDS[:2])
def test_overlapping_assignment_reads_old_values(config):
    grad = make_tensor()
    body = "state y = grad\nold = y\ny[1:] = y[:-1]\ny[0] = old[2] + y[2]"
    expected = np.concatenate([grad[2:3] + grad[1:2], grad[:-1]])
    assert_allclose(evaluate_rule(body, grad, config.backend), expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("param -= sum(sqrt(grad)[1:])", [0, 0.5, 0.25]),
        ("param -= sqrt(grad)[step]", [0, 0.5, 0]),
        ("root = sqrt(grad)\nroot[0] = 3 * grad[2]\nparam -= sum(root)", [0, 0.5, 3.25]),
        ("root = sqrt(grad)\nroot[step % 1] = 0\nparam -= sum(root)", [0, 0.5, 0.25]),
        ("param -= quantile(concatenate([-grad, 9], 0), 0.5)", [-0.5, -0.5, 0]),
    ],
)
def test_derivative_ignores_discarded_elements(body, expected):
    def compute_update(grad):
        params = {"w": mx.zeros(3)}
        return -build_optimizer(body, "").apply_gradients({"w": grad}, params)["w"][0]

    assert_allclose(mx.grad(compute_update)(mx.array([-1.0, 1.0, 4.0])), expected)


@pytest.mark.exhaustive
@make_config_mark(GPU_BACKENDS)
def test_gpu_backend_runs_combined_rule(config):
    check_combined_rule(config)

"""`sibling` and `has_sibling`, against NumPy formulas."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from ml_dtypes import bfloat16

import optdsl
from optdsl import std
from optdsl.compiler import ParameterSpec, emit_source, find_probable_errors
from tests.support.backend_configs import CONFIGS, GPU, make_config_mark, to_numpy

RULES = optdsl.loads("""
optimizer exchange(lr = 0.5):
    if has_sibling("b"):
        param = sibling("b" if matches("*a") else "a").T - lr * grad
    else:
        param -= grad

optimizer add_scale():
    param += sum(sibling("scale"))

transform scale_by_sibling(g):
    return g * sibling("a")
""")
SHAPES = {"x.a": (2, 3), "x.b": (3, 2), "y.a": (2, 4), "y.b": (4, 2), "z.a": (2, 3)}
PARTNERS = {"x.a": "x.b", "x.b": "x.a", "y.a": "y.b", "y.b": "y.a"}


def draw_tree(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def compute_exchange(params, grads):
    return params | {
        name: params[PARTNERS[name]].T - 0.5 * g if name in PARTNERS else params[name] - g
        for name, g in grads.items()
    }


def assert_trees_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, x in to_numpy(actual).items():
        np.testing.assert_allclose(x, expected[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "config",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x == GPU)) for x in CONFIGS],
    ids=str,
)
def test_update_in_place_reads_old_values(config):
    """Six steps on one tree would reach the fast path. `y.b` is frozen."""
    optimizer, expected, grads = RULES.exchange(backend=config.backend), draw_tree(0), draw_tree(1)
    del grads["y.b"]
    params = config.copy_arrays(expected)

    def update_params(gradients):
        optimizer.update(params, gradients)

    if config.compiled:
        captured = [params, optimizer.state]
        update_params = mx.compile(update_params, inputs=captured, outputs=captured)
    for _ in range(6):
        update_params(config.copy_arrays(grads))
        if config.library == "mlx":
            mx.eval(params)
        expected = compute_exchange(expected, grads)
    assert_trees_close(params, expected)


def test_functional_update_and_trace_read_siblings():
    optimizer, params, grads = RULES.exchange(backend="numpy"), draw_tree(0), draw_tree(1)
    expected = compute_exchange(params, grads)
    assert_trees_close(optimizer.apply(grads, params, optimizer.init_state(params))[0], expected)
    (summary,) = optdsl.trace(optimizer, params, grads, steps=1).steps("param", "x.a")
    assert summary.mean == pytest.approx(expected["x.a"].mean())
    assert "exchange" in str(optimizer.explain(params))


def test_closure_evaluation_does_not_change_siblings():
    params, grads = draw_tree(0), draw_tree(1)
    expected = compute_exchange(params, grads)
    optimizer = std.sam(RULES.exchange(), rho=1, backend="numpy")
    optimizer.update(params, grads, closure=lambda: (0.0, grads))
    assert_trees_close(params, expected)


@make_config_mark(CONFIGS[:2])
def test_frozen_sibling_can_change_shape_and_dtype(config):
    optimizer, weight = RULES.add_scale(backend=config.backend), np.zeros(2, np.float32)
    for scale in (np.ones(3, bfloat16), np.full((), 4.0), np.ones(3, bfloat16)):
        optimizer.update({"w": weight, "scale": scale}, {"w": np.ones(2, np.float32)})
    np.testing.assert_array_equal(weight, [10, 10])


def test_frozen_sibling_of_module_is_read_and_differentiable():
    model, optimizer = nn.Module(), RULES.add_scale()
    model.w, model.scale = mx.zeros(2), mx.ones(3)
    model.freeze(keys="scale")
    optimizer.update(model, {"w": mx.ones(2)})
    assert model.w.tolist() == [3, 3]

    def sum_weights(scale):
        params = {"w": mx.zeros(2), "scale": scale}
        return optimizer.apply({"w": mx.ones(2)}, params, None)[0]["w"].sum()

    assert mx.grad(sum_weights)(mx.ones(3)).tolist() == [2, 2, 2]


def test_missing_sibling_raises_at_update_but_passes_check():
    assert find_probable_errors(RULES.add_scale.definition.module) == []
    params = {"x": {"w": np.ones(2), "scale": np.ones(2, np.int32)}, "scale": np.ones(2)}
    with pytest.raises(optdsl.RuleError, match=r"E311.*`scale`, for parameter `x.w`"):
        RULES.add_scale(backend="numpy").update(params, {"x": {"w": np.ones(2)}})


def test_transform_with_sibling_needs_params():
    transform, grads = RULES.scale_by_sibling(backend="numpy"), {"a": np.full(2, 3.0)}
    assert transform.transform(grads, None, {"a": np.full(2, 2.0)})[0]["a"].tolist() == [6, 6]
    with pytest.raises(optdsl.Error, match="needs `params=`"):
        transform.transform(grads, None)


@pytest.mark.parametrize("name", ["exchange", "add_scale"])
def test_emit_rejects_siblings(name):
    resolved = RULES[name]().hyperparameters.resolve_group()
    with pytest.raises(optdsl.Error, match="no standalone source for `w`"):
        emit_source("numpy", resolved.invocation, resolved.numeric_values, ParameterSpec("w", (2,)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('optimizer f():\n    param += sibling("x.w")', "letters, digits and underscores"),
        ("optimizer f():\n    param += sibling(1)", "letters, digits and underscores"),
        ('optimizer f():\n    param -= grad\n    evaluate sibling("w")', "`evaluate` runs on one"),
        ('initializer f():\n    return sibling("w")', "an initializer runs on one"),
    ],
)
def test_invalid_sibling_call_is_reported(text, message):
    (diagnostic,) = find_probable_errors(optdsl.loads(text).f.definition.module)[:1]
    assert message in diagnostic.message

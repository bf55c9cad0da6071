"""With gradient release, `minimize` computes what `update` does, or says why it cannot release."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

import optdsl
from optdsl import std
from optdsl.backends.native import primitive
from tests.runtime.closures.release_problem import (
    WIDTH,
    LayerStack,
    build_step,
    compute_loss,
    create_features,
    shuffle_layers,
    train_model,
)
from tests.support.assertions import assert_allclose, snapshot_bytes
from tests.support.backend_configs import GPU
from tests.support.programs import build_optimizer

ORDER = shuffle_layers(5)
EXHAUSTIVE = pytest.mark.exhaustive
MATRICES = {f"w{index}": np.zeros((WIDTH, WIDTH), np.float32) for index in range(8)}


def create_lagged_adamw(**options):
    return std.lagged_clipped(std.adamw(lr=std.cosine(1e-2, 10), **options), max_norm=0.5)


def assert_minimize_equals_update(create_optimizer, order=ORDER, model_options=None, **options):
    def run_training(uses_minimize):
        model = LayerStack(order, **({"has_bias": True} | (model_options or {})))
        optimizer = create_optimizer()
        result = train_model(model, optimizer, uses_minimize=uses_minimize, **options)
        assert bool(optimizer._engine.last_executable.mode.segments) == uses_minimize
        return result

    assert run_training(uses_minimize=True) == run_training(uses_minimize=False)


@pytest.mark.parametrize(
    ("backend", "is_compiled"),
    [
        ("native", False),
        ("native", True),
        ("mlx", False),
        pytest.param("mlx", True, marks=EXHAUSTIVE),
        pytest.param(GPU.backend, False, marks=EXHAUSTIVE),
    ],
)
def test_results_equal_those_of_update(backend, is_compiled):
    assert_minimize_equals_update(
        lambda: create_lagged_adamw(backend=backend), is_compiled=is_compiled
    )


@pytest.mark.parametrize("is_compiled", [pytest.param(False, marks=EXHAUSTIVE), True])
def test_checkpointed_layers_that_run_twice_give_equal_results(is_compiled):
    assert_minimize_equals_update(
        create_lagged_adamw, ORDER + ORDER[:2], {"is_checkpointed": True}, is_compiled=is_compiled
    )


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=EXHAUSTIVE)])
def test_tied_weights_give_equal_results(is_compiled):
    tied = [("layers.0.weight", "layers.3.weight")]
    assert_minimize_equals_update(lambda: std.sgd(lr=0.1, tied=tied), is_compiled=is_compiled)


@EXHAUSTIVE
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: std.adamw(state_dtype="int4"),
        lambda: std.lagged_clipped(std.adafactor()),
        lambda: std.accumulate(std.lamb(), k=2),
        std.adalomo,
        std.avagrad,
        std.dadapt_adam,
        std.lomo,
        std.muon_adamw,
        std.sgld,
    ],
)
def test_library_rules_give_equal_results(create_optimizer, is_compiled):
    assert_minimize_equals_update(create_optimizer, is_compiled=is_compiled)


@EXHAUSTIVE
def test_reduction_that_a_model_wide_condition_selects_is_stored():
    """The whole plan skips the last reduction unless the condition, which is known later, holds."""
    body = """
input loss
state history = 0
u = grad / (norm(grad) + 1)
u = u / (norm(u) + 1)
param -= lr * u / (1 + abs(history))
if global_norm(grad) > 0.5:
    history += norm(u) + loss
"""

    def run_training(uses_minimize):
        model, optimizer = LayerStack(ORDER), build_optimizer(body)
        for _ in range(2):
            if uses_minimize:
                optimizer.minimize(model, compute_loss, create_features())
            else:
                loss, gradients = nn.value_and_grad(model, compute_loss)(model, create_features())
                optimizer.update(model, gradients, loss=loss)
        return snapshot_bytes([model.parameters(), optimizer.state_dict()])

    assert build_optimizer(body).explain(MATRICES).release_blocker is None
    assert run_training(uses_minimize=True) == run_training(uses_minimize=False)


@EXHAUSTIVE
def test_minimize_and_update_alternate_with_frozen_layers_and_a_new_rate():
    def run_training(methods):
        model, optimizer = LayerStack(ORDER), std.lagged_clipped(std.sgd(lr=0.1))
        for index, uses_minimize in enumerate(methods):
            if index == 2:
                model.layers[1].freeze()
                optimizer.learning_rate = 0.05
            build_step(model, optimizer, uses_minimize)(create_features())
        return snapshot_bytes([model.parameters(), optimizer.state_dict()])

    assert run_training([True, False, True, True, False]) == run_training([False] * 5)


def test_two_steps_in_one_compiled_function():
    model, optimizer = LayerStack(ORDER), std.sgd(lr=0.1)
    run_step, state = build_step(model, optimizer), [model.state, optimizer.state]
    losses = mx.compile(lambda x: [run_step(x), run_step(x)], state, state)(create_features())
    actual = snapshot_bytes([model.parameters(), optimizer.state_dict(), losses])
    assert actual == train_model(LayerStack(ORDER), std.sgd(lr=0.1), 2, uses_minimize=False)


@EXHAUSTIVE
def test_shapeless_step_accepts_other_batch_sizes():
    def run_training(uses_minimize):
        model, optimizer = LayerStack(ORDER), std.sgd(lr=0.1)
        run_step, state = (
            build_step(model, optimizer, uses_minimize),
            [model.state, optimizer.state],
        )
        run_step = mx.compile(run_step, state, state, shapeless=True)
        losses = [run_step(create_features(batch_size=size)) for size in (2, 3)]
        return snapshot_bytes([model.parameters(), losses])

    assert run_training(uses_minimize=True) == run_training(uses_minimize=False)


def test_step_has_a_derivative():
    def compute_updated_sum(scale):
        params = {name: mx.ones((WIDTH, WIDTH)) for name in "abc"}
        std.sgd(lr=0.5).minimize(params, lambda p: scale * sum(x.sum() for x in p.values()))
        return params["a"].mean()

    assert_allclose(mx.grad(compute_updated_sum)(mx.array(2.0)), -0.5)


def test_old_weights_that_the_caller_holds_are_unchanged():
    model, before = LayerStack(ORDER), snapshot_bytes(LayerStack(ORDER).parameters())
    old_weights = model.parameters()
    train_model(model, std.sgd(lr=0.1))
    assert snapshot_bytes(old_weights) == before != snapshot_bytes(model.parameters())


def test_missing_compiler_gives_a_warning_and_the_same_result(monkeypatch):
    expected = train_model(LayerStack(ORDER), std.sgd(lr=0.1, backend="mlx"))
    monkeypatch.setattr(primitive, "_try_load_primitive", lambda: "no compiler was found")
    with pytest.warns(optdsl.OptdslWarning, match="`minimize` holds every gradient, because"):
        assert train_model(LayerStack(ORDER), std.sgd(lr=0.1, backend="mlx")) == expected


@pytest.mark.parametrize(
    ("body", "options", "pattern"),
    [
        (
            "x = 2 * grad\nparam -= x / global_norm(x)",
            {},
            "whole model, at <string>:4: `param -= x /",
        ),
        ("state m = 0\nparam -= m\nm = grad / global_max(grad)", {}, ":5: `m = grad / global_max"),
        ("param -= gradient_at(param + grad)", {}, "evaluates the model again, at <string>:3"),
        ('param -= grad * sibling("w0")', {}, "reads another parameter, at <string>:3"),
        (
            "param -= grad * sum(grad[floor(sum(param))])",
            {},
            "an index is tested for every",
        ),
        ("param -= grad", {"check_finite": True}, "`check_finite` tests every parameter"),
        ("param -= grad", {"backend": "numpy"}, "the `numpy` backend evaluates the gradients"),
    ],
)
def test_explain_names_what_prevents_release(body, options, pattern):
    explanation = build_optimizer(body, **{"backend": "mlx"} | options).explain(MATRICES)
    assert pattern in explanation.release_blocker
    assert f"minimize holds every gradient: {explanation.release_blocker}" in str(explanation)
    assert explanation.live_gradient_bytes == explanation.gradient_bytes == 8 * 4 * WIDTH**2


@pytest.mark.parametrize("name", ["lomo", "adalomo"])
def test_lomo_releases_gradients_unless_it_clips_by_their_norm(name):
    explanation = std[name](clip_grad_value=1, backend="mlx").explain(MATRICES)
    assert explanation.live_gradient_bytes == 2 * 4 * WIDTH**2
    assert "releases gradients, and holds about 524,288 of 2,097,152 bytes" in str(explanation)
    clipping = std[name](clip_grad_norm=1, backend="mlx")
    assert "global_norm(g)" in clipping.explain(MATRICES).release_blocker


def test_rule_with_a_model_wide_reduction_holds_its_gradients():
    def run_training(uses_minimize):
        optimizer = std.clipped(std.sgd(lr=0.1, backend="mlx"))
        return train_model(LayerStack(ORDER), optimizer, uses_minimize=uses_minimize)

    assert run_training(uses_minimize=True) == run_training(uses_minimize=False)


def test_lagged_clip_survives_a_non_finite_gradient():
    optimizer = std.lagged_clipped(std.sgd(lr=1, backend="numpy"))
    params = {"a": np.zeros(1), "b": np.zeros(1)}
    # The first step divides by each tensor's norm, and the next two by its global norm, 5.
    for a, b, expected in [(3, 4, [-1, -1]), (np.nan, 1, [-1, -1.2]), (2, 50, [-1.4, -2.2])]:
        optimizer.update(params, {"a": np.full(1, float(a)), "b": np.full(1, float(b))})
        assert_allclose(np.concatenate(list(params.values())), expected)

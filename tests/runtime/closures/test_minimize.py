"""`minimize` differentiates a loss function, and supplies the input `loss` and the closure."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten, tree_map

import optdsl
from optdsl import std
from tests.support.assertions import assert_allclose, snapshot_bytes
from tests.support.programs import build_optimizer

BODY = "input loss\nparam -= lr / loss * gradient_at(param + 0.5 * grad)"
FEATURES = mx.array(np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32))


def build_model():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3), nn.Linear(3, 2))


def compute_loss(model, features):
    outputs = model(features)
    return mx.mean((outputs - features[:, :2]) ** 2), outputs


def assert_trees_close(actual, expected):
    for (_, x), (_, y) in zip(tree_flatten(actual), tree_flatten(expected), strict=True):
        assert_allclose(x, np.array(y), atol=1e-5)


def run_reference_step(model):
    """Return the loss. Only the first pass changes the running statistics."""
    differentiate = nn.value_and_grad(model, compute_loss)
    (loss, _), gradients = differentiate(model, FEATURES)
    saved, weights = model.parameters(), model.trainable_parameters()
    model.update(tree_map(lambda w, g: w + 0.5 * g, weights, gradients))
    _, gradients = differentiate(model, FEATURES)
    model.update(saved)
    model.update(tree_map(lambda w, g: w - 0.1 / loss * g, weights, gradients))
    return loss


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_module_matches_manual_steps(is_compiled):
    model, reference, optimizer = build_model(), build_model(), build_optimizer(BODY, lr=0.1)

    def run_step(features):
        return optimizer.minimize(model, compute_loss, features)

    if is_compiled:
        optimizer.init(model)
        state = [model.state, optimizer.state]
        run_step = mx.compile(run_step, inputs=state, outputs=state)
    for _ in range(3):
        loss, outputs = run_step(FEATURES)
        assert outputs.shape == (6, 2)
        assert_allclose(loss, run_reference_step(reference).item())
    assert_trees_close(model.parameters(), reference.parameters())


def test_compiled_step_receives_new_batches():
    model, optimizer = nn.Linear(1, 1, bias=False), build_optimizer(BODY, lr=0.1)
    model.weight, expected = mx.ones((1, 1)), 1
    optimizer.init(model)
    state = [model.state, optimizer.state]
    run_step = mx.compile(
        lambda x: optimizer.minimize(model, lambda m: m(x).sum()), inputs=state, outputs=state
    )
    for x in (2.0, 3.0, 4.0):
        assert_allclose(run_step(mx.array([x])), expected * x)
        expected -= 0.1 / expected
    assert_allclose(model.weight, expected)


def test_plain_tree_and_rule_without_closure():
    params, optimizer = {"w": mx.array([1.0, -2.0])}, std.sgd(lr=0.25)
    loss = optimizer.minimize(params, lambda p, scale: scale * mx.sum(p["w"] ** 2), 3)
    assert (loss.item(), params["w"].tolist()) == (15, [-0.5, 1])


def test_keywords_are_inputs():
    params = {"w": mx.array([1.0])}
    optimizer = build_optimizer("input loss\ninput rate\nparam -= rate * loss * grad")
    optimizer.minimize(params, lambda p: mx.sum(2 * p["w"]), rate=0.5)
    assert params["w"].tolist() == [-1]


def test_hessian_product_passes_through_convolution_and_embedding():
    """MLX has no `jvp` for either. The expected value is a central difference."""
    mx.random.seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(4, 3, 2), nn.LayerNorm(3))

    def compute_cross_entropy(model):
        logits = model(mx.array([[1, 2, 3, 1]]))
        return nn.losses.cross_entropy(logits, mx.array([[0, 2, 1]]), reduction="mean")

    def compute_gradients(shift):
        model.update(tree_map(lambda w, v: w + shift * v, weights, vector))
        return nn.value_and_grad(model, compute_cross_entropy)(model)[1]

    weights = vector = model.parameters()
    vector = compute_gradients(0)
    build_optimizer("param = hessian_product(grad)").minimize(model, compute_cross_entropy)
    products = tree_flatten(model.parameters())
    ahead, behind = (dict(tree_flatten(compute_gradients(shift))) for shift in (1e-4, -1e-4))
    for name, product in products:
        expected = np.array(ahead[name] - behind[name]) / 2e-4
        assert_allclose(product, expected, atol=0.01 * abs(expected).max())


@pytest.mark.parametrize(
    ("model", "loss_fn", "inputs", "pattern"),
    [
        ({"w": np.ones(2)}, sum, {}, "must be a module or a tree of MLX arrays; for NumPy"),
        ({"w": mx.ones(2)}, 3, {}, "`loss_fn` must be a function"),
        ({"w": mx.ones(2)}, sum, {"closure": sum}, "takes no `closure`"),
    ],
)
def test_invalid_arguments_are_rejected(model, loss_fn, inputs, pattern):
    before = snapshot_bytes(model)
    with pytest.raises(optdsl.Error, match=pattern):
        std.sgd().minimize(model, loss_fn, **inputs)
    assert snapshot_bytes(model) == before

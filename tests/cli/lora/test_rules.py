"""Rules, their arguments and their evaluation weights."""

import shlex
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

pytest.importorskip("mlx_lm")

import mlx_lm
from mlx_lm.tuner import datasets, trainer

from tests.cli.lora.results import assert_close, list_losses, read_adapters, read_checkpoint_section
from tests.cli.lora.tiny_model import WORDS, write_records

# It uses the loss and each kind of evaluation, and is cheap to compile.
SECOND_ORDER_RULE = """
optimizer second_order(lr = 0.1):
    input loss
    ahead = param + 0.1 * grad
    param -= lr * (gradient_at(ahead) * loss + hessian_product(grad) * loss_at(ahead))
"""


def compute_step(run_lora, flags, **overrides):
    """Return the first update of the adapters."""
    run_lora("--train --iters 0 --overwrite")
    initial = read_adapters()
    run_lora(f"--train --iters 1 --overwrite {flags}", **overrides)
    return {name: array - initial[name] for name, array in read_adapters().items()}


def test_clipping_limits_global_norm(run_lora, eager):
    flags = "--optimizer sgd --learning-rate 1"
    step = compute_step(run_lora, flags)
    norm = np.sqrt(sum(np.sum(x**2) for x in step.values()))
    clipped = compute_step(run_lora, f"{flags} --max-grad-norm {norm / 4}")
    assert_close(clipped, {name: x / 4 for name, x in step.items()}, tolerance=1e-6)


@pytest.mark.parametrize(
    ("flags", "overrides"),
    [
        ("--learning-rate 0.25", {}),
        ("--set 'lr=cosine(0.25, 10)'", {}),
        ("--optimizer 'clipped(lion(lr=0.25))'", {}),
        ("""--set 'param_groups={"*lora_b": {"lr": 0.25}}'""", {}),
        ("", {"lr_schedule": {"name": "cosine_decay", "arguments": [0.25, 10]}}),
        ("", {"optimizer_config": {"lion": {"param_groups": {"*_b": {"lr": "cosine(0.25, 9)"}}}}}),
    ],
)
def test_flags_and_yaml_set_learning_rate(flags, overrides, run_lora, eager):
    step = compute_step(run_lora, f"{flags} --set backend=mlx", optimizer="lion", **overrides)
    np.testing.assert_allclose(np.abs(step["model.layers.1.mlp.down_proj.lora_b"]), 0.25)


def test_mlx_optimizer_takes_options_and_groups(run_lora, eager):
    config = {"adam": {"state_dtype": "int8", "param_groups": {"*lora_b": {"lr": 0}}}}
    step = compute_step(run_lora, "--set backend=mlx", optimizer_config=config)
    assert not step["model.layers.1.mlp.down_proj.lora_b"].any()
    state = read_checkpoint_section("adapters", "optimizer")
    assert {mx.int8, mx.uint8} & {array.dtype for array in state.values()}


def test_rule_keeps_its_default_learning_rate(run_lora, eager):
    assert "lr=0.0001" in run_lora("--train --iters 0 --optimizer lion").get_row("rule")


def test_validation_and_adapters_use_evaluation_weights(run_lora, eager):
    # With this decay, the average stays at the initial weights.
    flags = "--train --iters 3 --steps-per-eval 2 --val-batches -1 --set backend=mlx"
    averaged = run_lora(flags, optimizer="ema(sgd(lr=1), decay=0.999999)")
    plain = run_lora(f"{flags} --adapter-path plain", optimizer="sgd(lr=1)")
    initial_loss, *later_losses = list_losses(plain, "validation")
    assert initial_loss not in later_losses
    assert list_losses(averaged, "validation") == [initial_loss] * 3
    assert list_losses(averaged, "train") == list_losses(plain, "train")
    assert_close(read_checkpoint_section("adapters", "weights"), read_adapters("plain"))
    run_lora("--train --iters 0 --adapter-path initial")
    assert_close(read_adapters(), read_adapters("initial"))


def compute_expected_adapters(run_lora, step_count):
    """Apply `SECOND_ORDER_RULE` with MLX, to batches of the whole training set."""
    run_lora("--train --iters 0 --adapter-path initial")
    model, tokenizer = mlx_lm.load("model", adapter_path="initial")
    dataset = datasets.CacheDataset(datasets.load_local_dataset(Path("data"), tokenizer, None)[0])
    (batch,) = trainer.iterate_batches(dataset, len(dataset), 10)
    names = list(read_adapters("initial"))
    weights = [dict(tree_flatten(model.parameters()))[name] for name in names]

    def compute_loss(weights):
        model.load_weights(list(zip(names, weights, strict=True)), strict=False)
        return trainer.default_loss(model, *batch)[0]

    differentiate = mx.value_and_grad(compute_loss)
    for _ in range(step_count):
        loss, gradients = differentiate(weights)
        ahead = [w + 0.1 * g for w, g in zip(weights, gradients, strict=True)]
        loss_ahead, gradients_ahead = differentiate(ahead)
        _, products = mx.vjp(lambda *x: differentiate(list(x))[1], weights, gradients)
        terms = zip(weights, gradients_ahead, products, strict=True)
        weights = [w - 0.1 * (g * loss + product * loss_ahead) for w, g, product in terms]
    return dict(zip(names, weights, strict=True))


@pytest.mark.parametrize(
    "flags",
    ["--batch-size 6 --iters 2", "--grad-accumulation-steps 3 --iters 6 --grad-checkpoint"],
    ids=["compiled", "accumulated"],
)
def test_closure_evaluates_whole_window(flags, run_lora, write_file):
    expected = compute_expected_adapters(run_lora, 2)
    run_lora(f"--train {flags} --optimizer {shlex.quote(write_file(SECOND_ORDER_RULE))}")
    assert_close(read_adapters(), expected, tolerance=1e-6)


@pytest.mark.exhaustive
def test_hessian_input_estimates_gauss_newton_diagonal(run_lora, write_file, eager):
    write_records(Path("data/train.jsonl"), [{"text": "w1 w2 w3"}] * 2)
    write_file("optimizer probe():\n    input hessian like param\n    param += hessian\n")
    run_lora("--train --iters 0 --adapter-path initial")
    run_lora("--train --iters 100 --grad-accumulation-steps 100 --optimizer rule.opt")
    model, tokenizer = mlx_lm.load("model", adapter_path="initial")
    tokens = mx.array([[*tokenizer.encode("w1 w2 w3"), tokenizer.eos_token_id]])
    layer = model.layers[1].mlp.down_proj

    def compute_log_probability(weight, index):
        layer.lora_b = weight
        return nn.log_softmax(model(tokens))[0, *index]

    # For cross-entropy, the Gauss-Newton matrix is the Fisher information.
    differentiate, initial = mx.value_and_grad(compute_log_probability), layer.lora_b
    terms = (differentiate(initial, index) for index in np.ndindex(tokens.size, len(WORDS)))
    expected = sum(mx.exp(value) * (gradient**2).sum() for value, gradient in terms) / tokens.size
    actual = read_adapters()["model.layers.1.mlp.down_proj.lora_b"].sum()
    assert actual == pytest.approx(expected.item(), rel=0.2)


def test_sophia_trains_inside_compile(run_lora):
    step = compute_step(run_lora, "--optimizer 'sophia(lr=0.25)'")
    # The estimate is 0 in the first update, which is therefore clipped.
    np.testing.assert_allclose(np.abs(step["model.layers.1.mlp.down_proj.lora_b"]), 0.25)


def test_summary_estimates_memory_before_first_step(run_lora, eager):
    result = run_lora("--train --iters 1 --plot losses.png")
    # Two float32 matrices of 32 x 2, and two moments for each.
    assert "gradients 512 bytes, optimizer state 1.0 kB" in result.get_row("memory")
    assert result.out.index("memory  ") < result.out.index("iteration")
    assert Path("losses.png").read_bytes().startswith(b"\x89PNG")

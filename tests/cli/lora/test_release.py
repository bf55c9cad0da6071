"""`optdsl lora` updates during the backward pass, unless a setting needs all gradients."""

import itertools
from types import SimpleNamespace

import mlx.core as mx
import pytest

pytest.importorskip("mlx_lm")

from optdsl import std
from optdsl.cli.lora import run
from optdsl.cli.lora.arguments import DEFAULTS
from optdsl.integrations.lora.step import TrainingStep
from optdsl.integrations.lora.upstream import lm_trainer
from optdsl.runtime.closures import release
from tests.cli.lora.results import (
    assert_close,
    assert_same_run,
    list_losses,
    read_adapters,
    read_checkpoint_section,
)
from tests.runtime.closures.release_problem import LayerStack, create_features, measure_extra_bytes

FLAGS = "--train --iters 3 --fine-tune-type full --num-layers 2 --optimizer adamw"


@pytest.fixture(autouse=True)
def released_steps(monkeypatch):
    """Divides the tiny model into segments, and lists the steps that release gradients."""
    from optdsl.backends.native.backward_pass import BackwardPass

    steps, order_updates = [], BackwardPass.order_updates

    def record_step(backward_pass, segments, results):
        steps.append(segments)
        order_updates(backward_pass, segments, results)

    monkeypatch.setattr(release, "_MIN_SEGMENT_BYTES", 1 << 12)
    monkeypatch.setattr(BackwardPass, "order_updates", record_step)
    return steps


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.exhaustive)])
def execution_mode(request):
    if request.param == "eager":
        request.getfixturevalue("eager")


@pytest.fixture
def run_holding(run_lora, released_steps, monkeypatch):
    """A function that trains without release, into the directory `holding`."""

    def run_command(flags):
        with monkeypatch.context() as patch:
            patch.setattr(run, "describe_release_blocker", lambda *_: "of a test")
            result = run_lora(f"{flags} --adapter-path holding")
        assert not released_steps
        return result

    return run_command


def test_release_gives_the_same_weights(run_lora, run_holding, released_steps, execution_mode):
    holding, releasing = run_holding(FLAGS), run_lora(FLAGS)
    assert "released in the backward pass" in releasing.out
    assert released_steps
    assert list_losses(releasing, "train") == list_losses(holding, "train") != []
    assert_close(read_adapters(), read_adapters("holding"), tolerance=0)


def test_non_finite_loss_skips_the_whole_update(run_lora, run_holding, monkeypatch, execution_mode):
    accumulate_batch, iterations = TrainingStep.accumulate_batch, itertools.cycle(range(1, 5))

    def accumulate_masked_batch(step, batch):
        """A batch without target tokens has the loss 0 / 0."""
        tokens, lengths = batch
        return accumulate_batch(step, (tokens, lengths * (next(iterations) not in (1, 3))))

    monkeypatch.setattr(TrainingStep, "accumulate_batch", accumulate_masked_batch)
    run_holding(FLAGS.replace("--iters 3", "--iters 4"))
    assert run_lora(FLAGS).out.count("skipped the update") == 2
    run_lora("--resume --iters 4", num_layers=2)
    assert read_checkpoint_section("adapters", "optimizer")["step"] == 2
    assert_same_run("adapters", "holding")


def test_non_finite_gradient_is_zeroed_and_stops_the_run(run_lora, monkeypatch, execution_mode):
    default_loss = lm_trainer.default_loss

    def compute_loss(model, *batch):
        """The added term is 0, and its gradient is NaN."""
        loss, token_count = default_loss(model, *batch)
        return loss + mx.sqrt(0 * model.layers[-1].mlp.up_proj.weight[0, 0]), token_count

    monkeypatch.setattr(lm_trainer, "default_loss", compute_loss)
    result = run_lora(f"{FLAGS} --max-skipped-updates 1", status=1)
    assert result.out.count("replaced the gradients that are not finite by 0") == 2
    assert "2 consecutive updates" in result.err
    state = read_checkpoint_section("adapters", "optimizer")
    assert all(mx.isfinite(array).all() for array in state.values())
    (zero_name,) = (name for name, x in state.items() if name.endswith("/v") and not x.any())
    assert "1.mlp.up_proj" in zero_name


def test_guard_holds_few_gradients_and_old_weights(monkeypatch, execution_mode):
    monkeypatch.setattr(lm_trainer, "default_loss", lambda model, x: (model(x).sum(), mx.array(1)))
    model, optimizer = LayerStack(range(24)), std.sgd()
    optimizer.init(model)
    settings = SimpleNamespace(**DEFAULTS | {"grad_accumulation_steps": 1})
    step = TrainingStep(model, optimizer, settings, releases_gradients=True)
    extra_bytes = measure_extra_bytes(step.accumulate_batch, (create_features(),), list)
    assert extra_bytes < release.count_model_bytes(model) / 5


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--grad-accumulation-steps 3", "sums them"), ("--max-grad-norm 1", "needs their norm")],
)
def test_summary_names_the_setting_that_holds_gradients(
    run_lora, eager, released_steps, flags, cause
):
    assert cause in " ".join(run_lora(f"{FLAGS} {flags}").out.split())
    assert not released_steps


@pytest.mark.exhaustive
def test_failed_trace_saves_the_previous_step(run_lora, monkeypatch):
    def raise_error(*_):
        raise ValueError("unsupported batch")

    monkeypatch.setattr(lm_trainer, "default_loss", raise_error)
    result = run_lora(FLAGS, status=1)
    assert "unsupported batch" in result.err
    assert read_checkpoint_section("adapters", "optimizer")["step"] == 0

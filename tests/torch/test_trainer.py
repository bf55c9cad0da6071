"""Hugging Face's `Trainer`, on a tiny model that needs no download."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from optdsl import std  # noqa: E402
from optdsl.torch import Optimizer  # noqa: E402
from tests.torch.support import assert_same_weights  # noqa: E402


@pytest.fixture(autouse=True)
def disable_monitor_thread(monkeypatch):
    """tqdm's thread outlives the test, and a second thread disables some of MLX's fast paths."""
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)


def run_trainer(output_directory, create_optimizer, checkpoint=None):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=6,
        save_steps=3,
        warmup_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=examples,
        eval_dataset=examples[:2],
        optimizers=(create_optimizer(model), None),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return model


def test_trainer_matches_pytorch_and_resumes(tmp_path):
    def create_optimizer(model):
        return Optimizer(model, std.adamw(lr=0.01))

    model = run_trainer(tmp_path / "first", create_optimizer)
    expected = run_trainer(tmp_path / "torch", lambda x: torch.optim.AdamW(x.parameters(), 0.01))
    assert_same_weights(model, expected, 1e-5)
    resumed = run_trainer(tmp_path / "second", create_optimizer, tmp_path / "first/checkpoint-3")
    assert_same_weights(resumed, model, 0)


@pytest.mark.exhaustive
def test_schedule_free_run_resumes(tmp_path):
    def create_optimizer(model):
        return Optimizer(model, std.schedule_free_adamw(lr=0.01))

    model = run_trainer(tmp_path / "first", create_optimizer)
    resumed = run_trainer(tmp_path / "second", create_optimizer, tmp_path / "first/checkpoint-3")
    assert_same_weights(resumed, model, 0)

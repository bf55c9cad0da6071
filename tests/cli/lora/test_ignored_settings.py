"""A setting that has no effect gives a warning, and a failed evaluation loses no training."""

from pathlib import Path

import pytest

pytest.importorskip("mlx_lm")

from optdsl.integrations.lora.upstream import lm_trainer
from tests.cli.lora.results import assert_close, read_adapters
from tests.cli.lora.tiny_model import write_records

ADAMW_CONFIG = {"optimizer_config": {"adamw": {"weight_decay": 0.3}}}


@pytest.mark.parametrize(
    ("flags", "overrides", "message"),
    [
        ("--optimizer 'ema(adamw())'", ADAMW_CONFIG, "belong in `optimizer_config.ema`"),
        ("--optimizer adam", ADAMW_CONFIG, ""),
        ("--optimizer adafactor --learning-rate 0.1", {}, "--set relative_step=false"),
        ("--optimizer adafactor --learning-rate 0.1 --set relative_step=false", {}, ""),
        ("", {"lora_parameters": {"keys": ["mlp.up_proj", "q_proj"]}}, "has `q_proj`, which"),
        ("", {"lora_parameters": {"keys": ["mlp.up_proj", "model.embed_tokens"]}}, ""),
    ],
)
@pytest.mark.filterwarnings("default::optdsl.OptdslWarning")
def test_ignored_setting_gives_warning(flags, overrides, message, run_lora, eager):
    result = run_lora(f"--train --iters 0 {flags}", **overrides)
    assert message in result.err
    assert result.err.count("warning:") == bool(message)


def test_resume_warns_about_new_resume_adapter_file(run_lora, eager):
    run_lora("--train --iters 0")
    result = run_lora("--resume --iters 0 --resume-adapter-file other.safetensors")
    assert "`resume_adapter_file` has no effect" in result.err


@pytest.mark.filterwarnings("default::optdsl.OptdslWarning")
def test_frozen_weights_of_resume_adapter_file_are_saved_or_reported(run_lora, eager):
    flags = "--train --fine-tune-type full --optimizer sgd --learning-rate 0.1"
    run_lora(f"{flags} --iters 1 --num-layers 2 --adapter-path first")
    initial_weights = "--iters 0 --resume-adapter-file first/adapters.safetensors"
    run_lora(f"{flags} {initial_weights} --num-layers 1")
    assert_close(read_adapters(), read_adapters("first"), tolerance=0)
    result = run_lora(f"--train {initial_weights} --adapter-path lora")
    assert "which the saved adapters will lack" in result.err
    run_lora("--test --adapter-path lora")


def test_failed_validation_saves_checkpoint(run_lora, monkeypatch, eager):
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "steps_per_eval": 3, "iters": 4}
    run_lora("--train --adapter-path expected", **settings)
    evaluate, calls = lm_trainer.evaluate, []

    def fail_second_validation(*arguments, **keywords):
        calls.append(loss := evaluate(*arguments, **keywords))
        if len(calls) == 2:
            raise RuntimeError("[malloc] Unable to allocate")
        return loss

    monkeypatch.setattr(lm_trainer, "evaluate", fail_second_validation)
    assert "`data/valid.jsonl`: [malloc]" in run_lora("--train", status=1, **settings).err
    assert run_lora("--resume", **settings).get_row("resume") == "from iteration 2"
    assert_close(read_adapters(), read_adapters("expected"), tolerance=0)


def test_invalid_test_record_is_named(run_lora, eager):
    write_records(Path("data/test.jsonl"), [{"text": "w1"}, {"text": ""}])
    result = run_lora("--test --adapter-path ''", status=1)
    assert "cannot tokenize record 2 of `data/test.jsonl`" in result.err


def test_summary_names_lr_schedule(run_lora, eager):
    schedule = {"name": "cosine_decay", "arguments": [0.1, 10]}
    assert "lr=lr_schedule," in run_lora("--train --iters 0", lr_schedule=schedule).get_row("rule")

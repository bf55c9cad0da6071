"""With the same settings, `optdsl lora` trains what `mlx_lm.lora` trains."""

import json
import re
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

pytest.importorskip("mlx_lm")

import mlx_lm
from mlx_lm import fuse, lora
from mlx_lm.tuner import callbacks

from optdsl import std
from tests.cli.lora.results import assert_close, read_adapters, read_checkpoint_section
from tests.cli.lora.tiny_model import write_model

SCHEDULE = {"name": "cosine_decay", "arguments": [1e-2, 6, 1e-3], "warmup": 2}
DROPOUT = {"rank": 2, "scale": 2.0, "dropout": 0.2, "keys": ["mlp.down_proj"]}
CASES = {
    "qlora": {"model": "quantized", "mask_prompt": True, "seed": 3},
    "dora": {"fine_tune_type": "dora", "optimizer": "sgd", "grad_accumulation_steps": 2},
    "full": {"fine_tune_type": "full", "optimizer": "sgd", "grad_checkpoint": True},
    "schedule": {"optimizer": "AdamW", "lr_schedule": SCHEDULE, "lora_parameters": DROPOUT},
    "optimizer_config": {
        "optimizer": "adamw",
        "optimizer_config": {"adamw": {"betas": [0.8, 0.9], "weight_decay": 0.5}},
    },
    "adafactor": {"optimizer": "adafactor"},
    "muon": {"optimizer": "muon"},
}


@pytest.fixture
def run_script(monkeypatch, capsys):
    """A function that runs one of mlx-lm's commands, and returns its output."""

    def run_module(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *arguments])
        module.main()
        return capsys.readouterr().out

    return run_module


@pytest.fixture
def compare_runs(run_lora, run_script):
    def run_both(**overrides):
        # Seven iterations span three epochs, and validation draws from the same generator.
        settings = {"iters": 7, "steps_per_eval": 2, "save_every": 3, "learning_rate": 1e-2}
        result = run_lora("--train", **settings | overrides)
        run_script(lora, "--train", "-c", "config.yaml", "--adapter-path", "expected")
        for filename in ("adapters.safetensors", "0000003_adapters.safetensors"):
            assert_close(read_adapters("adapters", filename), read_adapters("expected", filename))
        early, final = read_adapters("adapters", filename), read_adapters()
        assert max(np.abs(final[name] - early[name]).max() for name in final) > 1e-4
        return result

    return run_both


def test_compiled_lora_matches_mlx_lm(compare_runs):
    compare_runs()


@pytest.mark.parametrize("case", CASES)
def test_adapters_match_mlx_lm(case, compare_runs, eager):
    write_model(Path("quantized"), is_quantized=True)
    compare_runs(**CASES[case])


def test_resume_adapter_file_matches_mlx_lm(compare_runs, run_lora, eager):
    run_lora("--train --iters 2 --learning-rate 0.1 --adapter-path first")
    compare_runs(resume_adapter_file="first/adapters.safetensors")


@pytest.mark.parametrize("fine_tune_type", ["lora", "dora", "full"])
def test_mlx_lm_loads_and_fuses_result(fine_tune_type, run_lora, run_script, eager):
    run_lora("--train --iters 2 --optimizer sgd --learning-rate 1", fine_tune_type=fine_tune_type)
    model, tokenizer = mlx_lm.load("model", adapter_path="adapters")
    assert isinstance(mlx_lm.generate(model, tokenizer, "w1 w2", max_tokens=2), str)
    run_script(fuse, "--model", "model", "--adapter-path", "adapters", "--save-path", "fused")
    tokens = mx.array([[4, 5, 6]])
    np.testing.assert_allclose(mlx_lm.load("fused")[0](tokens), model(tokens), atol=1e-4)
    assert mx.abs(mlx_lm.load("model")[0](tokens) - model(tokens)).max() > 1e-3


def test_test_loss_matches_mlx_lm(run_lora, run_script, eager):
    flags = "--test --test-batches 2"
    outputs = [
        run_lora(f"--train --iters 2 --learning-rate 0.1 {flags}").out,
        run_lora(flags).out,
        run_script(lora, "-c", "config.yaml", *flags.split()),
        run_lora(f"{flags} --adapter-path ''").out,
    ]
    *losses, base_loss = (re.search(r"Test loss .*", output)[0] for output in outputs)
    assert losses == [losses[0]] * 3
    assert base_loss != losses[0]


def test_callback_receives_mlx_lm_reports(run_lora, run_script, monkeypatch, eager):
    runs = []

    class RecordingCallback(callbacks.TrainingCallback):
        def __init__(self, project_name, **_):
            assert project_name == "project"
            runs.append({"train": [], "validation": []})
            self.on_train_loss_report = runs[-1]["train"].append
            self.on_val_loss_report = runs[-1]["validation"].append

    monkeypatch.setitem(callbacks.SUPPORT_CALLBACK, "mock", RecordingCallback)
    settings = {"iters": 5, "steps_per_report": 2, "steps_per_eval": 4, "lr_schedule": SCHEDULE}
    run_lora("--train", report_to="mock", project_name="project", **settings)
    run_script(lora, "--train", "-c", "config.yaml", "--adapter-path", "expected")
    actual, expected = runs
    for report, expected_report in zip(actual["train"], expected["train"], strict=True):
        assert report.keys() == expected_report.keys()
        for key in ("iteration", "train_loss", "learning_rate", "trained_tokens"):
            assert report[key] == pytest.approx(expected_report[key], rel=1e-5)
    # The last validation follows the last update here, and precedes it in mlx-lm.
    assert [report["iteration"] for report in actual["validation"]] == [0, 3, 5]
    losses = [[report["val_loss"] for report in run["validation"][:2]] for run in runs]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_config_has_every_mlx_lm_setting(run_lora, eager):
    run_lora("--train --iters 0", clear_cache_threshold="2GB")
    config = json.loads(Path("adapters/adapter_config.json").read_text())
    assert config.keys() >= lora.CONFIG_DEFAULTS.keys()
    assert config["clear_cache_threshold"] == 2_000_000_000


def test_help_lists_every_mlx_lm_flag(run_cli):
    flags = {flag for action in lora.build_parser()._actions for flag in action.option_strings}
    assert flags <= set(re.findall(r"-[\w-]+", run_cli("lora", "--help").out))


@pytest.mark.parametrize(
    ("flags", "dtype"), [("", mx.bfloat16), ("--set state_dtype=float32", mx.float32)]
)
def test_state_of_16_bit_weights_has_16_bits_by_default(flags, dtype, run_lora, eager):
    shutil.rmtree("model")
    write_model(Path("model"), mx.bfloat16)
    run_lora(f"--train --iters 1 --fine-tune-type full {flags}")
    state = read_checkpoint_section("adapters", "optimizer")
    assert {x.dtype for name, x in state.items() if ":" in name and x.ndim} == {dtype}


def test_optimizer_works_in_mlx_lm_train_function(run_script, write_config, monkeypatch):
    flags = [*write_config(iters=4, learning_rate=1e-2), "--train"]
    run_script(lora, *flags, "--adapter-path", "expected")
    optimizer = std.adam(1e-2, bias_correction=False)
    monkeypatch.setattr(lora.optim, "Adam", lambda learning_rate: optimizer)
    run_script(lora, *flags)
    assert optimizer.last_backend in ("native", "metal", "cuda")
    assert_close(read_adapters(), read_adapters("expected"))

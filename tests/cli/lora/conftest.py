import json
import shlex
from pathlib import Path

import mlx.core as mx
import pytest

BASE_CONFIG = {
    "model": "model",
    "data": "data",
    "num_layers": 1,
    "batch_size": 2,
    "val_batches": 1,
    "max_seq_length": 10,
    "steps_per_report": 1,
    "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": ["mlp.down_proj"]},
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """Writes `model` and `data` to the working directory."""
    from mlx_lm.models.llama import TransformerBlock

    from tests.cli.lora.tiny_model import write_data, write_model

    # mlx-lm's `grad_checkpoint` modifies the class, and both commands set the variable.
    monkeypatch.setattr(TransformerBlock, "__call__", TransformerBlock.__call__)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    # tqdm's monitor thread would outlive the test, and make later eager steps copy their state.
    monkeypatch.setattr("tqdm.std.tqdm.monitor_interval", 0)
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model")
    write_data(tmp_path / "data")


@pytest.fixture
def eager():
    """Saves the C++ compilation that `mx.compile` runs for each fused expression on the CPU."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def write_config():
    """A function that writes `BASE_CONFIG` with overrides, and returns the flags that select it."""

    def write_overrides(**overrides):
        Path("config.yaml").write_text(json.dumps(BASE_CONFIG | overrides))
        return ["--config", "config.yaml"]

    return write_overrides


@pytest.fixture
def run_lora(run_cli, write_config):
    """A function that runs the command with flags. Its keywords are YAML keys."""

    def run_command(flags, status=0, **overrides):
        return run_cli("lora", *write_config(**overrides), *shlex.split(flags), status=status)

    return run_command

"""Checkpoints, `--resume`, signals and the guard against non-finite updates."""

import os
import shutil
import signal
from pathlib import Path

import mlx.core as mx
import pytest

pytest.importorskip("mlx_lm")

from optdsl.cli.lora.display import TerminalReporter
from optdsl.integrations.lora import checkpoint
from optdsl.integrations.lora.upstream import lm_trainer
from tests.cli.lora.results import (
    assert_close,
    assert_same_run,
    list_losses,
    read_adapters,
    read_checkpoint_section,
)
from tests.cli.lora.tiny_model import write_model, write_records

SETTINGS = {
    "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.2, "keys": ["mlp.down_proj"]},
    "lr_schedule": {"name": "cosine_decay", "arguments": [1e-2, 6]},
    "grad_accumulation_steps": 2,
    "steps_per_eval": 3,
    "steps_per_report": 4,
}


def read_files(directory="adapters"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_compiled_run_resumes_bit_for_bit_from_any_iteration(run_lora, run_cli):
    expected = run_lora("--train --iters 12 --adapter-path expected", **SETTINGS)
    run_lora("--train --iters 1", **SETTINGS)
    # These end inside a window, at the end of an epoch, and inside an epoch.
    for iteration_count in (5, 6, 10, 12):
        result = run_cli("lora", "--resume", "--iters", iteration_count)
    assert result.get_row("resume") == "from iteration 10; iters is 12 (was 10)"
    assert_same_run("adapters", "expected")
    for kind in ("train", "validation"):
        assert list_losses(result, kind)[-1] == list_losses(expected, kind)[-1]
    histories = [checkpoint.load_checkpoint(Path(x)).history for x in ("adapters", "expected")]
    assert histories[0] == histories[1]


@pytest.mark.parametrize(
    ("rule", "signal_number", "method", "iteration", "last_iteration"),
    [
        ("schedule_free_adamw", signal.SIGINT, "report_iteration", 5, 5),
        ("sam(sgd(momentum=0.9))", signal.SIGTERM, "report_validation_loss", 2, 3),
    ],
)
def test_signal_saves_checkpoint(
    rule, signal_number, method, iteration, last_iteration, run_lora, monkeypatch, eager
):
    """The first run stops in a validation, and the second after a batch inside a window."""
    settings = SETTINGS | {"optimizer": rule, "iters": 8}
    run_lora("--train --adapter-path expected", **settings)

    def send_signal(_, report):
        if iteration == (report["iteration"] if isinstance(report, dict) else report):
            signal.raise_signal(signal_number)

    handler = signal.getsignal(signal_number)
    with monkeypatch.context() as patch:
        patch.setattr(TerminalReporter, method, send_signal)
        result = run_lora("--train", status=128 + signal_number, **settings)
    assert f"iteration {last_iteration}  saved to adapters" in result.out
    assert "--resume" in result.out
    assert signal.getsignal(signal_number) is handler
    run_lora("--train --resume", **settings)
    assert_same_run("adapters", "expected")


def test_failed_batch_saves_checkpoint(run_lora, monkeypatch, eager):
    run_lora("--train --iters 6 --adapter-path expected", **SETTINGS)
    default_loss, calls = lm_trainer.default_loss, []

    def fail_fourth_batch(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise RuntimeError("[malloc] Unable to allocate")
        return default_loss(*arguments)

    monkeypatch.setattr(lm_trainer, "default_loss", fail_fourth_batch)
    result = run_lora("--train --iters 6", status=1, **SETTINGS)
    assert "a batch of shape (2, 10): [malloc]" in result.err
    run_lora("--resume", **SETTINGS)
    assert_same_run("adapters", "expected")


@pytest.mark.parametrize("failed_write", [1, 2])
def test_failed_save_leaves_resumable_run(failed_write, run_lora, monkeypatch, eager):
    run_lora("--train --iters 6 --adapter-path expected", **SETTINGS)
    run_lora("--train --iters 2", **SETTINGS)
    filenames, save_safetensors, calls = set(read_files()), mx.save_safetensors, []

    def write_partially(file, *arguments):
        save_safetensors(file, *arguments)
        calls.append(file)
        if len(calls) == failed_write:
            file.truncate(20)
            raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch:
        patch.setattr(mx, "save_safetensors", write_partially)
        assert "cannot write" in run_lora("--resume --iters 4", status=1, **SETTINGS).err
    assert set(read_files()) == filenames
    assert read_adapters()
    run_lora("--resume --iters 6", **SETTINGS)
    assert_same_run("adapters", "expected")


def test_invalid_resume_changes_no_file(run_lora, eager):
    run_lora("--train --iters 2")
    files = read_files()
    write_model(Path("other_model"), mx.bfloat16)
    shutil.copytree("data", "other_data")
    write_records(Path("other_data/train.jsonl"), [{"text": "w1"}] * 6)
    for flags, message in {
        "--train": "pass --resume to continue it, --overwrite to replace it",
        "--resume --overwrite": "pass only one",
        "--resume --iters 1": "has completed 2 iterations",
        "--resume --batch-size 3": "cannot change `batch_size` from 2 to 3",
        "--resume --seed 1": "cannot change `seed` from 0 to 1",
        "--resume --fine-tune-type dora": "cannot change `fine_tune_type`",
        "--resume --optimizer lion": "cannot continue `optimizer` = adam with lion",
        "--resume --data other_data": "cannot change `data`",
        "--resume --model other_model": "cannot change `model`",
    }.items():
        assert message in run_lora(flags, status=1).err
    with checkpoint.lock_directory(Path("adapters")):
        assert "another run is training" in run_lora("--resume", status=1).err
    assert read_files() == files
    run_lora("--train --iters 1 --overwrite")
    assert checkpoint.load_checkpoint(Path("adapters")).position.iteration == 1


def test_damaged_checkpoint_is_rejected(run_lora, eager):
    run_lora("--train --iters 1")
    content = (path := Path("adapters/checkpoint.safetensors")).read_bytes()
    for damaged, message in {
        content[:-1] + bytes([content[-1] ^ 1]): "is corrupt",
        content[: len(content) // 2]: "as a complete safetensors file",
        content.replace(b'format":"1"', b'format":"9"'): "has the checkpoint format 9",
    }.items():
        path.write_bytes(damaged)
        assert message in run_lora("--resume", status=1).err


def test_resume_accepts_moved_inputs_and_toggles_guard_and_clipping(run_lora, eager):
    run_lora("--train --iters 6 --adapter-path expected", **SETTINGS)
    run_lora("--train --iters 2 --no-skip-nonfinite", **SETTINGS)
    Path("model").rename("moved_model")
    Path("data").rename("moved_data")
    settings = SETTINGS | {"model": "moved_model", "data": "moved_data"}
    run_lora("--resume --iters 4 --skip-nonfinite --max-grad-norm 1e6", **settings)
    run_lora("--resume --iters 6 --max-grad-norm 0", **settings)
    assert_same_run("adapters", "expected")


def test_resume_adds_and_removes_stateless_wrapper(run_lora, eager):
    run_lora("--train --iters 6 --optimizer lion --adapter-path expected", **SETTINGS)
    run_lora("--train --iters 2 --optimizer lion", **SETTINGS)
    run_lora("--resume --iters 4 --optimizer 'clipped(lion(), max_norm=1e6)'", **SETTINGS)
    run_lora("--resume --iters 6 --optimizer lion", **SETTINGS)
    assert_same_run("adapters", "expected")


def test_resume_keeps_frozen_weights_of_resume_adapter_file(run_lora, eager):
    settings = {"fine_tune_type": "full", "optimizer": "sgd", "learning_rate": 0.1}
    run_lora("--train --iters 1 --num-layers 2 --adapter-path first", **settings)
    settings["resume_adapter_file"] = "first/adapters.safetensors"
    run_lora("--train --iters 2 --adapter-path expected", **settings)
    run_lora("--train --iters 1", **settings)
    shutil.rmtree("first")
    run_lora("--resume --iters 2", **settings)
    assert_same_run("adapters", "expected")


@pytest.fixture
def inject_nan(monkeypatch):
    """A function that makes the loss NaN in the given iterations of an eager run."""
    default_loss = lm_trainer.default_loss

    def patch_loss(iterations):
        calls = []

        def compute_loss(*arguments):
            loss, token_count = default_loss(*arguments)
            calls.append(loss)
            return loss * (mx.nan if len(calls) in iterations else 1), token_count

        monkeypatch.setattr(lm_trainer, "default_loss", compute_loss)

    return patch_loss


def test_guard_skips_updates_and_stops_if_they_persist(run_lora, inject_nan, eager):
    inject_nan({2, 3, 5, 6, 7})
    flags = "--train --iters 9 --max-skipped-updates 2 --save-every 1 --plot losses.svg"
    result = run_lora(flags, status=1, learning_rate=0.01)
    assert result.out.count("skipped the update") == 5
    assert "stopped at iteration 7" in result.err
    assert "3 consecutive updates" in result.err
    copies = [read_adapters(filename=f"000000{i}_adapters.safetensors") for i in (1, 3, 4)]
    assert_close(copies[1], copies[0], tolerance=0)
    assert_close(read_adapters(), copies[2], tolerance=0)
    assert read_checkpoint_section("adapters", "optimizer")["step"] == 2
    assert "not finite" in Path("losses.svg").read_text()


def test_non_finite_weights_do_not_replace_checkpoint(run_lora, inject_nan, eager):
    run_lora("--train --iters 1")
    files = read_files()
    inject_nan({1})
    result = run_lora("--resume --iters 2 --no-skip-nonfinite", status=1)
    assert "the weights are not finite" in result.err
    assert read_files() == files

"""Invalid flags, YAML and data, and files as editors save them."""

import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("mlx_lm")

from optdsl.integrations.lora.upstream import lm_utils
from tests.cli.lora.results import assert_close, read_adapters
from tests.cli.lora.tiny_model import write_model, write_records

TEXT_LINE = b'{"text": "w1 w2"}\n'


@pytest.fixture
def forbid_loading(monkeypatch):
    monkeypatch.setattr(lm_utils, "load", lambda *_, **__: pytest.fail("the model was loaded"))


@pytest.mark.parametrize(
    ("flags", "overrides", "message"),
    [
        ("--batch-size 0", {}, "`batch_size` must be at least 1; got 0"),
        ("--batch-size 7", {}, "has 6 records; expected at least `batch_size` = 7"),
        ("--val-batches 0", {}, "`val_batches` must be positive, or -1"),
        ("--learning-rate nan", {}, "`learning_rate` must be a finite number"),
        ("--optimizer lionn", {}, "did you mean `lion`"),
        ("--optimizer cosine", {}, "is the schedule `cosine`"),
        ("--optimizer missing.opt", {}, "cannot read `missing.opt`"),
        ("--optimizer 'sam(sgd())' --max-grad-norm 1", {}, "sam(clipped(adamw()))"),
        ("--optimizer lion --set weight_decai=1", {}, "did you mean `weight_decay`"),
        ("--optimizer adamw --set weight_decai=1", {}, "did you mean `weight_decay`"),
        ("--set state_dtype=int7", {}, "`state_dtype` cannot be 'int7'"),
        ("--data missing/directory/name", {}, "is not a directory"),
        ("--data data/train.jsonl", {}, "expected a directory that contains train.jsonl"),
        ("--data model", {}, "--train needs `model/train.jsonl`"),
        ("--resume", {}, "--resume needs `adapters/checkpoint.safetensors`"),
        ("--resume-adapter-file missing", {}, "`missing`, which is not a file"),
        ("--resume-adapter-file config.yaml", {}, "as a complete safetensors file"),
        ("--adapter-path config.yaml", {}, "cannot create the directory"),
        ("--plot losses.txt", {}, "must end in .png or .svg"),
        ("--report-to wand", {}, "`report_to` cannot be 'wand'"),
        ("", {"learning-rate": 1}, "did you mean `learning_rate`"),
        ("", {"iters": "many"}, "`config.yaml`: `iters` must be an integer; got 'many'"),
        ("", {"mask_prompt": "false"}, "`mask_prompt` must be true or false"),
        ("", {"fine_tune_type": "qlora"}, "`fine_tune_type` cannot be 'qlora'"),
        ("", {"clear_cache_threshold": "much"}, "expected a size such as 500MB"),
        ("", {"lora_parameters": {"alpha": 16}}, "takes `scale`, which is alpha / rank"),
        ("", {"lora_parameters": {"rank": 0}}, "`lora_parameters.rank` must be at least 1"),
        ("", {"lr_schedule": {"name": "cosine"}}, "`lr_schedule.name` cannot be 'cosine'"),
        ("", {"lr_schedule": {"name": "cosine_decay"}}, "`arguments: [init, decay_steps, end]`"),
        ("", {"optimizer_config": {"eps": 1}}, "as in adam: {eps: ...}"),
        ("", {"optimizer_config": {"adam": {"betas": 1}}}, "betas"),
        ("", {"hf_dataset": {"name": "x"}}, "expected a mapping that has `path`"),
    ],
)
def test_invalid_setting_fails_before_model_loads(
    flags, overrides, message, run_lora, forbid_loading, monkeypatch
):
    # Without `datasets`, a missing directory is never looked up on the hub.
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert message in run_lora(f"--train {flags}", status=1, **overrides).err


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 1, "at least one of --train, --resume and --test"),
        ("--test", 1, "--test needs `adapters/adapter_config.json`"),
        ("--train --itres 3", 2, "unrecognized arguments: --itres"),
        ("--train --iters 1 --iters 2", 2, "--iters: expected it only once"),
        ("--train --set lr", 2, "is not NAME=VALUE"),
        ("--train --clear-cache-threshold x", 2, "expected a size"),
    ],
)
def test_invalid_usage(flags, status, message, run_lora, forbid_loading):
    assert message in run_lora(flags, status=status).err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"iters: [1\n", "is not valid YAML"),
        (b"lora_parameters:\n\trank: 2\n", "line 2"),
        (b"iters 100\n", "expected lines such as `iters: 100`"),
        (b"model: caf\xe9\n", "is not valid YAML"),
    ],
)
def test_invalid_yaml(content, message, run_cli, write_file, forbid_loading):
    assert message in run_cli("lora", "-c", write_file(content, "bad.yaml"), status=1).err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT_LINE + b'\n{"text": "w1",}\n', "`data/train.jsonl`, line 3:"),
        (b'[{"text": "w1"}]\n', "line 1: found a list; expected one JSON object on each line"),
        (b'{"body": "w1"}\n', "found the keys ['body']; expected 'prompt' and 'completion', or"),
        (TEXT_LINE + b'{"prompt": "w1"}\n', "line 2: the key 'text' of the first record"),
        (TEXT_LINE + b'{"text": null}\n', "line 2: 'text' is None; expected a string"),
        (b'{"messages": ["w1"]}\n', "expected a list of objects that have a 'role'"),
        (b'{"text": "caf\xe9"}\n', "is not valid utf-8"),
        (b"\n", "has 0 records"),
    ],
)
def test_invalid_data(content, message, run_lora, write_file, forbid_loading):
    write_file(content, "data/train.jsonl")
    assert message in run_lora("--train", status=1).err


def test_unknown_input_is_rejected(run_lora, write_file, forbid_loading):
    write_file("optimizer scaled():\n    input reward\n    param -= reward * grad\n")
    assert "needs the input `reward`" in run_lora("--train --optimizer rule.opt", status=1).err


def test_mask_prompt_rejects_text_records(run_lora, write_file, forbid_loading):
    write_file(TEXT_LINE, "data/train.jsonl")
    assert "needs chat or completion records" in run_lora("--train --mask-prompt", status=1).err


@pytest.mark.parametrize(
    ("flags", "overrides", "message"),
    [
        ("--model data", {}, "cannot load `model` from the directory `data`"),
        ("--num-layers 3", {}, "`num_layers` is 3, but the model has 2 layers"),
        ("--model quantized --fine-tune-type full", {}, "is quantized and has no gradient"),
        ("", {"lora_parameters": {"keys": ["q_proj"]}}, "self_attn.q_proj"),
        ("--resume-adapter-file quantized/model.safetensors", {}, "has the shape"),
        ("--data empty_text", {}, "cannot tokenize record 2 of `empty_text/train.jsonl`"),
    ],
)
def test_error_that_depends_on_model(flags, overrides, message, run_lora, eager):
    write_model(Path("quantized"), is_quantized=True)
    Path("empty_text").mkdir()
    write_records(Path("empty_text/train.jsonl"), [{"text": "w1"}, {"text": ""}])
    assert message in run_lora(f"--train {flags}", status=1, **overrides).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark_crlf_and_blank_lines_are_accepted(encoding, run_lora, run_cli, eager):
    run_lora("--train --iters 2 --learning-rate 0.01 --adapter-path expected")
    config = json.loads(Path("config.yaml").read_text())
    lines = [f"{key}: {json.dumps(value)}" for key, value in config.items()]
    lines += ["# comment", "train: true", "iters: 2", "learning_rate: 1e-2", "lr_schedule:"]
    for path in (Path("config.yaml"), Path("data/train.jsonl")):
        lines = lines if path.suffix == ".yaml" else path.read_text().splitlines()
        path.write_bytes("\r\n\r\n".join([*lines, " "]).encode(encoding))
    run_cli("lora", "-c", "config.yaml")
    assert_close(read_adapters(), read_adapters("expected"), tolerance=0)

"""`optdsl explain --model`."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from optdsl import std

SHAPES = {
    "model.embed_tokens.weight": (300, 64),
    "model.layers.0.up.weight": (1100, 130),
    "model.layers.0.norm.weight": (64,),
    "model.layers.1.up.weight": (1100, 130),
}
WEIGHT_BYTES = 2 * (300 * 64 + 2 * 1100 * 130 + 64)


def make_tensors(shapes=SHAPES):
    return {name: np.zeros(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()}


@pytest.fixture
def explain_model(run_cli):
    def run_command(path, *options, rule="adamw"):
        arguments = ["explain", rule, "--model", path, "--json", "--set=backend=mlx", *options]
        return json.loads(run_cli(*arguments).out)

    return run_command


@pytest.mark.parametrize("rule", ["adamw", "galore"])
def test_state_bytes_equal_allocated_bytes(explain_model, rule):
    save_file(make_tensors(), "model.safetensors")
    memory = explain_model("model.safetensors", rule=rule)["memory"]
    assert memory["weight_bytes"] == memory["gradient_bytes"] == WEIGHT_BYTES
    assert [x["state_dtype"] for x in memory["choices"]] == ["float32", "bfloat16", "int8", "int4"]
    for choice in memory["choices"]:
        optimizer = std[rule](state_dtype=choice["state_dtype"], backend="numpy")
        optimizer.init(make_tensors())
        arrays = (x for name, x in optimizer.state_dict().items() if ":" in name or "@" in name)
        assert choice["state_bytes"] == sum(array.nbytes for array in arrays)
        assert choice["update_bytes"] == choice["state_bytes"] + 2 * WEIGHT_BYTES


def test_release_and_sharding_of_equal_layers(explain_model):
    layer_bytes, shapes = 2 * 512 * 256, {f"layers.{i}.weight": (512, 256) for i in range(8)}
    save_file(make_tensors(shapes), "model.safetensors")
    memory = explain_model(".", "--ranks=4")["memory"]
    choice, state_bytes = memory["choices"][0], 8 * (4 * layer_bytes + 4)
    assert memory["live_gradient_bytes"] < memory["gradient_bytes"]
    assert choice["minimize_bytes"] == state_bytes + 8 * layer_bytes + memory["live_gradient_bytes"]
    # A rank has the weights, their gradients, the gathered weights, and its two layers twice more.
    total_bytes = state_bytes // 4 + (3 * 8 + 2 * 2) * layer_bytes
    expected = {"ranks": 4, "state_bytes": state_bytes // 4, "total_bytes": total_bytes}
    assert choice["sharded"] == [expected]


def test_global_reduction_needs_all_gradients(run_cli):
    save_file(make_tensors(), "model.safetensors")
    result = run_cli("explain", "prodigy", "--model=.", "--set=backend=mlx")
    assert "the weights take 610.5 kB, and all gradients 610.5 kB" in result.out
    # Three states and the weights' starting point, in float32.
    assert " ".join(result.get_row("float32").split()).startswith("4.88 MB 16.00 6.11 MB 6.11 MB")


def test_shards_give_same_result_as_one_file(explain_model):
    save_file(make_tensors(), "whole.safetensors")
    Path("shards").mkdir()
    weight_map = {name: f"part{index % 2}.safetensors" for index, name in enumerate(SHAPES)}
    for file_name in set(weight_map.values()):
        shapes = {name: SHAPES[name] for name in SHAPES if weight_map[name] == file_name}
        save_file(make_tensors(shapes), f"shards/{file_name}")
    expected = explain_model("whole.safetensors")["states"]
    assert explain_model("shards")["states"] == expected
    save_file(make_tensors({"lora_a": (8, 8)}), "shards/adapters.safetensors")
    Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert explain_model("shards")["states"] == expected


def test_untrained_tensors_count_only_as_weights(explain_model):
    frozen = {
        "q.weight": np.zeros((64, 8), np.uint32),
        **make_tensors({"q.scales": (64, 1), "q.biases": (64, 1), "bn.running_var": (9,)}),
        **make_tensors({"q.weight.absmax": (8,)}),
        "position_ids": np.zeros(7, np.int64),
        "is_valid": np.zeros(5, bool),
        "attn.bias": np.zeros((1, 1, 4, 4), np.float32),
    }
    save_file(make_tensors() | frozen, "model.safetensors")
    result = explain_model(".")
    assert result["parameters"] == len(SHAPES)
    assert result["memory"]["weight_bytes"] == WEIGHT_BYTES + sum(x.nbytes for x in frozen.values())
    assert sum("and 3 more will not be trained: quantized" in x for x in result["notes"]) == 1


@pytest.mark.parametrize("is_tied", [True, False])
def test_tied_head_is_counted_once(explain_model, is_tied):
    save_file(make_tensors(SHAPES | {"lm_head.weight": (300, 64)}), "model.safetensors")
    Path("config.json").write_text(json.dumps({"tie_word_embeddings": is_tied}))
    memory = explain_model(".", "--dtype=float32")["memory"]
    assert memory["weight_bytes"] == 2 * WEIGHT_BYTES + (0 if is_tied else 4 * 300 * 64)


@pytest.mark.parametrize(
    ("name", "edit_content", "expected"),
    [
        ("model.safetensors", lambda data: data[:-1], "as a complete safetensors file"),
        ("model.safetensors", lambda data: data[:20], "as a complete safetensors file"),
        (
            "model.safetensors",
            lambda _: b"version https://git-lfs.github.com/spec/v1\n",
            "lfs pull",
        ),
        ("model.bin", lambda data: data, "has no file named *.safetensors"),
        ("model.safetensors.index.json", lambda _: b"{", "as a JSON object"),
        ("model.safetensors.index.json", lambda _: b'{"weight_map": 1}', "no `weight_map`"),
        ("model.safetensors.index.json", lambda _: b'{"weight_map": {"w": "a"}}', "1 of the 1"),
    ],
)
def test_invalid_model_is_rejected(run_cli, write_file, name, edit_content, expected):
    save_file(make_tensors(), "original")
    write_file(edit_content(Path("original").read_bytes()), name)
    assert expected in run_cli("explain", "adamw", "--model=.", status=1).err


def test_invalid_options_are_rejected(run_cli):
    save_file({"steps": np.zeros(3, np.int32)}, "model.safetensors")
    assert "no floating-point parameter" in run_cli("explain", "sgd", "--model=.", status=1).err
    assert "does not exist" in run_cli("explain", "sgd", "--model=missing", status=1).err
    assert "--model" in run_cli("explain", "sgd", "--model=.", "--shape=3", status=2).err
    assert "--model" in run_cli("explain", "sgd", "--ranks=2", status=2).err

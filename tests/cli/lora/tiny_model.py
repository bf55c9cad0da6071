"""Writes a random Llama model, its tokenizer and its data, small enough to train in a test."""

import json
import random

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<eos>", "<unk>", "user", "assistant", *(f"w{index}" for index in range(12))]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(WORDS),
    "eos_token_id": 0,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def write_model(directory, dtype=mx.float32, is_quantized=False):
    directory.mkdir()
    mx.random.seed(1)
    model, config = llama.Model(llama.ModelArgs.from_dict(CONFIG)), dict(CONFIG)
    model.set_dtype(dtype)
    if is_quantized:
        config["quantization"] = {"group_size": 32, "bits": 4}
        nn.quantize(model, **config["quantization"])
    mx.save_safetensors(directory / "model.safetensors", dict(tree_flatten(model.parameters())))
    (directory / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<eos>",
        "chat_template": CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def write_data(directory):
    """With a batch size of 2, an epoch has three batches, which have equal token counts."""
    directory.mkdir()
    generator = random.Random(0)

    def draw_text():
        return " ".join(generator.choices(WORDS[4:], k=3))

    for split in ("train", "valid", "test"):
        records = [{"prompt": draw_text(), "completion": draw_text()} for _ in range(6)]
        write_records(directory / f"{split}.jsonl", records)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))

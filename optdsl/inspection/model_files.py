"""Reads the shapes and dtypes of a saved model from its safetensors headers."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from optdsl.diagnostics.errors import Error
from optdsl.ir.types import DType
from optdsl.runtime.state.safetensors_io import READ_ERRORS, resolve_path

_TRAINABLE_DTYPES = {
    "F16": DType.FLOAT16,
    "BF16": DType.BFLOAT16,
    "F32": DType.FLOAT32,
    "F64": DType.FLOAT64,
}
_INDEX_SUFFIX = ".safetensors.index.json"
_LFS_PREFIX = b"version https://git-lfs"
# The last components of the names of tensors that a model saves and no optimizer updates.
_BUFFER_NAMES = (
    *("running_mean", "running_var", "inv_freq", "cos_cached", "sin_cached"),
    *("masked_bias", "causal_mask"),
)
_QUANTIZED_WEIGHT_NAMES = ("weight", "qweight")
_SCALE_NAMES = ("scales", "biases", "weight_scale", "weight_scale_inv", "input_scale")
_EMBEDDING_SUFFIXES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


class SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype_code: str
    """As safetensors spells it, such as `BF16`."""

    @property
    def dtype(self) -> DType:
        return _TRAINABLE_DTYPES[self.dtype_code]

    def count_bytes(self) -> int:
        """The first number in a dtype's code is its width in bits, and `BOOL` has none."""
        digits = "".join(filter(str.isdigit, self.dtype_code.partition("_")[0]))
        return math.prod(self.shape) * int(digits or 8) // 8


@dataclass(frozen=True)
class SavedModel:
    parameters: Mapping[str, SavedTensor]
    """The tensors that an optimizer would update."""
    frozen_bytes: int
    """The size of the other tensors, without the copies of tied weights."""
    notes: tuple[str, ...]
    """Which tensors are not in `parameters`, and why."""


def read_model(path: Path) -> SavedModel:
    """Describe a safetensors file, an index of shards, or a directory that has either."""
    tensors: dict[str, SavedTensor] = {}
    for file_path, expected_names in _list_files(path).items():
        header = _read_header(file_path)
        for name in sorted(expected_names - header.keys()):
            raise Error(f"`{file_path}` has no tensor `{name}`, which the index assigns to it")
        for name in sorted(header.keys() & tensors.keys()):
            raise Error(f"several files in `{path}` have the tensor `{name}`; name one of them")
        tensors |= header
    notes = []
    for head, embedding in _find_tied_heads(tensors, path if path.is_dir() else path.parent):
        del tensors[head]
        notes.append(f"`{head}` is counted once with `{embedding}`, as config.json ties them")
    reasons = {name: reason for name in tensors if (reason := _find_frozen_reason(name, tensors))}
    for reason, count in Counter(reasons.values()).items():
        example = next(name for name in reasons if reasons[name] == reason)
        others = f" and {count - 1:,} more" * (count > 1)
        notes.append(f"`{example}`{others} will not be trained: {reason}")
    parameters = {
        name: tensor
        for name, tensor in tensors.items()
        if name not in reasons and 0 not in tensor.shape
    }
    if not parameters:
        raise Error("; ".join([f"`{path}` has no floating-point parameter to train", *notes]))
    return SavedModel(parameters, sum(tensors[x].count_bytes() for x in reasons), tuple(notes))


def _list_files(path: Path) -> dict[Path, set[str]]:
    """Return each file, with the names of the tensors that an index assigns to it."""
    if not path.exists():
        raise Error(f"`{path}` does not exist; expected a safetensors file or its directory")
    if not path.is_dir():
        return _read_index(path) if path.name.endswith(_INDEX_SUFFIX) else {path: set()}
    # Beside a model's own files, a directory may have adapters, or a copy in another layout.
    for pattern in (f"model{_INDEX_SUFFIX}", "model.safetensors", f"*{_INDEX_SUFFIX}"):
        if len(matches := list(path.glob(pattern))) == 1:
            return _list_files(matches[0])
    files = sorted(path.glob("model*.safetensors")) or sorted(path.glob("*.safetensors"))
    if not files:
        raise Error(f"`{path}` has no file named *.safetensors or *{_INDEX_SUFFIX}")
    return {file_path: set() for file_path in files}


def _read_index(path: Path) -> dict[Path, set[str]]:
    weight_map = _read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise Error(f"`{path}` has no `weight_map`; expected one from tensor names to file names")
    files: dict[Path, set[str]] = {}
    for name, file_name in weight_map.items():
        files.setdefault(path.parent / file_name, set()).add(name)
    if missing_paths := [file_path for file_path in files if not file_path.exists()]:
        raise Error(
            f"{len(missing_paths)} of the {len(files)} shards that `{path}` lists do not exist,"
            f" such as `{missing_paths[0]}`"
        )
    return files


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(resolve_path(path).read_bytes()))
    except READ_ERRORS as error:
        raise Error(f"cannot read `{path}` as a JSON object: {error}") from error


def _read_header(path: Path) -> dict[str, SavedTensor]:
    try:
        with resolve_path(path).open("rb") as stream:
            if stream.read(len(_LFS_PREFIX)) == _LFS_PREFIX:
                raise Error(f"`{path}` is a Git LFS pointer; fetch the file with `git lfs pull`")
        with safetensors.safe_open(path, "numpy") as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            return {
                name: SavedTensor(tuple(view.get_shape()), view.get_dtype())
                for name, view in views.items()
            }
    except (safetensors.SafetensorError, *READ_ERRORS) as error:
        raise Error(f"cannot read `{path}` as a complete safetensors file: {error}") from error


def _find_tied_heads(tensors: Mapping[str, SavedTensor], directory: Path) -> list[tuple[str, str]]:
    """Return each head that is a saved copy of the token embedding, with that embedding."""
    embeddings = {x: name for name, x in tensors.items() if name.endswith(_EMBEDDING_SUFFIXES)}
    pairs = [
        (name, embeddings[tensor])
        for name, tensor in tensors.items()
        if name.endswith("lm_head.weight") and tensor in embeddings
    ]
    config_path = directory / "config.json"
    config = _read_json_object(config_path) if pairs and config_path.exists() else {}
    return pairs if config.get("tie_word_embeddings") is True else []


def _find_frozen_reason(name: str, tensors: Mapping[str, SavedTensor]) -> str | None:
    tensor, component = tensors[name], name.rpartition(".")[2]
    module = name.removesuffix(component)
    weights = (tensors.get(module + weight_name) for weight_name in _QUANTIZED_WEIGHT_NAMES)
    is_quantized = any(x and x.dtype_code not in _TRAINABLE_DTYPES for x in weights)
    # bitsandbytes saves the scales of `x.weight` as `x.weight.absmax`, for example.
    parent = tensors.get(module[:-1])
    is_metadata = parent and parent.dtype_code not in _TRAINABLE_DTYPES
    if is_metadata or (is_quantized and component in (*_QUANTIZED_WEIGHT_NAMES, *_SCALE_NAMES)):
        return "quantized layers are frozen, so full fine-tuning needs the unquantized model"
    if tensor.dtype_code not in _TRAINABLE_DTYPES:
        return "only floating-point tensors of at least 16 bits have gradients"
    # GPT-2 saves its causal mask under the name `bias`.
    is_attention_mask = (
        component == "bias" and len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1)
    )
    return "buffers have no gradients" if component in _BUFFER_NAMES or is_attention_mask else None

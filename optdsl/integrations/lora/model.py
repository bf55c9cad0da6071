"""Loads a model with mlx-lm, and selects the weights to train as `mlx_lm.lora` does."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from optdsl.diagnostics.errors import Error, OptdslWarning
from optdsl.integrations.lora.upstream import lm_trainer, lm_tuner, lm_utils, mx, trees

_FINGERPRINT_ELEMENT_COUNT = 64


def load_model(settings: SimpleNamespace) -> tuple[Any, Any]:
    """Return the pretrained model and its tokenizer."""
    is_trusted = settings.trust_remote_code
    try:
        model, tokenizer = lm_utils.load(
            settings.model, {"trust_remote_code": is_trusted}, trust_remote_code=is_trusted
        )
    except MemoryError:
        raise
    except Exception as error:  # The hub, transformers and MLX share no base class of errors.
        kind = "directory" if Path(settings.model).exists() else "Hugging Face repository"
        raise Error(f"cannot load `model` from the {kind} `{settings.model}`: {error}") from None
    return model, tokenizer


def load_adapters(model: Any, directory: str) -> None:
    try:
        lm_tuner.load_adapters(model, directory)
    except (AttributeError, KeyError, RuntimeError, ValueError) as error:
        raise Error(f"cannot load the adapters in `{directory}`: {error}") from None


def flatten_weights(tree: Any) -> dict[str, Any]:
    return dict(trees.tree_flatten(tree))


def compute_model_fingerprint(model: Any) -> str:
    """Return a digest of each weight's name, type and first elements."""
    digest = hashlib.sha256()
    for name, weight in sorted(flatten_weights(model.parameters()).items()):
        sample = weight.reshape(-1)[:_FINGERPRINT_ELEMENT_COUNT].tolist()
        digest.update(f"{name} {weight.dtype} {weight.shape} {sample}".encode())
    return digest.hexdigest()


def select_trainable_weights(model: Any, settings: SimpleNamespace) -> None:
    """Freeze `model`, and then add adapters to its last layers or unfreeze them."""
    if settings.num_layers > len(model.layers):
        raise Error(
            f"`num_layers` is {settings.num_layers}, but the model has {len(model.layers)} layers;"
            " pass -1 to train all"
        )
    mx.random.seed(settings.seed)
    model.freeze()
    if settings.fine_tune_type == "full":
        for layer in list_trained_layers(model, settings):
            layer.unfreeze()
    else:
        use_dora = settings.fine_tune_type == "dora"
        try:
            lm_tuner.linear_to_lora_layers(
                model, settings.num_layers, settings.lora_parameters, use_dora
            )
        except ValueError as error:
            raise Error(f"cannot add the adapters: {error}") from None
    weights = flatten_weights(model.trainable_parameters())
    if not weights:
        layer_modules = model.layers[-1].leaf_modules()
        names = [name for name, _ in trees.tree_flatten(layer_modules, is_leaf=model.is_module)]
        raise Error(
            f"`lora_parameters.keys` is {settings.lora_parameters.get('keys')}, which selects no"
            f" module; a layer has {', '.join(sorted(names))}"
        )
    for key in (settings.lora_parameters or {}).get("keys", ()):
        if not any(f".{key}." in f".{name}" for name in weights):
            message = f"`lora_parameters.keys` has `{key}`, which selects no module"
            warnings.warn(message, OptdslWarning, stacklevel=2)
    for name, weight in weights.items():
        if not mx.issubdtype(weight.dtype, mx.floating):
            raise Error(
                f"`fine_tune_type` is full, but `{name}` is quantized and has no gradient; use lora"
                " or dora, or a model that is not quantized"
            )
    if settings.grad_checkpoint:
        lm_trainer.grad_checkpoint(model.layers[0])
    lm_utils.maybe_set_recommended_wired_limit()


def list_trained_layers(model: Any, settings: SimpleNamespace) -> list[Any]:
    return list(model.layers[-max(settings.num_layers, 0) :])


def assign_weights(model: Any, weights: Mapping[str, Any], source: object) -> set[str]:
    """Set those of `weights` that the model has, and return their names."""
    current = flatten_weights(model.parameters())
    names = weights.keys() & current.keys()
    if not names:
        example = next(iter(weights), None)
        raise Error(f"`{source}` has no weight of this model; its first name is `{example}`")
    for name in sorted(names):
        if weights[name].shape != current[name].shape:
            raise Error(
                f"`{source}` has the shape {weights[name].shape} for `{name}`; expected"
                f" {current[name].shape}"
            )
    if ignored := sorted(weights.keys() - names):
        message = f"ignoring {len(ignored)} weights of `{source}` that the model lacks"
        warnings.warn(f"{message}, such as `{ignored[0]}`", OptdslWarning, stacklevel=2)
    model.load_weights([(name, weights[name]) for name in names], strict=False)
    return set(names)

"""Estimates the memory of a training step on one rank, without running it."""

import os
from types import SimpleNamespace
from typing import Any

from optdsl.integrations.lora.model import list_trained_layers
from optdsl.integrations.lora.ranks import get_rank_count
from optdsl.integrations.lora.upstream import mx, nn
from optdsl.runtime.closures.release import count_model_bytes

# The number of arrays of each size that the backward pass holds at its peak.
_LOGIT_COPIES, _PROJECTION_COPIES, _ATTENTION_COPIES = 3, 3, 2
_PADDING_MULTIPLE = 32


def estimate_memory(
    model: Any,
    settings: SimpleNamespace,
    state_bytes: int,
    gradient_bytes: int,
    max_token_count: int,
) -> dict[str, int]:
    """Return bytes by purpose. `gradient_bytes` are those that one backward pass holds."""
    padded_length = -(-max_token_count // _PADDING_MULTIPLE) * _PADDING_MULTIPLE
    return {
        "weights": count_model_bytes(model),
        "gradients": gradient_bytes * min(settings.grad_accumulation_steps, 2),
        "optimizer state": state_bytes // (get_rank_count() if settings.shard_state else 1),
        "activations": _estimate_activations(
            model, settings, min(padded_length, settings.max_seq_length)
        ),
    }


def get_memory_limit() -> int:
    """Return the bytes that the default device can use."""
    device = mx.device_info()
    limit = device.get("max_recommended_working_set_size") or device.get("total_memory")
    return int(limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def _estimate_activations(model: Any, settings: SimpleNamespace, sequence_length: int) -> int:
    # In evaluation mode the call draws no random numbers. Its result is never evaluated.
    model.eval()
    logits = model(mx.zeros((1, 1), mx.int32))
    model.train()
    head_count = getattr(getattr(model, "args", None), "num_attention_heads", 0) or 0
    layer_sizes = [
        _PROJECTION_COPIES * _count_projection_outputs(layer)
        + _ATTENTION_COPIES * head_count * sequence_length
        for layer in list_trained_layers(model, settings)
    ]
    layer_size = max(layer_sizes) if settings.grad_checkpoint else sum(layer_sizes)
    token_count = settings.batch_size // get_rank_count() * sequence_length
    return int(token_count * logits.itemsize * (_LOGIT_COPIES * logits.shape[-1] + layer_size))


def _count_projection_outputs(layer: Any) -> int:
    """Return the elements that the projections of `layer` produce for one token."""
    return sum(
        module.weight.shape[-2]
        for module in layer.modules()
        if isinstance(module, nn.Linear | nn.QuantizedLinear) or "num_experts" in dir(type(module))
        if "weight" in module
    )

"""Converts between optdsl's flat state dicts, PyTorch's state dicts and MLX's layout."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optdsl.api.run_settings import Settings, parse_settings
from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import Array
from optdsl.backends.registry import load_codec
from optdsl.diagnostics.errors import Error
from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.state.descriptors import create_empty_array, is_descriptor, read_block_layouts
from optdsl.runtime.state.fact_record import FACTS, get_fact_text, parse_fact_record
from optdsl.runtime.state.tree import FORMAT, OptimizerState, escape_name, unescape_name
from optdsl.torch.state_views import SCALAR_PREFIX

HEADER_KEY = "optdsl"
"""The key, in the first group of a state dict, of the JSON text of what no parameter owns."""

type States = Mapping[str, Mapping[str, Array]]
"""The states of each parameter by name, as `Optimizer.state` labels them."""


def format_header(state: OptimizerState, names: Sequence[str], is_evaluating: bool = False) -> str:
    """Text keeps its value in a distributed checkpoint, where a tensor must keep its size."""
    seed_text = Settings(parse_settings(state.settings).seed, {}).format_text()
    header = {
        "format": FORMAT,
        "rule": state.rule + seed_text,
        "step": int(state.tree.get("step", 0)),
        FACTS: get_fact_text(state.tree),
        "names": list(names),
        "is_evaluating": is_evaluating,
    }
    return json.dumps(header)


def export_entry(states: Mapping[str, Array]) -> dict[str, Any]:
    """A descriptor is an empty CPU tensor, which a distributed checkpoint takes for a shard."""
    return {label: tuple(x.shape) if is_descriptor(label) else x for label, x in states.items()}


def join_state_dict(
    header_text: str, names: Sequence[str], states: States
) -> tuple[dict[str, Array], bool]:
    """Return a flat state dict, and `is_evaluating`. `names` replace the header's in order."""
    try:
        header = json.loads(header_text)
        arrays = {key: np.array(header[key], np.int32) for key in ("format", "step")}
        new_names = dict(zip(header["names"], names, strict=True))
        texts = {"rule": header["rule"], FACTS: _rename_facts(header[FACTS], new_names)}
        arrays |= {key: np.frombuffer(x.encode(), np.uint8) for key, x in texts.items() if x}
        is_evaluating = bool(header["is_evaluating"])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise Error(f"the state dict's `{HEADER_KEY}` is corrupt: {error!r:.200}") from None
    arrays["count"] = np.array(len(states), np.int32)
    adapter = load_adapter("torch")
    flat = {key: adapter.convert_array(array) for key, array in arrays.items()}
    for name, state in states.items():
        for label, value in state.items():
            if is_descriptor(label) and isinstance(value, tuple | list):
                value = create_empty_array((0, *value[1:]), adapter)
            is_scalar = label == STEP_LABEL or label.startswith(SCALAR_PREFIX)
            flat[f"{name}{'@' if is_scalar else ':'}{label.removeprefix(SCALAR_PREFIX)}"] = value
    return flat, is_evaluating


def _rename_facts(text: str, new_names: Mapping[str, str]) -> str:
    record = parse_fact_record(text)

    def rename_keys(values: Mapping[str, Any]) -> dict[str, Any]:
        names = {key: new_names.get(unescape_name(key)) for key in values}
        return {escape_name(name): values[key] for key, name in names.items() if name}

    batch_axes, roles = rename_keys(record.batch_axes), rename_keys(record.roles)
    return record._replace(batch_axes=batch_axes, roles=roles).format_text()


def permute_states(
    name: str, states: Mapping[str, Array], shape: Sequence[int], axes: Sequence[int]
) -> dict[str, Array]:
    """Return the states of a parameter of `shape` for that parameter permuted by `axes`.

    A quantized state is decoded, because its blocks would have other elements.
    """
    results = {label: value for label, value in states.items() if not is_descriptor(label)}
    for label, (storage_format, state_shape) in read_block_layouts(states).items():
        results[label] = load_codec(storage_format, "torch").decode(states[label], state_shape)
    for label, value in results.items():
        if tuple(value.shape) == tuple(shape):
            results[label] = value.permute(tuple(axes)).contiguous()
        elif math.prod(value.shape) > 1:
            raise Error(
                f"the state `{label}` of the convolution `{name}` has shape {tuple(value.shape)};"
                f" only one of the weight's shape {tuple(shape)} can change its layout"
            )
    return results

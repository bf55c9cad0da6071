"""Reads the state of an MLX or PyTorch optimizer from the object, its saved tree or a file."""

import importlib
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import get_dtype_name
from optdsl.diagnostics.errors import Error, UnavailableError
from optdsl.ir.types import FLOAT_DTYPES, DType
from optdsl.runtime.conversion.mappings import TORCH_CLASSES, SourceSettings
from optdsl.runtime.state.checkpoint import restore_bfloat16
from optdsl.runtime.state.safetensors_io import READ_ERRORS, resolve_path

_MAX_DEPTH = 64


@dataclass(frozen=True, eq=False)
class SourceParameter:
    library: str
    class_name: str | None
    """None for a saved MLX state."""
    settings: SourceSettings
    name: str | None
    """None if PyTorch knows only its index."""
    arrays: Mapping[str, Any]
    """The states, in the source's library."""
    step: int | None
    weights: Any = None
    """The parameter itself, which only a PyTorch optimizer object has."""


def read_source(source: Any) -> list[SourceParameter]:
    """PyTorch's parameters are in the order of its groups, and include those without a state."""
    if isinstance(source, list | tuple):
        return [parameter for item in source for parameter in read_source(item)]
    if isinstance(source, str | os.PathLike):
        source = _load_file(source)
    if isinstance(getattr(source, "param_groups", None), list):
        weights = [x for group in source.param_groups for x in group["params"]]
        return _read_torch_state(source.state_dict(), weights)
    bases = type(source).__mro__
    if mlx_class := next((x for x in bases if x.__module__.startswith("mlx.optimizers")), None):
        if mlx_class.__name__ == "MultiOptimizer":
            return read_source(source.optimizers)
        is_decoupled = mlx_class.__name__ == "AdamW"
        settings = {"weight_decay": 0, "decoupled_weight_decay": is_decoupled, **vars(source)}
        return _read_mlx_state(source.state, mlx_class.__name__, settings)
    if not isinstance(source, Mapping):
        raise Error(
            f"`source` has type {type(source).__name__}; expected an MLX or PyTorch optimizer, its"
            " state, or the path of a file"
        )
    state_dicts = {name: x for name, x in _iter_leaves(source) if isinstance(x, Mapping)}
    if len(state_dicts) > 1:
        raise Error(
            f"the source has {len(state_dicts)} optimizers, at {list(state_dicts)}; pass the state"
            " dict of one, or a list of those whose parameters `params` has"
        )
    if state_dicts:
        return _read_torch_state(state_dicts.popitem()[1], [])
    return _read_mlx_state(source, None, {})


def convert_source_array(array: Any, description: str) -> np.ndarray:
    """Return a float32 or float64 array, which may share the memory of `array`."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = (array.float() if "bfloat16" in str(array.dtype) else array).numpy()
    if not get_adapter(array):
        raise Error(f"{description} has type {type(array).__name__}; expected an array")
    result: np.ndarray = NUMPY.convert_array(restore_bfloat16(array))
    if (dtype := get_dtype_name(result)) not in FLOAT_DTYPES:
        raise Error(f"{description} has dtype {dtype}; expected a floating-point dtype")
    return result if dtype == "float64" else result.astype(np.float32, copy=False)


def _load_file(path: str | os.PathLike[str]) -> Any:
    resolved_path, suffix = resolve_path(path), Path(path).suffix
    if not resolved_path.exists():
        raise Error(f"cannot read `{path}`: there is no such file")
    # NumPy resolves the name `bfloat16` only after this has imported ml_dtypes.
    NUMPY.get_dtype(DType.BFLOAT16)
    try:
        if suffix == ".safetensors":
            return safetensors.numpy.load_file(resolved_path)
        if suffix == ".npz":
            with np.load(resolved_path, allow_pickle=False) as file:
                return dict(file)
    except (safetensors.SafetensorError, zipfile.BadZipFile, EOFError, *READ_ERRORS) as error:
        raise Error(f"cannot read `{path}`: {error}") from error
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise UnavailableError(
            f"`{path}` is neither .safetensors nor .npz, and reading a `torch.save` file needs"
            " PyTorch; install `torch`"
        ) from error
    try:
        return torch.load(resolved_path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise Error(
            f"cannot read `{path}` with torch.load(weights_only=True); expected a `torch.save` file"
            " of tensors and plain containers, such as `optimizer.state_dict()`"
        ) from error


def _iter_leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the leaves with their dotted names. A PyTorch state dict is a leaf."""
    if len(path) > _MAX_DEPTH:
        raise Error(f"the source is nested more than {_MAX_DEPTH} levels deep")
    is_mapping = isinstance(tree, Mapping)
    is_state_dict = is_mapping and "state" in tree and "param_groups" in tree
    if is_state_dict or not (is_mapping or isinstance(tree, list | tuple)):
        yield ".".join(path), tree
        return
    for key, child in tree.items() if is_mapping else enumerate(tree):
        yield from _iter_leaves(child, (*path, str(key)))


def _read_mlx_state(
    tree: Any, class_name: str | None, attributes: SourceSettings
) -> list[SourceParameter]:
    flat = dict(_iter_leaves(tree))
    if "format" in flat and any(name.partition(".")[0] == "rule" for name in flat):
        raise Error("the source is the state of an optdsl optimizer; use `load_state`")
    prefixes = [match[1] for name in flat if (match := re.fullmatch(r"((?:.*\.)?)step", name))]
    if "" in prefixes:
        prefixes = [""]
    # The states of a `MultiOptimizer` are the items of one list.
    if len({re.sub(r"states\.\d+\.$", "", prefix) for prefix in prefixes}) != 1:
        raise Error(
            f"the source has {len(prefixes)} entries `step`; expected the one of an MLX optimizer's"
            " state, or the entries `state` and `param_groups` of a PyTorch optimizer's"
        )
    parameters = []
    for prefix in prefixes:
        entries: dict[str, dict[str, Any]] = {}
        for name, array in flat.items():
            if name.startswith(prefix):
                parameter_name, _, key = name.removeprefix(prefix).rpartition(".")
                entries.setdefault(parameter_name, {})[key] = array
        scalars = entries.pop("")
        settings = {**attributes, **scalars, "lr": scalars.get("learning_rate")}
        if class_name == "Adamax":
            settings["bias_correction"] = False
        step = convert_step(scalars["step"], "the source's `step`")
        parameters += [
            SourceParameter("MLX", class_name, settings, name, arrays, step)
            for name, arrays in entries.items()
        ]
    return parameters


def _read_torch_state(state_dict: Mapping[str, Any], weights: list[Any]) -> list[SourceParameter]:
    parameters: list[SourceParameter] = []
    try:
        for group in state_dict["param_groups"]:
            settings = {"bias_correction": True, **group}
            names = group.get("param_names", [None] * len(group["params"]))
            for index, name in zip(group["params"], names, strict=True):
                entry = state_dict["state"].get(index, {})
                arrays = {key: x for key, x in entry.items() if x is not None and key != "step"}
                markers = (key for key in TORCH_CLASSES if key in group or key in entry)
                class_name = TORCH_CLASSES.get(next(markers, ""), "unknown")
                step = entry.get("step")
                step = None if step is None else convert_step(step, f"`step` of parameter {index}")
                weight = weights[len(parameters)] if weights else None
                parameters.append(
                    SourceParameter("PyTorch", class_name, settings, name, arrays, step, weight)
                )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(f"the source is not a PyTorch optimizer's state dict: {error!r}") from error
    return parameters


def convert_step(value: Any, description: str) -> int:
    is_scalar_array = hasattr(value, "item") and all(length == 1 for length in value.shape)
    step = value.item() if is_scalar_array else value
    if not (isinstance(step, int | float) and 0 <= step < 2**31 and step == int(step)):
        raise Error(f"{description} is {step!r:.100}; expected an integer from 0 to 2^31 - 1")
    return int(step)

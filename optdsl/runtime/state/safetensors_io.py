"""Saves and loads a state dict and its settings as a safetensors file."""

# Every optimizer imports this module, and few need these.
__lazy_modules__ = ["json", "safetensors", "safetensors.numpy"]

import json
import os
import stat
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import get_args

import numpy as np
import safetensors
import safetensors.numpy

from optdsl.arrays.lookup import get_adapter, load_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array
from optdsl.cache import write_atomically
from optdsl.compiler import Layout
from optdsl.diagnostics.errors import Error, OptdslWarning
from optdsl.ir.types import DType
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.settings.values import HyperparameterValue
from optdsl.runtime.state.header import SUPPORTED_FORMATS, describe_unsupported_format
from optdsl.runtime.state.tree import FORMAT
from optdsl.runtime.step_function import accepts_int_step

type FilePath = str | os.PathLike[str]
# A dtype that NumPy lacks raises AttributeError or TypeError. Corrupt metadata raises the others.
READ_ERRORS = (OSError, AttributeError, TypeError, KeyError, ValueError, RecursionError)


def save_checkpoint(
    path: FilePath,
    state_dict: Mapping[str, Array],
    hyperparameters: Hyperparameters,
    options: Options,
) -> None:
    resolved_path = resolve_path(path)
    tensors = {
        name: np.asarray((get_adapter(array) or NUMPY).view_as_numpy(array), order="C")
        for name, array in state_dict.items()
    }
    descriptions = json.dumps(describe_settings(hyperparameters, options))
    metadata = {"format": str(FORMAT), "rule": hyperparameters.name, "settings": descriptions}
    try:
        # safetensors creates its file with mode 0600.
        with write_atomically(resolved_path, sync=True, keep_mode=True) as temporary_path:
            safetensors.numpy.save_file(tensors, temporary_path, metadata)
    except (OSError, safetensors.SafetensorError, UnicodeError) as error:
        raise Error(f"cannot write `{path}`: {error}") from error


def load_checkpoint(path: FilePath) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the state dict, and the descriptions of the settings that it was saved with."""
    # NumPy resolves the name `bfloat16` only after this has imported ml_dtypes.
    NUMPY.get_dtype(DType.BFLOAT16)
    try:
        with safetensors.safe_open(resolve_path(path), "numpy") as file:
            metadata = file.metadata() or {}
            if not {"format", "rule"} <= metadata.keys():
                raise Error(f"`{path}` was not written by `save_state`")
            if metadata["format"] not in map(str, SUPPORTED_FORMATS):
                raise Error(
                    f"cannot load `{path}`: {describe_unsupported_format(metadata['format'])}"
                )
            names = file.keys()
            state_dict = {name: file.get_tensor(name) for name in names}
        saved = dict(json.loads(metadata["settings"]))
    except (safetensors.SafetensorError, *READ_ERRORS) as error:
        raise Error(f"cannot read `{path}` as a complete optdsl state file: {error}") from error
    # A step that `mx.compile` traced on NumPy state would keep a copy of it as constants.
    if sys.modules.get("mlx.core") and all(
        array.dtype != np.float64 for array in state_dict.values()
    ):
        state_dict = {
            name: load_adapter("mlx").convert_array(state_dict.pop(name)) for name in names
        }
    return state_dict, saved


def read_layout(path: FilePath) -> Layout:
    """Return the `layout` option of a file. `load_checkpoint` reports one that is unreadable."""
    with (
        suppress(safetensors.SafetensorError, *READ_ERRORS),
        safetensors.safe_open(resolve_path(path), "numpy") as file,
    ):
        description = json.loads(file.metadata()["settings"])["layout"]
        layouts: dict[str, Layout] = {repr(layout): layout for layout in get_args(Layout)}
        return layouts[description]
    return Options.layout


def warn_about_changed_settings(
    path: FilePath,
    saved: Mapping[str, str],
    current: Mapping[str, str],
    hyperparameters: Hyperparameters,
) -> None:
    """`saved` and `current` are results of `describe_settings`."""
    current = dict(current)
    # An argument that the rule has gained since then is a difference only if it is set.
    for key, argument in hyperparameters.signature.items():
        if key not in saved and hyperparameters.values.get(key) == argument.literal_default:
            current.pop(key, None)
    differences = [
        f"{name} is {current.get(name, 'not set')} (was {saved.get(name, 'not set')})"
        for name in {**current, **saved}
        if current.get(name) != saved.get(name)
    ]
    if differences:
        message = f"`{path}` was saved with other settings: {', '.join(differences)}"
        warnings.warn(message, OptdslWarning, stacklevel=3)


def resolve_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise Error(f"`path` is {path!r}; expected a file path")
    # Saving replaces the target of a symbolic link, not the link.
    resolved_path = Path(os.path.realpath(path))
    with suppress(OSError):
        # Saving would replace a device or a pipe, and loading would block on one.
        if not stat.S_ISREG(resolved_path.stat().st_mode):
            raise Error(f"`{path}` is not a regular file")
    return resolved_path


def describe_settings(hyperparameters: Hyperparameters, options: Options) -> dict[str, str]:
    """Describe every setting that affects the results."""

    def describe_value(value: HyperparameterValue) -> str:
        return "a function" if callable(value) and not accepts_int_step(value) else repr(value)

    descriptions = {key: describe_value(value) for key, value in hyperparameters.values.items()}
    for glob, overrides in hyperparameters.groups.items():
        descriptions |= {
            f"{key} of {glob!r}": describe_value(value) for key, value in overrides.items()
        }
    for glob, group_options in hyperparameters.group_options.items():
        descriptions |= {f"{name} of {glob!r}": repr(x) for name, x in group_options.items()}
    return descriptions | {
        name: repr(value)
        for name, value in options.get_overrides().items()
        if name not in ("backend", "shard", "check_finite", "metrics")
    }

"""Validates the settings of a run, and merges them: flags, then YAML, then a checkpoint's."""

import argparse
import copy
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from optdsl.cli import output
from optdsl.cli.lora.arguments import (
    DEFAULTS,
    get_flag_actions,
    parse_flags,
    parse_size,
    read_config,
)
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.integrations.lora.upstream import lm_callbacks

_POSITIVE = (1, math.inf)
_NON_NEGATIVE = (0, math.inf)
_RANGES: Mapping[str, tuple[float, float]] = {
    "batch_size": _POSITIVE,
    "steps_per_report": _POSITIVE,
    "steps_per_eval": _POSITIVE,
    "save_every": _POSITIVE,
    "grad_accumulation_steps": _POSITIVE,
    "iters": _NON_NEGATIVE,
    "learning_rate": _NON_NEGATIVE,
    "max_grad_norm": _NON_NEGATIVE,
    "max_skipped_updates": _NON_NEGATIVE,
    "clear_cache_threshold": _NON_NEGATIVE,
    "max_seq_length": (2, math.inf),
    "num_layers": (-1, math.inf),
    "seed": (0, 2**32 - 1),
    "lora_parameters.rank": _POSITIVE,
    "lora_parameters.dropout": (0, 1 - 2**-24),
}
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    dict: "a mapping",
    list: "a list",
}
_MAPPING_KEYS = ("optimizer_config", "lr_schedule", "lora_parameters", "set")
_LORA_TYPES = {"rank": int, "scale": float, "dropout": float, "keys": list}
# These describe one invocation. A checkpoint must not grant `trust_remote_code` either.
_UNSAVED_KEYS = ("adapter_path", "config", "overwrite", "resume", "test", "trust_remote_code")
# These determine the trainable weights, or the meaning of the position in the data.
_FIXED_KEYS = ("fine_tune_type", "num_layers", "lora_parameters", "batch_size", "seed")


def read_explicit_settings(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the validated settings of the flags and of the YAML file that they name."""
    flags = {key: _validate_setting(key, value) for key, value in parse_flags(arguments).items()}
    if not (path := flags.get("config")):
        return flags
    config = read_config(path)
    try:
        config = {key: _validate_setting(key, value) for key, value in config.items()}
    except Error as error:
        raise Error(f"`{path}`: {error}") from None
    if "learning_rate" in flags and config.get("lr_schedule"):
        output.print_warning(f"--learning-rate has no effect, because `{path}` has `lr_schedule`")
    return _override_settings(config, flags)


def merge_settings(explicit: Mapping[str, Any], saved: Mapping[str, Any] | None) -> SimpleNamespace:
    """Add the settings of the run to resume, and the defaults."""
    # `learning_rate` stays None unless it is given, because a rule has its own default.
    values = copy.deepcopy(DEFAULTS) | {"learning_rate": None}
    if saved:
        values |= {key: value for key, value in saved.items() if key not in _UNSAVED_KEYS}
        _check_changes(values, explicit)
    settings = SimpleNamespace(**_override_settings(values, explicit))
    settings.train |= settings.resume
    if settings.fine_tune_type == "full":
        settings.lora_parameters = None
    if not (settings.train or settings.test):
        raise Error("expected at least one of --train, --resume and --test")
    return settings


def list_changes(settings: SimpleNamespace, saved: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} is {value!r} (was {saved[key]!r})"
        for key, value in vars(settings).items()
        if key not in _UNSAVED_KEYS and saved.get(key, value) != value
    ]


def _override_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {**base, **overrides, "set": base.get("set", {}) | overrides.get("set", {})}


def _check_changes(saved: Mapping[str, Any], explicit: Mapping[str, Any]) -> None:
    for key in _FIXED_KEYS:
        if saved[key] is not None and explicit.get(key, saved[key]) != saved[key]:
            raise Error(
                f"--resume cannot change `{key}` from {saved[key]!r} to {explicit[key]!r}. To start"
                " a new run from the adapters, pass --resume-adapter-file and another"
                " --adapter-path"
            )
    if "learning_rate" in explicit and saved["lr_schedule"] and "lr_schedule" not in explicit:
        output.print_warning("`learning_rate` has no effect, because the run has `lr_schedule`")
    if explicit.get("resume_adapter_file") not in (None, saved["resume_adapter_file"]):
        output.print_warning(
            "`resume_adapter_file` has no effect, because --resume loads the checkpoint's weights"
        )


def _validate_setting(key: str, value: Any) -> Any:
    if key not in DEFAULTS:
        message = f"there is no setting `{key}`"
        raise make_unknown_name_error(message, key.replace("-", "_"), DEFAULTS)
    if key == "hf_dataset":
        return _validate_hub_datasets(value)
    if key == "clear_cache_threshold" and isinstance(value, str):
        try:
            value = parse_size(value)
        except argparse.ArgumentTypeError as error:
            raise Error(f"`{key}`: {error}") from None
    value = _validate_value(key, value, _get_expected_type(key))
    action = get_flag_actions().get(key)
    if action and action.choices and value not in action.choices:
        raise make_unknown_name_error(f"`{key}` cannot be {value!r}", value, action.choices)
    if key in ("val_batches", "test_batches") and value < 1 and value != -1:
        raise Error(f"`{key}` must be positive, or -1 for all batches; got {value}")
    if key == "report_to":
        _check_services(value)
    return _validate_lora_parameters(value) if key == "lora_parameters" else value


def _get_expected_type(key: str) -> type:
    if key in _MAPPING_KEYS:
        return dict
    return str if DEFAULTS[key] is None else type(DEFAULTS[key])


def _validate_value(key: str, value: Any, expected_type: type) -> Any:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if is_number and (expected_type is float or (expected_type is int and value == int(value))):
        minimum, maximum = _RANGES.get(key, (-math.inf, math.inf))
        if not minimum <= value <= maximum:
            bounds = f"at least {minimum}" if value < minimum else f"at most {maximum}"
            raise Error(f"`{key}` must be {bounds}; got {value}")
        return expected_type(value)
    if expected_type is float or type(value) is not expected_type:
        raise Error(f"`{key}` must be {_TYPE_NAMES[expected_type]}; got {value!r:.100}")
    return value


def _validate_lora_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(DEFAULTS["lora_parameters"])
    for name, value in parameters.items():
        key = f"lora_parameters.{name}"
        if name == "alpha":
            message = f"mlx-lm ignores `{key}`, and takes `scale`, which is alpha / rank"
            if "scale" not in parameters:
                raise Error(message)
            output.print_warning(message)
        elif name not in _LORA_TYPES:
            raise make_unknown_name_error(f"there is no setting `{key}`", name, _LORA_TYPES)
        elif value is not None:
            result[name] = _validate_value(key, value, _LORA_TYPES[name])
    return result


def _validate_hub_datasets(value: Any) -> Any:
    for dataset in value if isinstance(value, list) else [value] * bool(value):
        if not (isinstance(dataset, dict) and isinstance(dataset.get("path"), str)):
            raise Error(f"`hf_dataset` has {dataset!r:.100}; expected a mapping that has `path`")
    return value


def _check_services(services: str) -> None:
    for name in filter(None, (service.strip().lower() for service in services.split(","))):
        if name not in (supported := lm_callbacks.SUPPORT_CALLBACK):
            raise make_unknown_name_error(f"`report_to` cannot be {name!r}", name, supported)
        if getattr(lm_callbacks, name, True) is None:
            raise Error(f"`report_to` is {name}, which is not installed: pip install {name}")

"""Describes what a standard initializer samples from, in terms that other libraries have."""

import math
from dataclasses import dataclass

from optdsl.api.initializer import Initializer
from optdsl.experiments.timing.harness import SkipCandidate
from optdsl.experiments.timing.optimizer_mappings import get_standard_name
from optdsl.experiments.timing.workloads import Shape

# The standard deviation of a unit normal distribution truncated at -2 and 2.
_TRUNCATED_STD = 0.87962566103423978
_KINDS = {"random_normal": "normal", "random_uniform": "uniform", "truncated_normal": "truncated"}
_CONSTANTS = {"zeros": 0.0, "ones": 1.0}
_FAN_MODES = {"xavier": "fan_avg", "glorot": "fan_avg", "lecun": "fan_in"}


@dataclass(frozen=True)
class Distribution:
    kind: str
    arguments: tuple[float, ...]
    """In the order that the standard initializer of this kind declares them."""


def find_distribution(initializer: Initializer, shape: Shape) -> Distribution | None:
    """Returns None if `initializer` is not from the standard library."""
    hyperparameters = initializer.hyperparameters
    if not (name := get_standard_name(hyperparameters)):
        return None
    values = {key: hyperparameters.get_value(key) for key in hyperparameters.signature}
    scalars = {key: float(value) for key, value in values.items() if isinstance(value, float | int)}
    if name in _CONSTANTS:
        return Distribution("constant", (_CONSTANTS[name],))
    family, _, kind = name.partition("_")
    if name == "variance_scaling" or family in ("he", "kaiming", *_FAN_MODES):
        scale = scalars["scale"] if "scale" in scalars else scalars["gain"] ** 2
        mode = _FAN_MODES.get(family) or str(values["mode"])
        std = math.sqrt(scale / _compute_fan(shape, mode, initializer.options.layout))
        return _build_zero_mean_distribution(str(values.get("distribution", kind)), std)
    return Distribution(_KINDS.get(name, name), tuple(scalars.values()))


def _compute_fan(shape: Shape, mode: str, layout: str) -> float:
    if layout != "mlx":
        raise SkipCandidate(f"`layout` is {layout!r}, and baselines support only 'mlx'")
    size = math.prod(shape)
    fan_in, fan_out = (size / shape[0], size / shape[-1]) if shape[1:] else (size, size)
    means = {"fan_avg": (fan_in + fan_out) / 2, "fan_geo_avg": math.sqrt(fan_in * fan_out)}
    return ({"fan_in": fan_in, "fan_out": fan_out} | means)[mode]


def _build_zero_mean_distribution(kind: str, std: float) -> Distribution:
    if kind == "normal":
        return Distribution("normal", (0, std))
    if kind == "uniform":
        return Distribution("uniform", (-math.sqrt(3) * std, math.sqrt(3) * std))
    parent_std = std / _TRUNCATED_STD
    return Distribution("truncated", (0, parent_std, -2 * parent_std, 2 * parent_std))

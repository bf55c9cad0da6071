"""Sample schedules and initializers for plotting."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from optdsl.api.initializer import Initializer
from optdsl.api.schedule import Schedule
from optdsl.diagnostics.errors import Error

MAX_STEP_COUNT = 2**31 - 1
_SAMPLE_COUNT = 4001
_MIN_STEP_COUNT = 1000
_MIN_RELATIVE_SLOPE = 0.01
"""A slope below this fraction of the mean counts as flat, since a decay never reaches zero."""
_BATCH_SIZE = 256
_ACTIVATIONS: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
    "no activation": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
}


def sample_schedule(schedule: Schedule, step_count: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced steps up to `step_count` (estimated if None) and their values."""
    steps = _build_step_grid(step_count or _estimate_step_count(schedule))
    values = schedule(steps)
    if not np.isfinite(values).any():
        raise Error(f"`{schedule.hyperparameters.name}` has no finite value to plot")
    return steps, values


def _build_step_grid(step_count: int) -> np.ndarray:
    return np.unique(np.linspace(0, step_count, _SAMPLE_COUNT).round().astype(np.int64))


def _estimate_step_count(schedule: Schedule) -> int:
    """Return a step shortly after the schedule's last visible change.

    The search range is based on the largest argument, which is usually a step count.
    """
    arguments = schedule.hyperparameters.resolve_group().numeric_values.values()
    largest_argument = max([_MIN_STEP_COUNT / 4, *filter(math.isfinite, arguments)])
    steps = _build_step_grid(int(min(4 * largest_argument, MAX_STEP_COUNT)))
    values = np.nan_to_num(schedule(steps), posinf=0, neginf=0)
    min_change = _MIN_RELATIVE_SLOPE * np.ptp(values) / _SAMPLE_COUNT
    change_indices = np.flatnonzero(np.abs(np.diff(values)) > min_change)
    if not change_indices.size:
        return _MIN_STEP_COUNT
    last_change = steps[change_indices[-1] + 1]
    longest_plateau = np.diff(steps[change_indices], prepend=0).max()
    return int(min(steps[-1], max(math.ceil(1.1 * last_change), last_change + longest_plateau - 1)))


def propagate_variance(
    initializer: Initializer, width: int, depth: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Pass a standard normal input through `depth` square layers without biases.

    Returns the first layer's weights and, for each activation function, the variance of the input
    followed by that of each layer's output.
    """
    inputs = np.random.default_rng(0).normal(size=(_BATCH_SIZE, width))
    signals = dict.fromkeys(_ACTIVATIONS, inputs)
    variances = {name: [signal.var()] for name, signal in signals.items()}
    for layer_index in range(depth):
        sample = initializer.sample((width, width), name=f"layers.{layer_index}.weight")
        weights = np.array(sample, np.float64)
        if not np.isfinite(weights).all():
            raise Error(f"`{initializer.hyperparameters.name}` returns weights that are not finite")
        if layer_index == 0:
            first_weights = weights
        for name, activation in _ACTIVATIONS.items():
            with np.errstate(all="ignore"):
                outputs = signals[name] @ weights.T
                variances[name].append(outputs.var())
                signals[name] = activation(outputs)
    return first_weights, {name: np.array(values) for name, values in variances.items()}

"""The base class of schedules, which accept a step as a number or as an array."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import get_dtype_name
from optdsl.diagnostics.errors import Error
from optdsl.runtime.settings.values import convert_to_float


class StepFunction(ABC):
    """Dispatches a step to `evaluate_scalar` or `evaluate_array`."""

    accepts_int_step: bool
    """False if it contains a user's function, which may need the step as an MLX array."""

    def __call__(self, step: Any) -> Any:
        """Return the value after `step` updates: a float for a number, an array for an array."""
        adapter = None if type(step) is int else get_adapter(step)
        if adapter is None or isinstance(step, np.generic):
            number = convert_to_float(step, "a schedule's step")
            with np.errstate(all="ignore"):
                return self.evaluate_scalar(step if type(step) is int else number)
        if not any(kind in get_dtype_name(step) for kind in ("int", "float")):
            raise Error(
                f"a schedule's step cannot have dtype {get_dtype_name(step)}; expected an integer"
                " or floating-point dtype"
            )
        if adapter.name == "mlx":
            value = self.evaluate_array(step, adapter.module)
            has_step_shape = value.shape == step.shape
            return value if has_step_shape else adapter.module.broadcast_to(value, step.shape)
        with np.errstate(all="ignore"):
            return np.array(np.broadcast_to(self.evaluate_array(step, np), step.shape), np.float64)

    @abstractmethod
    def evaluate_scalar(self, step: float) -> float: ...

    @abstractmethod
    def evaluate_array(self, steps: Any, array_module: Any) -> Any:
        """Return an array of `array_module` that broadcasts to the shape of `steps`."""


def accepts_int_step(schedule: Callable[[Any], Any]) -> bool:
    return isinstance(schedule, StepFunction) and schedule.accepts_int_step

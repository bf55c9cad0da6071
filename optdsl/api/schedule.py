"""`Schedule`: a schedule rule with its arguments, which is a function of the step."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from optdsl.api.display import ReprMixin
from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import ArrayLibrary
from optdsl.backends.registry import create_scalar_function
from optdsl.compiler import (
    ParameterSpec,
    PassOptions,
    add_nan_on_failure,
    plan_model,
    report_failed_requirement,
    specialize_rule,
)
from optdsl.ir.types import DType
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.values import collect_traced_arrays, convert_to_float
from optdsl.runtime.step_function import StepFunction, accepts_int_step

type ScheduleFunction = Callable[[Any], Any]


class _CompiledSchedule:
    """A schedule, compiled for one array library and precision."""

    def __init__(
        self, hyperparameters: Hyperparameters, library: ArrayLibrary, dtype: DType
    ) -> None:
        resolved = hyperparameters.resolve_group()
        self._invocation, self._values = resolved.invocation, resolved.numeric_values
        self._placeholder = ParameterSpec("", (), dtype)
        self._lowered = specialize_rule(self._invocation, self._values, self._placeholder)
        options = PassOptions(float32_scalars=dtype is DType.FLOAT32)
        (plan,) = plan_model((add_nan_on_failure(self._lowered),), options)
        self.compute_value = create_scalar_function(plan, self._values, library)

    def check_requirements(self, scheduled_values: dict[str, float]) -> None:
        values = {**self._values, **scheduled_values}
        if not self._lowered.check_guards(self._lowered.step_checks, values, ()):
            report_failed_requirement(self._invocation, values, self._placeholder)


class Schedule(ReprMixin, StepFunction):
    """A function from the number of updates made to a value. Its arguments may be schedules."""

    def __init__(self, hyperparameters: Hyperparameters) -> None:
        self.hyperparameters = hyperparameters
        self._numpy_schedule = _CompiledSchedule(hyperparameters, "numpy", DType.FLOAT64)
        self.traced_arrays = hyperparameters.traced_arrays
        self._mlx_schedules: dict[DType, _CompiledSchedule] = {}
        self._inner_schedules = hyperparameters.resolve_group().schedules
        self.accepts_int_step = all(map(accepts_int_step, self._inner_schedules.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self.hyperparameters,)

    def evaluate_scalar(self, step: float) -> float:
        scheduled_values = {
            key: convert_to_float(schedule(step), f"the value of the schedule of `{key}`")
            for key, schedule in self._inner_schedules.items()
        }
        if scheduled_values:
            self._numpy_schedule.check_requirements(scheduled_values)
        return float(self._numpy_schedule.compute_value(step, scheduled_values))

    def evaluate_array(self, steps: Any, array_module: Any) -> Any:
        values = {key: schedule(steps) for key, schedule in self._inner_schedules.items()}
        if array_module is np:
            return self._numpy_schedule.compute_value(steps, values)
        # MLX has float64 only on the CPU, where it needs fewer operations than pairs of float32.
        dtype = DType.FLOAT64 if load_adapter("mlx").get_device() == "cpu" else DType.FLOAT32
        if dtype not in self._mlx_schedules:
            self._mlx_schedules[dtype] = _CompiledSchedule(self.hyperparameters, "mlx", dtype)
        return self._mlx_schedules[dtype].compute_value(steps, values).astype(array_module.float32)


class JoinedSchedule(StepFunction):
    def __init__(self, schedules: list[ScheduleFunction], boundaries: list[int]) -> None:
        self.schedules, self.boundaries = schedules, boundaries
        self.accepts_int_step = all(map(accepts_int_step, schedules))
        self.traced_arrays = collect_traced_arrays(schedules)

    def __repr__(self) -> str:
        return f"join_schedules({self.schedules}, {self.boundaries})"

    def evaluate_scalar(self, step: float) -> float:
        index = bisect.bisect_right(self.boundaries, step)
        value = self.schedules[index](step - self.boundaries[index - 1] if index else step)
        return convert_to_float(value, "the value of a joined schedule")

    def evaluate_array(self, steps: Any, array_module: Any) -> Any:
        xp = array_module
        if steps.dtype in (xp.int8, xp.uint8, xp.int16, xp.uint16):
            steps = steps.astype(xp.int32)
        value = self.schedules[0](steps)
        for boundary, schedule in zip(self.boundaries, self.schedules[1:], strict=True):
            # MLX's optimizers count in uint64, where a plain difference would wrap around.
            relative_steps = xp.maximum(steps, boundary) - boundary
            value = xp.where(steps < boundary, value, schedule(relative_steps))
        return xp.array(value)

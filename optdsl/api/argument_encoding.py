"""Converts an argument's value to JSON data and back, as docs/formats/checkpoint.md specifies."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

from optdsl.api.schedule import JoinedSchedule, Schedule
from optdsl.compiler import find_library_definition
from optdsl.diagnostics.errors import Error
from optdsl.runtime.schedules import evaluate_schedule
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.values import HyperparameterValue, convert_list
from optdsl.runtime.step_function import accepts_int_step

_SAMPLE_STEPS = (0, 1, 7, 61, 509, 4093, 32749, 262139)


@dataclass(frozen=True)
class MissingSchedule:
    """Replaces a schedule whose code a state cannot hold, until the user assigns it again."""

    key: str
    name: str
    values: tuple[float | None, ...]
    """Its values at `_SAMPLE_STEPS`, or None where it raised an exception."""

    def __call__(self, step: object) -> NoReturn:
        raise Error(
            f"the saved run assigned the schedule `{self.name}` to `{self.key}`, and a state cannot"
            f" hold its code; assign `{self.key}` again after loading"
        )

    def matches_schedule(self, value: object) -> bool:
        """Return whether `value` has the saved values, up to the rounding of another device."""
        return callable(value) and all(
            saved == actual
            if saved is None or actual is None
            else math.isclose(saved, actual, rel_tol=1e-5)
            for saved, actual in zip(self.values, _sample_schedule(value), strict=True)
        )


def encode_value(value: HyperparameterValue) -> Any:
    if not callable(value):
        return value
    if isinstance(value, MissingSchedule):
        return {"function": value.name, "values": value.values}
    if data := _encode_standard_schedule(value):
        return data
    name = repr(value) if accepts_int_step(value) else type(value).__qualname__
    return {"function": getattr(value, "__qualname__", name), "values": _sample_schedule(value)}


def decode_value(data: Any, key: str) -> HyperparameterValue:
    match data:
        case bool() | str():
            return data
        case int() | float():
            return float(data)
        case list():
            return convert_list(key, data)
        case {"function": str(name), "values": [*values]} if len(values) == len(_SAMPLE_STEPS):
            if all(isinstance(value, float | None) for value in values):
                return MissingSchedule(key, name, tuple(values))
        case {"schedules": list(items), "boundaries": list(boundaries)}:
            schedules: list[Any] = [decode_value(item, key) for item in items]
            if len(boundaries) == len(items) - 1 and all(map(callable, schedules)):
                return JoinedSchedule(schedules, boundaries)
        case {"schedule": str(name), "arguments": dict(arguments)}:
            definition = find_library_definition(name)
            if definition and definition.declaration.kind == "schedule":
                hyperparameters = Hyperparameters({"": definition}, {})
                for argument, item in arguments.items():
                    value = decode_value(item, key)
                    hyperparameters = hyperparameters.replace_value(argument, value)
                return Schedule(hyperparameters)
    raise Error(
        f"the saved value of `{key}` is {data!r:.200};"
        " expected a number, a string, a list or a schedule"
    )


def _sample_schedule(schedule: Any) -> list[float | None]:
    def evaluate_step(step: int) -> float | None:
        try:
            return float(evaluate_schedule(schedule, "", step, is_traced=False))
        except Error:
            # A schedule need not be defined beyond the end of its run.
            return None

    return list(map(evaluate_step, _SAMPLE_STEPS))


def _encode_standard_schedule(value: object) -> dict[str, Any] | None:
    """Return None unless `value` consists only of the standard library's schedules."""
    if isinstance(value, JoinedSchedule):
        items = list(map(_encode_standard_schedule, value.schedules))
        return {"schedules": items, "boundaries": value.boundaries} if all(items) else None
    if not isinstance(value, Schedule):
        return None
    hyperparameters = value.hyperparameters
    if find_library_definition(hyperparameters.name) is not hyperparameters.definitions[""]:
        return None
    arguments = {
        name: _encode_standard_schedule(item) if callable(item) else item
        for name, item in hyperparameters.values.items()
    }
    if None in arguments.values():
        return None
    return {"schedule": hyperparameters.name, "arguments": arguments}

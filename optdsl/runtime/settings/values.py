"""Validates and converts the name and the value of one argument."""

import math
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import Array, is_real_scalar
from optdsl.compiler import (
    Definition,
    ListArgument,
    RuleArgument,
    find_list_excess,
)
from optdsl.diagnostics.errors import Error

type HyperparameterValue = float | str | ListArgument | Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class TracedValue:
    """An array of a running MLX transformation. A step reads it as a constant schedule."""

    array: Array

    def __call__(self, step: object) -> Array:
        return self.array

    def __repr__(self) -> str:
        return "<traced array>"

    @property
    def traced_arrays(self) -> list[Array]:
        return [self.array]


def collect_traced_arrays(values: Iterable[object]) -> list[Array]:
    """Return the traced arrays among argument values, including those inside schedules."""
    return [array for value in values for array in getattr(value, "traced_arrays", ())]


def normalize_argument_name(name: object) -> str:
    """Python normalizes a keyword argument's name as the language does, but not a dict's key."""
    normalized = unicodedata.normalize("NFKC", str(name))
    return "lr" if normalized == "learning_rate" else normalized


def validate_value(argument: RuleArgument, value: object) -> HyperparameterValue:
    """Return `value` as a float, a Boolean, a string, a tuple or a schedule, or else raise."""
    name, default = argument.name, argument.literal_default
    # A scheduler assigns at every step.
    if type(value) is type(default) is float and not math.isnan(value):
        return value
    if isinstance(default, tuple) or (default is None and isinstance(value, list | tuple)):
        return convert_list(name, value)
    if isinstance(default, str) or isinstance(value, str):
        if isinstance(value, str) and (default is None or isinstance(default, str)):
            return value
        expected = {str: "a string", bool: "true or false"}.get(type(default), "a number")
        raise Error(f"`{name}` must be {expected}, not {value!r}")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(definition := getattr(value, "definition", None), Definition):
        rule_name = definition.declaration.name.text
        raise Error(f"`{name}` is the rule `{rule_name}`; call it, as in {rule_name}(...)")
    if hasattr(configured := getattr(value, "hyperparameters", None), "definitions"):
        assert configured
        kind = configured.definitions[""].declaration.kind
        if kind != "schedule":
            raise Error(f"`{name}` cannot be the {kind} `{configured.name}`")
    if callable(value):
        return value
    if (adapter := get_adapter(value)) and is_real_scalar(value) and adapter.is_traced([value]):
        return TracedValue(cast(Array, value).reshape(()))
    number = convert_to_float(value, f"`{name}`")
    if math.isnan(number):
        raise Error(f"`{name}` cannot be NaN")
    return number


def convert_list(name: str, value: object) -> ListArgument:
    """Return an immutable copy of a list or tuple of numbers, Booleans, strings and such lists."""
    if not isinstance(value, list | tuple):
        raise Error(f"`{name}` must be a list or a tuple, not {type(value).__name__}")
    if excess := find_list_excess(value):
        raise Error(f"the list `{name}` {excess}")

    def convert_item(item: object, path: str) -> Any:
        if isinstance(item, list | tuple):
            return tuple(convert_item(x, f"{path}[{index}]") for index, x in enumerate(item))
        if isinstance(item, bool | np.bool_ | str):
            return str(item) if isinstance(item, str) else bool(item)
        if math.isnan(number := convert_to_float(item, f"`{path}`")):
            raise Error(f"`{path}` cannot be NaN")
        # Lists that are equal share compiled code, so -0.0 becomes 0.0.
        return number + 0.0

    return cast(ListArgument, convert_item(value, name))


def convert_to_float(value: Any, description: str) -> float:
    """Convert a real number or an array of one element. `description` names it in errors."""
    if type(value) is float:
        return value
    with suppress(OverflowError, TypeError, ValueError):
        if isinstance(value, Real):
            return float(value)
        if (adapter := get_adapter(value)) and is_real_scalar(value):
            if adapter.is_traced([value]):
                raise Error(
                    f"{description} must be a number here, not an array of a running transformation"
                )
            if isinstance(item := value.item(), Real):
                return float(item)
    shape = f" of shape {value.shape}" if get_adapter(value) else ""
    raise Error(f"{description} must be one real number, not {type(value).__name__}{shape}")

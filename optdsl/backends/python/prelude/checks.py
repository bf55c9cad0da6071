"""The input checks of standalone NumPy and MLX modules, which copy their source."""

import fnmatch
import math
from typing import Any

import numpy as xp

Array = Any


def check_lengths(params: list[Array], **sequences: list[Any]) -> None:
    for name, items in {"params": params, **sequences}.items():
        if not isinstance(items, (list, tuple)):
            raise ValueError(f"`{name}` has type {type(items).__name__}; expected a list")
        if len(items) != len(params):
            raise ValueError(f"`{name}` has {len(items)} items; expected {len(params)}")


def check_array(name: str, array: Array, shape: tuple[int, ...], *dtypes: Any) -> None:
    if not hasattr(array, "dtype"):
        raise ValueError(f"`{name}` has type {type(array).__name__}; expected an array")
    if array.shape != shape:
        raise ValueError(f"`{name}` has shape {array.shape}; expected {shape}")
    if array.dtype not in dtypes:
        expected = " or ".join(getattr(dtype, "__name__", str(dtype)) for dtype in dtypes)
        raise ValueError(f"`{name}` has dtype {array.dtype}; expected {expected}")


def check_parameter(name: str, param: Array, dtype: Any, lengths: Any) -> None:
    """In `lengths`, None stands for any nonzero length; as a whole, it stands for any shape."""
    if param is None:
        return
    shape = getattr(param, "shape", ())
    check_array(name, param, shape, dtype)
    if lengths is not None and (
        len(shape) != len(lengths)
        or any(
            shape[axis] == 0 if n is None else shape[axis] != n for axis, n in enumerate(lengths)
        )
    ):
        expected = ", ".join(f"d{i}" if n is None else str(n) for i, n in enumerate(lengths))
        raise ValueError(
            f"`{name}` has shape {shape}; expected ({expected}). Emit a module for this --shape"
        )


def check_state(name: str, state: dict[str, Array], types: dict[str, Any]) -> None:
    if sorted(state) != sorted(types):
        raise ValueError(f"`{name}` has the keys {sorted(state)}; expected {sorted(types)}")
    for label, (shape, dtype) in types.items():
        check_array(f"{name}[{label!r}]", state[label], shape, dtype)


def check_name(name: str, value: str, glob_matches: dict[str, bool]) -> None:
    for pattern, must_match in glob_matches.items():
        if fnmatch.fnmatchcase(value, pattern) != must_match:
            relation = "matches" if must_match else "does not match"
            raise ValueError(
                f"`{name}` is {value!r}; expected a name that {relation} {pattern!r}."
                " Emit a module for this name with --shape NAME=SHAPE"
            )


def check_guards(evaluate: Any, params: list[Array], grads: list[Array], *arguments: Any) -> Array:
    """Raise if a guard is false. Return True, or the conjunction of the traced guards."""
    is_valid = True
    arrays = [grads[index] if param is None else param for index, param in enumerate(params)]
    for shape in dict.fromkeys(getattr(array, "shape", ()) for array in arrays):
        for condition, description, values in evaluate(shape, *arguments):
            try:
                is_satisfied = bool(condition)
            except ValueError:
                # An argument is an array that mx.compile or mx.vmap is tracing.
                is_valid = condition & is_valid
                continue
            if not is_satisfied:
                actual = ", ".join(
                    f"{k}={v if k == 'shape' else v.item()}" for k, v in values.items()
                )
                raise ValueError(f"this module requires {description}, but got {actual}")
    return is_valid


def mask_results(is_valid: Array, results: list[Array]) -> list[Array]:
    """A traced guard cannot raise, so it turns the results into NaN."""
    return results if is_valid is True else [xp.where(is_valid, x, math.nan) for x in results]

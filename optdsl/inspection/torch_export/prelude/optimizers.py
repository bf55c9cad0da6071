"""Reads and writes parameters, and binds the arguments of inner optimizers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def read_parameter(tensor: Tensor, state: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return copies of the weights and of their gradient, in at least float32."""
    if tensor.grad is None or tensor.grad.layout != torch.strided or tensor.is_complex():
        raise ValueError(f"expected a dense real gradient, but got {tensor.grad!r:.200}")
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    param = tensor.to(dtype, copy=True)
    if (master := state.get("master_param")) is not None:
        # Weights that were changed since the last step take precedence.
        param = torch.where(master.to(tensor.dtype) == tensor, master, param)
    return param, tensor.grad.to(dtype, copy=True)


def write_parameter(tensor: Tensor, state: dict[str, Any], param: Tensor) -> None:
    """Store `param`. 16-bit weights keep a float32 copy, in which small steps accumulate."""
    tensor.copy_(param)
    if tensor.element_size() < 4:
        state["master_param"] = param


def copy_state(state: dict[str, Any]) -> dict[str, Any]:
    """Copy the nested dictionaries. They can share tensors, which are never modified."""
    return {key: copy_state(x) if isinstance(x, dict) else x for key, x in state.items()}


def find_owner(optimizer: Any, name: str) -> tuple[list[str], Any]:
    """Return the path to the outermost optimizer that has the argument `name`, and its value."""
    queue: list[tuple[list[str], Any]] = [([], optimizer)]
    for path, candidate in queue:
        if name in (parameters := inspect.signature(candidate).parameters):
            return path, parameters[name].default
        queue.extend(([*path, key], x) for key, x in candidate.keywords.items() if callable(x))
    raise ValueError(f"`{optimizer.func.__name__}` has no argument `{name}`")


def get_argument(optimizer: Any, name: str) -> Any:
    return find_owner(optimizer, name)[1]


def override_arguments(optimizer: Any, /, **overrides: Any) -> Any:
    """Return `optimizer` with each override in the outermost optimizer that has that argument."""
    for name, value in overrides.items():
        if path := find_owner(optimizer, name)[0]:
            name, value = path[0], override_arguments(optimizer.keywords[path[0]], **{name: value})
        optimizer = functools.partial(optimizer, **{name: value})
    return optimizer


def count_updates(optimizer: Callable[..., Any], state: dict[str, Any], key: str) -> Any:
    """Wrap `optimizer` so that `state[key]` counts the steps in which it runs, for schedules."""
    count = state.get(key, 0) + 1

    @functools.wraps(optimizer)
    def run_optimizer(*args: Any, **kwargs: Any) -> Any:
        state[key] = count
        return optimizer(*args, **kwargs)

    return run_optimizer

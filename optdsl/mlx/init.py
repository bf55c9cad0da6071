"""A replacement for `mlx.nn.init`, with the same names, signatures, distributions and exceptions.

Each initializer first calls MLX's, which validates the arguments and returns a lazy array. That
array is the rule's template, and is never evaluated.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn.init as mlx_init
from mlx.nn.init import constant, identity

from optdsl import compiler
from optdsl.api.initializer import Initializer
from optdsl.api.rules import get_rule
from optdsl.diagnostics.errors import Error

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "normal",
    "orthogonal",
    "sparse",
    "uniform",
]

type InitializerFunction = Callable[..., mx.array]


def normal(
    mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32
) -> InitializerFunction:
    """Return an initializer that samples a normal distribution."""
    return _replace_initializer(
        mlx_init.normal(mean, std, dtype), "random_normal", lambda a: (mean, std)
    )


def uniform(
    low: float = 0.0, high: float = 1.0, dtype: mx.Dtype = mx.float32
) -> InitializerFunction:
    """Return an initializer that samples uniformly between `low` and `high`."""
    return _replace_initializer(
        mlx_init.uniform(low, high, dtype), "random_uniform", lambda a: (low, high)
    )


def glorot_normal(dtype: mx.Dtype = mx.float32) -> InitializerFunction:
    """Return `initializer(a, gain=1.0)`: normal, of variance `2 gain^2 / (fan_in + fan_out)`."""
    return _replace_initializer(mlx_init.glorot_normal(dtype), "glorot_normal", _bind_glorot)


def glorot_uniform(dtype: mx.Dtype = mx.float32) -> InitializerFunction:
    """Return `initializer(a, gain=1.0)`: uniform, of variance `2 gain^2 / (fan_in + fan_out)`."""
    return _replace_initializer(mlx_init.glorot_uniform(dtype), "glorot_uniform", _bind_glorot)


def he_normal(dtype: mx.Dtype = mx.float32) -> InitializerFunction:
    """Return `initializer(a, mode="fan_in", gain=1.0)`: normal, of variance `gain^2 / fan`."""
    return _replace_initializer(mlx_init.he_normal(dtype), "he_normal", _bind_he)


def he_uniform(dtype: mx.Dtype = mx.float32) -> InitializerFunction:
    """Return `initializer(a, mode="fan_in", gain=1.0)`: uniform, of variance `gain^2 / fan`."""
    return _replace_initializer(mlx_init.he_uniform(dtype), "he_uniform", _bind_he)


def sparse(
    sparsity: float, mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32
) -> InitializerFunction:
    """Return an initializer of normal matrices with `ceil(sparsity * cols)` zeros in each row."""
    return _replace_initializer(
        mlx_init.sparse(sparsity, mean, std, dtype),
        "mlx_sparse",
        lambda a: (math.ceil(sparsity * a.shape[1]), mean, std),
    )


def orthogonal(gain: float = 1.0, dtype: mx.Dtype = mx.float32) -> InitializerFunction:
    """Return an initializer of matrices with orthonormal rows or columns, times `gain`."""
    return _replace_initializer(mlx_init.orthogonal(gain, dtype), "orthogonal", lambda a: (gain,))


def _bind_glorot(a: mx.array, gain: float = 1.0) -> tuple[Any, ...]:
    return (gain,)


def _bind_he(a: mx.array, mode: str = "fan_in", gain: float = 1.0) -> tuple[Any, ...]:
    return gain, mode


def _replace_initializer(
    mlx_initializer: InitializerFunction,
    rule_name: str,
    bind_arguments: Callable[..., tuple[Any, ...]],
) -> InitializerFunction:
    """`bind_arguments` maps the arguments of `mlx_initializer` to those of the rule."""

    @functools.wraps(mlx_initializer)
    def initialize_array(*positional: Any, **keywords: Any) -> mx.array:
        template = mlx_initializer(*positional, **keywords)
        arguments = bind_arguments(*positional, **keywords)
        if not all(isinstance(argument, float | int | str) for argument in arguments):
            return template
        try:
            result: mx.array = _create_initializer(rule_name, arguments)(template)
        except Error:
            # MLX accepts more than a rule does, such as a call inside a transformation.
            return template
        return result

    return initialize_array


@functools.lru_cache(maxsize=64)
def _create_initializer(rule_name: str, arguments: tuple[Any, ...]) -> Initializer:
    rule = get_rule(rule_name, _load_rules(), include_library=True)
    initializer: Initializer = rule(*arguments, batch_axes=0)
    return initializer


@functools.cache
def _load_rules() -> compiler.Module:
    return compiler.load_file(Path(__file__).with_name("init.opt"))

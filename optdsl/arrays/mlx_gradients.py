"""Differentiates a function of an MLX module or tree."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten


def differentiate_loss(model: Any, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function with the arguments of `loss_fn` that returns its value and gradients."""
    if not hasattr(type(model), "trainable_parameters"):
        return mx.value_and_grad(loss_fn)
    # `mlx.nn` is slow to import, and a module has already imported it.
    from mlx.nn.utils import value_and_grad

    differentiated: Callable[..., Any] = value_and_grad(model, loss_fn)
    return differentiated


def list_arrays(tree: Any) -> list[mx.array]:
    return [pair[1] for pair in tree_flatten(tree) if isinstance(pair[1], mx.array)]


def multiply_hessian(
    compute_gradients: Callable[[Sequence[mx.array]], list[mx.array]],
    weights: Sequence[mx.array],
    vectors: Sequence[mx.array],
    is_traced: bool,
) -> list[mx.array] | None:
    """Return None if `compute_gradients` evaluates an array that depends on the weights.

    MLX then detaches that array from its graph, so the product would lack terms or be 0.
    """
    probe = mx.zeros(1)

    def compute_probed_gradients(*tracers: mx.array) -> list[mx.array]:
        return compute_gradients(tracers if is_traced else [mx.depends(x, probe) for x in tracers])

    # The Hessian is symmetric, and more of MLX's operations have a `vjp` than a `jvp`.
    _, products = mx.vjp(compute_probed_gradients, list(weights), list(vectors))
    # An array that has been evaluated has no inputs, so its graph has no edges.
    mx.export_to_dot(graph := io.StringIO(), probe)
    return products if "->" in graph.getvalue() else None

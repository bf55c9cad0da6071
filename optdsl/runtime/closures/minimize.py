"""Differentiates a loss function with MLX, and supplies an update with all that it may need."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from optdsl.arrays.lookup import get_adapter
from optdsl.diagnostics.errors import Error
from optdsl.runtime.engine import Engine
from optdsl.trees.tree_spec import Tree, flatten_tree


def minimize_loss(
    engine: Engine,
    update_model: Callable[..., None],
    model: Tree,
    loss_fn: Callable[..., Any],
    args: Sequence[Any],
    inputs: Mapping[str, Any],
    transform_gradients: Callable[[Tree], Tree] | None = None,
) -> Any:
    """`transform_gradients` permits release if it is lazy, and treats each leaf separately."""
    if not callable(loss_fn):
        raise Error(f"`loss_fn` must be a function, not a {type(loss_fn).__name__}")
    if "closure" in inputs:
        raise Error("`minimize` takes no `closure`, because it makes one from `loss_fn`")
    adapter = next(filter(None, map(get_adapter, flatten_tree(model)[1])), None)
    if not adapter or adapter.is_mutable:
        raise Error(
            "`minimize` differentiates with MLX, so `model` must be a module or a tree of MLX"
            " arrays; for NumPy arrays, call update(model, gradients, closure=f)"
        )
    # These modules import MLX, which is optional.
    from optdsl.arrays.mlx_gradients import differentiate_loss, list_arrays
    from optdsl.arrays.mlx_tracing import is_outside_transformations

    is_eager = not adapter.may_be_tracing() or is_outside_transformations()
    if is_eager:
        # This starts the previous step, so that lazy steps do not accumulate in one graph.
        adapter.is_traced(flatten_tree(model)[1])
    closure = partial(differentiate_loss(model, loss_fn), model, *args)
    result, gradients = closure()
    if transform_gradients:
        gradients = transform_gradients(gradients)
    if "loss" in engine.declared_inputs:
        inputs = {"loss": result[0] if isinstance(result, tuple | list) else result, **inputs}
    # The nodes that order the graph have no derivative and no `vmap` rule.
    can_release = is_eager or adapter.get_trace_kind().is_compile
    losses = list_arrays(result) if can_release else None
    update_model(model, gradients, inputs, closure, losses)
    return result

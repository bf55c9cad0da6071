"""A replacement for `mlx.optimizers.clip_grad_norm`."""

from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.optimizers as mlx_optimizers

from optdsl.api.arithmetic import OperationCache
from optdsl.diagnostics.errors import Error
from optdsl.trees.flattened_tree import pair_leaves
from optdsl.trees.tree_spec import Tree, unflatten_tree

_OPERATIONS = OperationCache("auto")


def clip_grad_norm(grads: Tree, max_norm: Any) -> tuple[Tree, mx.array]:
    """Return `grads` times `min(1, max_norm / (norm + 1e-6))`, and their global L2 `norm`."""
    # MLX accepts more than the rule does, such as integer gradients, or raises its own error.
    with suppress(Error):
        flattened = pair_leaves(grads, grads)
        has_elements = any(isinstance(x, mx.array) and x.size for x in flattened.gradients)
        if has_elements and max_norm >= 0:
            operation = _OPERATIONS.get_operation("clip", p=2)
            with operation.engine.lock:
                norm = operation.get_total(operation.run_step(flattened, {"max_norm": max_norm}))
            return unflatten_tree(flattened.spec, flattened.parameters), norm
    return mlx_optimizers.clip_grad_norm(grads, max_norm)  # type: ignore[no-untyped-call, no-any-return]

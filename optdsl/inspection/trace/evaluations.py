"""Evaluates the model for a trace's observers, at the points that they have recomputed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.ir.ops import Op
from optdsl.runtime.closures.evaluator import ModelEvaluator
from optdsl.trees.flattened_tree import FlattenedTree


def evaluate_call(
    create_evaluator: Callable[[], ModelEvaluator],
    flattened: FlattenedTree,
    op: Op,
    operands: Mapping[str, list[Any]],
) -> dict[str, Array]:
    """Return the result of `op` by parameter name, given each one's point and `is_reached`."""
    names, weights = flattened.spec.names, flattened.parameters
    reached = {name: point for name, (point, is_reached) in operands.items() if is_reached}
    points = [
        np.asarray(reached.get(name, np.zeros_like(x) if op is Op.HESSIAN_PRODUCT else x), x.dtype)
        for name, x in zip(names, weights, strict=True)
    ]
    loss, tensors = 0.0, list(map(np.zeros_like, weights))
    if reached and op is Op.HESSIAN_PRODUCT:
        tensors = create_evaluator().compute_hessian_product(points)
    elif reached:
        loss, tensors = create_evaluator().evaluate_model(points, op is Op.GRADIENT_AT)
    if op is Op.LOSS_AT:
        return dict.fromkeys(names, np.float64(loss))
    widened = (x.astype(np.float32) if x.itemsize < 4 else x for x in tensors)
    return dict(zip(names, widened, strict=True))

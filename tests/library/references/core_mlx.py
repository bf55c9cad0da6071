"""MLX's optimizers, on the CPU in float64: the references without bias correction."""

import mlx.core as mx
import numpy as np
from mlx import optimizers

from tests.library.problem import TRANSFORM_RATE, run_descent

OPTIMIZER_CLASSES = {
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
    "adamax": optimizers.Adamax,
    "scale_by_adam": optimizers.Adam,
}


def build_optimizer(rule, bias_correction, lr=TRANSFORM_RATE, beta1=0.9, beta2=0.999, **arguments):
    assert not bias_correction
    return OPTIMIZER_CLASSES[rule](mx.array(lr, mx.float64), [beta1, beta2], **arguments)


def run_case(case):
    def run_step(params, grads, inputs, t):
        trees = [
            {name: mx.array(x, mx.float64) for name, x in tree.items()} for tree in (grads, params)
        ]
        return {name: np.array(x) for name, x in optimizer.apply_gradients(*trees).items()}

    with mx.stream(mx.cpu):
        optimizer = build_optimizer(case.rule, **case.arguments)
        return run_descent(case, run_step)

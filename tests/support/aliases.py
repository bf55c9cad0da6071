"""Functions that keep a reference to an MLX array or to its buffer."""

import mlx.core as mx
import numpy as np

ALIAS_FACTORIES = {
    "identity": lambda x: x,
    "copy": mx.array,
    "reshape": lambda x: evaluate_array(x.reshape(-1)),
    "transpose": lambda x: evaluate_array(x.T),
    "slice": lambda x: evaluate_array(x[1:]),
    "view": lambda x: evaluate_array(x.view(mx.uint32)),
    "stop_gradient": lambda x: evaluate_array(mx.stop_gradient(x)),
    "lazy": lambda x: x * 2,
    "lazy view": lambda x: x.T,
    "numpy": np.asarray,
    "dlpack": np.from_dlpack,
    "memoryview": memoryview,
}


def evaluate_array(x):
    mx.eval(x)
    return x

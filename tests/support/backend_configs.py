"""Combinations of backend, array library and compilation, behind one interface on NumPy trees."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from tests.emulator import HAS_CUDA, HAS_METAL


def _convert_arrays(tree, library):
    convert_array = load_adapter(library).convert_array
    return tree_map(lambda x: None if x is None else convert_array(np.asarray(x)), tree)


def to_mlx(tree):
    return _convert_arrays(tree, "mlx")


def to_torch(tree):
    pytest.importorskip("torch")
    return _convert_arrays(tree, "torch")


def _copy_array(x):
    return None if x is None else np.array(x)


def to_numpy(tree):
    return tree_map(NUMPY.convert_array, tree)


@dataclass(frozen=True)
class BackendConfig:
    backend: str
    library: str
    compiled: bool = False

    def __str__(self):
        return f"{self.backend}-{self.library}{'-compiled' * self.compiled}"

    def copy_arrays(self, tree):
        """Copy the arrays of `tree` into this configuration's library."""
        if self.library == "torch":
            return to_torch(tree)
        return to_mlx(tree) if self.library == "mlx" else tree_map(_copy_array, tree)

    def make_step_function(self, optimizer):
        """Return a function from NumPy parameters and gradients to updated NumPy parameters."""

        def update(params, grads, inputs):
            optimizer.update(params, grads, **inputs)
            return params

        if self.compiled:
            update = mx.compile(update, inputs=optimizer.state, outputs=optimizer.state)

        def run_step(params, grads, **inputs):
            return to_numpy(
                update(self.copy_arrays(params), self.copy_arrays(grads), self.copy_arrays(inputs))
            )

        return run_step


GPU = BackendConfig("cuda" if HAS_CUDA else "metal", "mlx")
"""The backend of this machine's GPU, or emulated Metal if there is none."""
BACKENDS = [
    BackendConfig("numpy", "numpy"),
    BackendConfig("native", "numpy"),
    BackendConfig("mlx", "mlx"),
    GPU,
]
GPU_BACKENDS = [GPU] if HAS_METAL else [BackendConfig("metal", "mlx"), BackendConfig("cuda", "mlx")]
"""Linux can emulate both dialects."""
TORCH = BackendConfig("torch", "torch")
"""A test that copies arrays with it is skipped if PyTorch is not installed."""
ALL_BACKENDS = [*BACKENDS[:3], *GPU_BACKENDS, TORCH]
CONFIGS = [*BACKENDS, BackendConfig("native", "mlx"), BackendConfig("auto", "mlx", compiled=True)]


def make_config_mark(configs):
    """Return a decorator that runs a test once for each of `configs`."""
    return pytest.mark.parametrize("config", configs, ids=str)


parametrize_backends = make_config_mark(BACKENDS)
parametrize_configs = make_config_mark(CONFIGS)
parametrize_gpu_backends = make_config_mark(GPU_BACKENDS)

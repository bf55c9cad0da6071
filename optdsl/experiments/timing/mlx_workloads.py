"""Puts workloads on MLX's default device, for both optdsl's candidates and MLX's."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from optdsl.arrays.lookup import load_adapter
from optdsl.experiments.timing.harness import Candidate
from optdsl.experiments.timing.workloads import Workload, list_leaves
from optdsl.trees.tree_spec import Tree

_gradient_cache = WeakKeyDictionary[Workload, list[Tree]]()


def import_mlx(submodule: str = "core") -> Any:
    """Import `mlx.<submodule>`. Raises `UnavailableError` if MLX is not installed."""
    load_adapter("mlx")
    return importlib.import_module(f"mlx.{submodule}")


class DeviceWorkload(Workload):
    """A workload whose arrays MLX generates on its default device, with no host copy."""

    def export_array(self, array: Any) -> np.ndarray:
        return export_array(array)

    def _negate_arrays(self, arrays: list[Any]) -> list[Any]:
        return _evaluate_arrays(-array for array in arrays)

    def _sample_normal(self, seed: int, scale: float) -> list[Any]:
        mx, dtype = import_mlx(), load_adapter("mlx").get_dtype(self.dtype)
        keys = mx.random.split(mx.random.key(seed), len(self.shapes))
        return _evaluate_arrays(
            mx.random.normal(shape, scale=scale, key=keys[index]).astype(dtype)
            for index, shape in enumerate(self.shapes)
        )


def _evaluate_arrays(arrays: Iterable[Any]) -> list[Any]:
    evaluated = list(arrays)
    import_mlx().eval(evaluated)
    return evaluated


def _release_managed_buffers() -> None:
    """Empty MLX's buffer cache on a GPU.

    On CUDA, a buffer that the host has read or written is in managed memory. The cache matches
    buffers by size alone, and would hand such a buffer to a timed kernel.
    """
    if load_adapter("mlx").get_device() != "cpu":
        mx = import_mlx()
        mx.synchronize()
        mx.clear_cache()


def copy_to_device(arrays: Iterable[Any]) -> list[Any]:
    """Copy NumPy or MLX arrays to new buffers that a kernel on the default device allocated."""
    # `sources` outlives the evaluation, so that no source buffer is donated to its copy.
    sources = [load_adapter("mlx").convert_array(array) for array in arrays]
    _release_managed_buffers()
    copies = _evaluate_arrays(source * 1 for source in sources)
    del sources
    _release_managed_buffers()
    return copies


def export_array(array: Any) -> np.ndarray:
    # On CUDA, reading a view would move the whole buffer behind it to managed memory.
    exported = np.array(array.astype(import_mlx().float32) * 1)
    _release_managed_buffers()
    return exported


def build_model(workload: Workload) -> Any:
    """An `mlx.nn.Module` that holds a copy of the weights."""
    model = import_mlx("nn").Module()
    dict.update(model, workload.build_tree(copy_to_device(workload.weights)))
    return model


def get_gradients(workload: Workload) -> list[Tree]:
    """The gradient sets on the device. All candidates share them."""
    if workload not in _gradient_cache:
        is_on_device = isinstance(workload, DeviceWorkload)
        _gradient_cache[workload] = [
            workload.build_tree(arrays if is_on_device else copy_to_device(arrays))
            for arrays in workload.get_gradients(_keep_array)
        ]
    return _gradient_cache[workload]


def _keep_array(array: Any) -> Any:
    return array


def build_step_candidate(
    workload: Workload,
    optimizer: Any,
    update_model: Callable[..., None],
    step_arguments: Sequence[Any],
    inputs: dict[str, Any],
    compiled: bool,
) -> Candidate:
    """A candidate that evaluates `update_model(model, step_arguments[index], **inputs)`.

    Only the model and the optimizer hold the old arrays, so MLX can reuse their buffers.
    """
    mx, model = import_mlx(), build_model(workload)
    # `parameters()` would omit a name that starts with an underscore.
    optimizer.init(dict(model))
    state = [model.state, optimizer.state]
    apply_update: Callable[..., None] = partial(update_model, model)
    if compiled:
        apply_update = mx.compile(apply_update, inputs=state, outputs=state)

    def run_step(index: int) -> None:
        apply_update(step_arguments[index], **inputs)
        # This blocks until the device has finished, and copies nothing to the host.
        mx.eval(state)

    return Candidate(run_step, lambda: list_leaves(model), export_array)

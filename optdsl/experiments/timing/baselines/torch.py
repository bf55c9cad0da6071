"""PyTorch's optimizers and initializers as candidates."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from optdsl.api.initializer import Initializer
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.experiments.timing.harness import Candidate
from optdsl.experiments.timing.optimizer_mappings import TORCH_OPTIMIZERS
from optdsl.experiments.timing.samplers import Samplers, bind_samplers
from optdsl.experiments.timing.task import UpdateTask
from optdsl.experiments.timing.workloads import Workload

COMPILED_MODE = "compiled"
_EAGER_MODE_KEYWORDS = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "plain": {"foreach": False},
}


def import_torch() -> Any:
    return importlib.import_module("torch")


def convert_array(array: np.ndarray) -> Any:
    """A tensor that shares the memory of `array`."""
    torch = import_torch()
    if array.itemsize == 2:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def export_array(tensor: Any) -> np.ndarray:
    return np.asarray(tensor.detach().float().cpu())


@functools.cache
def _get_converter(device: str) -> Callable[[np.ndarray], Any]:
    """A workload keeps one copy of its gradients for each function."""
    return lambda array: convert_array(array).to(device)


def copy_weights(workload: Workload, device: str = "cpu") -> list[Any]:
    # NumPy requests huge pages and PyTorch does not, so NumPy allocates for both sides.
    return [convert_array(weight.copy()).to(device) for weight in workload.weights]


def build_gradient_setter(
    workload: Workload, params: list[Any], copy_gradients: bool, device: str = "cpu"
) -> Callable[[int], None]:
    """A function that assigns a gradient set to `params`.

    Pass `copy_gradients` if the timed call modifies the gradients.
    """
    torch, gradient_sets = import_torch(), workload.get_gradients(_get_converter(device))
    scratch = copy_weights(workload, device) if copy_gradients else []

    def set_gradients(index: int) -> None:
        if copy_gradients:
            torch._foreach_copy_(scratch, gradient_sets[index])
        for param, grad in zip(params, scratch or gradient_sets[index], strict=True):
            param.grad = grad

    return set_gradients


def list_eager_modes(optimizer_name: str) -> list[str]:
    parameters = inspect.signature(getattr(import_torch().optim, optimizer_name)).parameters
    return [mode for mode in _EAGER_MODE_KEYWORDS if mode in parameters or mode == "plain"]


def build_optimizer_candidate(task: UpdateTask, mode: str, device: str = "cpu") -> Candidate:
    torch = import_torch()
    optimizer_class, keywords = task.resolve_baseline(TORCH_OPTIMIZERS, torch.optim)
    params = [tensor.requires_grad_() for tensor in copy_weights(task.workload, device)]
    if mode != COMPILED_MODE and len(list_eager_modes(optimizer_class.__name__)) > 1:
        keywords |= _EAGER_MODE_KEYWORDS[mode]
    optimizer, max_norm = optimizer_class(params, **keywords), task.workload.max_norm

    def run_step() -> None:
        if task.clip:
            torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=mode != "plain")
        optimizer.step()

    if mode == COMPILED_MODE:
        # After a few recompilations of one function, PyTorch silently stops compiling it.
        torch.compiler.reset()
        run_step = torch.compile(run_step)
    # The foreach implementation of Nesterov momentum adds to the gradients in place.
    modifies_gradients = task.clip or bool(keywords.get("nesterov"))
    set_gradients = build_gradient_setter(task.workload, params, modifies_gradients, device)
    return Candidate(lambda _: run_step(), lambda: params, export_array, set_gradients)


def build_initializer_candidate(initializer: Initializer, workload: Workload) -> Candidate:
    init, dtype = import_torch().nn.init, NUMPY.get_dtype(workload.dtype)
    samplers: Samplers = {
        "normal": init.normal_,
        "uniform": init.uniform_,
        "truncated": init.trunc_normal_,
        "constant": init.constant_,
        "identity": lambda tensor, _: init.eye_(tensor),
        "orthogonal": init.orthogonal_,
        "sparse": lambda tensor, sparsity, std: init.sparse_(tensor.T, sparsity, std),
        "dirac": lambda tensor, groups: init.dirac_(tensor.movedim(-1, 1), int(groups)),
    }
    tensors = [convert_array(np.empty(shape, dtype)) for shape in workload.shapes]
    fill_tensors = bind_samplers(samplers, initializer, workload.shapes, tensors)
    return Candidate(lambda _: fill_tensors(), lambda: tensors, export_array)

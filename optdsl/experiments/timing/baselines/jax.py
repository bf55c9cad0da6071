"""optax's optimizers under `jax.jit` as candidates, on the CPU."""

import importlib
from typing import Any

import numpy as np

from optdsl.experiments.timing.harness import Candidate
from optdsl.experiments.timing.optimizer_mappings import OPTAX_OPTIMIZERS
from optdsl.experiments.timing.task import UpdateTask
from optdsl.experiments.timing.workloads import Workload


def _convert_array(array: np.ndarray) -> Any:
    jax = importlib.import_module("jax")
    # JAX may share a NumPy array's memory, and would then write into it when it is donated.
    return jax.device_put(array, jax.devices("cpu")[0]).copy()


def build_optimizer_candidate(task: UpdateTask) -> Candidate:
    optax = importlib.import_module("optax")
    build_optimizer, keywords = task.resolve_baseline(OPTAX_OPTIMIZERS, optax)
    optimizer, workload = build_optimizer(**keywords), task.workload
    if task.clip:
        optimizer = optax.chain(optax.clip_by_global_norm(workload.max_norm), optimizer)
    return build_transformation_candidate(optimizer, workload)


def build_transformation_candidate(optimizer: Any, workload: Workload, **inputs: Any) -> Candidate:
    """`inputs` are passed to the update of a transformation that accepts extra arguments."""
    jax, optax = importlib.import_module("jax"), importlib.import_module("optax")
    optimizer = optax.with_extra_args_support(optimizer)
    params = list(map(_convert_array, workload.weights))
    gradient_sets = workload.get_gradients(_convert_array)
    state = jax.jit(optimizer.init)(params)

    def apply_update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grads, state, params, **inputs)
        return optax.apply_updates(params, updates), state

    compiled_update = jax.jit(apply_update, donate_argnums=(0, 1))

    def run_step(index: int) -> None:
        nonlocal params, state
        params, state = jax.block_until_ready(compiled_update(params, state, gradient_sets[index]))

    return Candidate(run_step, lambda: list(map(np.asarray, params)))

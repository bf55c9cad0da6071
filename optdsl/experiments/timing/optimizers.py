"""Times an optimizer's update on a workload, in optdsl and in the baselines."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from optdsl.api.optimizer import Optimizer
from optdsl.arrays.lookup import get_adapter, load_adapter
from optdsl.experiments.timing import mlx_workloads
from optdsl.experiments.timing.baselines import bandwidth, jax, mlx, torch
from optdsl.experiments.timing.harness import (
    OPTDSL,
    Candidate,
    CandidateSpec,
    Timing,
    run_benchmarks,
)
from optdsl.experiments.timing.optimizer_mappings import (
    MLX_OPTIMIZERS,
    OPTAX_OPTIMIZERS,
    TORCH_OPTIMIZERS,
)
from optdsl.experiments.timing.result_checks import NullChecker, UpdateChecker
from optdsl.experiments.timing.task import (
    Baseline,
    CallMode,
    UpdateTask,
    build_uninstalled_spec,
    is_installed,
)
from optdsl.experiments.timing.workloads import Workload, list_leaves
from optdsl.inspection.explain import Explanation
from optdsl.trees.tree_spec import Tree, flatten_tree, unflatten_tree

CALL_MODES = (CallMode.UPDATE, CallMode.APPLY, CallMode.COMPILE, CallMode.NUMPY)
GPU_STREAM = "stream on the GPU"
_BASELINE_OPTIMIZERS = {
    Baseline.MLX: MLX_OPTIMIZERS,
    Baseline.TORCH: TORCH_OPTIMIZERS,
    Baseline.TORCH_COMPILE: TORCH_OPTIMIZERS,
    Baseline.OPTAX: OPTAX_OPTIMIZERS,
}


def list_comparable_baselines(call_mode: str) -> tuple[str, ...]:
    """The baselines that use the same kind of arrays as `call_mode`, on the same device."""
    if call_mode == CallMode.NUMPY:
        return Baseline.TORCH, Baseline.TORCH_COMPILE, Baseline.OPTAX, Baseline.STREAM
    is_on_cpu = load_adapter("mlx").get_device() == "cpu"
    return Baseline.MLX, Baseline.STREAM if is_on_cpu else GPU_STREAM


def time_optimizer(
    task: UpdateTask,
    call_modes: Collection[CallMode],
    baselines: Collection[Baseline],
    duration_seconds: float,
    baseline_task: UpdateTask | None = None,
) -> list[Timing]:
    specs = build_candidate_specs(task, call_modes, baselines, baseline_task)
    return run_benchmarks(specs, duration_seconds)


def build_candidate_specs(
    task: UpdateTask,
    call_modes: Collection[CallMode],
    baselines: Collection[Baseline],
    baseline_task: UpdateTask | None = None,
) -> list[CandidateSpec]:
    """With `baseline_task`, the baselines run that instead, and their results are not checked."""
    explanation, checker = task.explain_update(), build_result_checker(task.workload)
    optdsl_checker = NullChecker() if task.has_decomposition() else checker
    specs = [
        CandidateSpec(OPTDSL, mode, partial(_build_optdsl_candidate, task, mode), optdsl_checker)
        for mode in call_modes
    ]
    comparable = {name for mode in call_modes for name in list_comparable_baselines(mode)}
    baseline_checker = None if baseline_task else checker
    for baseline in _BASELINE_OPTIMIZERS:
        if baseline in baselines and baseline in comparable:
            specs += list_baseline_specs(baseline, baseline_task or task, baseline_checker)
    is_streamable = explanation.bytes_per_element and not task.has_linear_algebra()
    if Baseline.STREAM in baselines and is_streamable:
        specs += _list_stream_specs(explanation, task.workload, comparable)
    return specs


def build_result_checker(workload: Workload) -> UpdateChecker:
    return UpdateChecker(workload.weights, workload.dtype, export_initial=workload.export_array)


def _build_optdsl_candidate(task: UpdateTask, call_mode: CallMode) -> Candidate:
    optimizer, workload = task.copy_optimizer(), task.workload
    if call_mode is CallMode.NUMPY:
        candidate = _build_numpy_candidate(workload, optimizer, task.build_inputs(np.asarray))
    else:
        inputs = task.build_inputs(lambda array: mlx_workloads.copy_to_device([array])[0])
        if call_mode is CallMode.APPLY:
            candidate = _build_apply_candidate(workload, optimizer, inputs)
        else:
            grads, compiled = mlx_workloads.get_gradients(workload), call_mode is CallMode.COMPILE
            candidate = mlx_workloads.build_step_candidate(
                workload, optimizer, partial(_update_model, optimizer), grads, inputs, compiled
            )
    return replace(candidate, get_backend=lambda: optimizer.last_backend)


def _update_model(optimizer: Optimizer, model: Tree, grads: Tree, /, **inputs: Any) -> None:
    optimizer.update(model, grads, closure=partial(_evaluate_model, model), **inputs)


def _evaluate_model(model: Tree) -> tuple[Any, Tree]:
    """A closure that takes no time. The gradients are the weights, and no loss is smaller."""
    spec, weights = flatten_tree(model, module_filter="none")
    loss, adapter = -math.inf, get_adapter(weights[0])
    if adapter and not adapter.is_mutable:
        # MLX would not compute weights that no result depends on.
        loss = adapter.module.depends(adapter.module.array(loss), weights)
    return loss, unflatten_tree(spec, weights)


def _build_numpy_candidate(
    workload: Workload, optimizer: Optimizer, inputs: dict[str, Any]
) -> Candidate:
    params = workload.build_tree(weight.copy() for weight in workload.weights)
    grads = [workload.build_tree(arrays) for arrays in workload.get_gradients()]
    return Candidate(
        lambda index: _update_model(optimizer, params, grads[index], **inputs),
        lambda: list_leaves(params),
    )


def _build_apply_candidate(
    workload: Workload, optimizer: Optimizer, inputs: dict[str, Any]
) -> Candidate:
    params = workload.build_tree(mlx_workloads.copy_to_device(workload.weights))
    mx, grads = mlx_workloads.import_mlx(), mlx_workloads.get_gradients(workload)

    def run_step(index: int) -> None:
        nonlocal params
        params = optimizer.apply_gradients(grads[index], params, closure=_evaluate_model, **inputs)
        mx.eval(params, optimizer.state)

    return Candidate(run_step, lambda: list_leaves(params), mlx_workloads.export_array)


def list_baseline_specs(
    baseline: Baseline, task: UpdateTask, checker: UpdateChecker | None, torch_device: str = "cpu"
) -> Iterator[CandidateSpec]:
    if not (equivalent := task.find_baseline_optimizer(_BASELINE_OPTIMIZERS[baseline])):
        return
    has_inexact_sum = (task.clip or equivalent.has_naive_sum) and task.workload.has_long_sums
    # An 8-bit state has 3 mantissa bits, so the second step differs by a few percent.
    has_low_precision_state = task.optimizer.options.state_storage is not None
    low_precision = has_inexact_sum or has_low_precision_state or equivalent.computes_in_bfloat16
    has_4_bit_state = task.optimizer.options.state_dtype == "int4"
    checker = checker and replace(
        checker, low_precision=low_precision, has_4_bit_state=has_4_bit_state
    )
    if not is_installed(baseline):
        yield build_uninstalled_spec(baseline)
    elif baseline is Baseline.MLX:
        build_candidate = partial(mlx.build_optimizer_candidate, task)
        yield CandidateSpec(baseline, "compiled", build_candidate, checker)
    elif baseline is Baseline.OPTAX:
        yield CandidateSpec(baseline, "jit", partial(jax.build_optimizer_candidate, task), checker)
    else:
        is_eager = baseline is Baseline.TORCH
        for mode in torch.list_eager_modes(equivalent.name) if is_eager else [torch.COMPILED_MODE]:
            build_candidate = partial(torch.build_optimizer_candidate, task, mode, torch_device)
            yield CandidateSpec(baseline, mode, build_candidate, checker)


def _list_stream_specs(
    explanation: Explanation, workload: Workload, comparable: Collection[str]
) -> Iterator[CandidateSpec]:
    layout = bandwidth.compute_stream_layout(explanation, workload)
    mode = f"{explanation.bytes_per_element:.3g} bytes"
    if Baseline.STREAM in comparable:
        yield CandidateSpec(Baseline.STREAM, mode, partial(bandwidth.build_cpu_candidate, layout))
    if GPU_STREAM in comparable:
        yield CandidateSpec(GPU_STREAM, mode, partial(bandwidth.build_gpu_candidate, layout))

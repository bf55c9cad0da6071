"""Times each operation of `Parameters` against what a user of MLX or PyTorch would write."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from mlx.utils import tree_map

from optdsl import Parameters, std
from optdsl.experiments.timing import mlx_workloads
from optdsl.experiments.timing.baselines import torch as torch_baseline
from optdsl.experiments.timing.harness import (
    OPTDSL,
    Candidate,
    CandidateSpec,
    Timing,
    run_benchmarks,
)
from optdsl.experiments.timing.result_checks import MomentChecker, ResultChecker, UpdateChecker
from optdsl.experiments.timing.task import Baseline, CallMode, build_uninstalled_spec, is_installed
from optdsl.experiments.timing.workloads import Workload, list_leaves

_LERP_WEIGHT, _CLAMP_BOUND = 0.1, 0.01
_RANDOM_NORMAL = std.random_normal()


@dataclass(frozen=True)
class Operation:
    """Implementations of one operation. Each takes the parameters and a second tree, `other`.

    An implementation returns None if its result is the modified parameters, and arrays otherwise.
    """

    optdsl: Callable
    mlx: Callable | None = None
    torch: dict[str, Callable] = field(default_factory=dict)
    """By mode. These take the `torch` module first, and lists instead of trees."""
    is_compilable: bool = False


def _discard_value(_: object) -> None:
    return None


def _map_mlx_model(function: Callable) -> Callable:
    def update_model(model: nn.Module, other: Any) -> None:
        model.update(tree_map(function, model.parameters(), other))

    return update_model


def _map_torch_tensors(function: Callable) -> Callable:
    return lambda _, params, other: _discard_value(list(map(function, params, other)))


def _clamp_torch_tensors(torch: Any, params: list, _: list) -> None:
    torch._foreach_clamp_min_(params, -_CLAMP_BOUND)
    torch._foreach_clamp_max_(params, _CLAMP_BOUND)


def _clip_torch_gradients(
    max_norm: float, foreach: bool, torch: Any, params: list, _: list
) -> list:
    torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=foreach)
    return [param.grad for param in params]


def _build_arithmetic_operations(max_norm: float) -> dict[str, Operation]:
    weight, bound = _LERP_WEIGHT, _CLAMP_BOUND
    return {
        "lerp": Operation(
            lambda params, other: params.lerp(weight, other),
            _map_mlx_model(lambda param, other: (1 - weight) * param + weight * other),
            {
                "foreach": lambda torch, params, other: _discard_value(
                    torch._foreach_lerp_(params, other, weight)
                ),
                "plain": _map_torch_tensors(lambda param, other: param.lerp_(other, weight)),
            },
            is_compilable=True,
        ),
        "clamp": Operation(
            lambda params, _: params.clamp(-bound, bound),
            _map_mlx_model(lambda param, _: mx.clip(param, -bound, bound)),
            {
                "foreach": _clamp_torch_tensors,
                "plain": _map_torch_tensors(lambda param, _: param.clamp_(-bound, bound)),
            },
            is_compilable=True,
        ),
        "clip_grad_norm": Operation(
            lambda params, grads: params.clip_grad_norm(grads, max_norm)[0],
            lambda _, grads: mlx.optimizers.clip_grad_norm(grads, max_norm)[0],
            {
                mode: partial(_clip_torch_gradients, max_norm, mode == "foreach")
                for mode in ("foreach", "plain")
            },
            is_compilable=True,
        ),
    }


def _build_copy_operations(workload: Workload) -> dict[str, Operation]:
    """An operation on a single parameter uses the first, which is the largest."""
    mlx_normal = nn.init.normal(dtype=getattr(mx, workload.dtype))
    destination = np.empty(workload.shapes[0], np.float32)

    def rebind_parameters(model: nn.Module, other: Any) -> None:
        model.update(other)

    def copy_first_parameter(params: Parameters, _: Any) -> list[np.ndarray]:
        params[0].copy_to(destination)
        return [destination]

    return {
        "copy_from": Operation(
            lambda params, other: params.copy_from(other),
            rebind_parameters,
            {
                "foreach": lambda torch, params, other: _discard_value(
                    torch._foreach_copy_(params, other)
                )
            },
        ),
        "share": Operation(
            lambda params, other: params.share(other),
            rebind_parameters,
            {"plain": _map_torch_tensors(lambda param, other: setattr(param, "data", other))},
        ),
        "initialize": Operation(
            lambda params, _: params.initialize(_RANDOM_NORMAL),
            lambda model, _: _discard_value(model.apply(mlx_normal)),
            {"plain": _map_torch_tensors(lambda param, _: param.normal_())},
        ),
        "copied": Operation(
            lambda params, _: [params[0].copied()],
            lambda model, _: [mx.array(list_leaves(model)[0])],
            {"plain": lambda torch, params, _: [params[0].clone()]},
        ),
        "copy_to": Operation(
            copy_first_parameter,
            torch={
                "plain": lambda torch, params, _: [torch.from_numpy(destination).copy_(params[0])]
            },
        ),
        "filter": Operation(lambda params, _: _discard_value(params.filter("*.1.*"))),
    }


def _build_candidate(
    run_operation: Callable,
    other_trees: Sequence[Any],
    params: Any,
    export_array: Callable,
    evaluate_result: Callable = _discard_value,
    prepare_step: Callable = _discard_value,
) -> Candidate:
    result = None

    def run_step(index: int) -> None:
        nonlocal result
        # Free the previous result first, so that its buffers can be reused.
        result = None
        result = run_operation(other_trees[index])
        evaluate_result(result)

    def export_result(array: Any) -> np.ndarray:
        is_exported = isinstance(array, np.ndarray) and array.itemsize == 4
        return array if is_exported else export_array(array)

    return Candidate(run_step, lambda: list_leaves(result or params), export_result, prepare_step)


def _build_numpy_candidate(function: Callable, workload: Workload) -> Candidate:
    params = workload.build_tree(weight.copy() for weight in workload.weights)
    other_trees = [workload.build_tree(arrays) for arrays in workload.get_gradients()]
    export_array = partial(np.asarray, dtype=np.float32)
    return _build_candidate(
        partial(function, Parameters(params)), other_trees, params, export_array
    )


def _build_mlx_candidate(
    function: Callable, workload: Workload, compiled: bool, is_baseline: bool = False
) -> Candidate:
    model = mlx_workloads.build_model(workload)
    run_operation = partial(function, model if is_baseline else Parameters(model))
    if compiled:
        run_operation = mx.compile(run_operation, inputs=model.state, outputs=model.state)
    other_trees, evaluate_result = (
        mlx_workloads.get_gradients(workload),
        partial(mx.eval, model.state),
    )
    return _build_candidate(
        run_operation, other_trees, model, mlx_workloads.export_array, evaluate_result
    )


def _build_torch_candidate(
    function: Callable, workload: Workload, needs_gradients: bool
) -> Candidate:
    params, prepare_step = torch_baseline.copy_weights(workload), _discard_value
    if needs_gradients:
        prepare_step = torch_baseline.build_gradient_setter(workload, params, copy_gradients=True)
    return _build_candidate(
        partial(function, torch_baseline.import_torch(), params),
        workload.get_gradients(torch_baseline.convert_array),
        params,
        torch_baseline.export_array,
        prepare_step=prepare_step,
    )


def _build_checker(name: str, workload: Workload) -> ResultChecker:
    if name == "initialize":
        return MomentChecker()
    if name == "clip_grad_norm":
        return UpdateChecker(workload.get_gradients()[1], workload.dtype, workload.has_long_sums)
    weights = workload.weights[:1] if name in ("copied", "copy_to") else workload.weights
    return UpdateChecker(weights, workload.dtype)


def time_operation(
    name: str, workload: Workload, call_modes: Collection[str], duration_seconds: float
) -> list[Timing]:
    operations = _build_arithmetic_operations(workload.max_norm) | _build_copy_operations(workload)
    operation, checker = operations[name], _build_checker(name, workload)
    factories = {
        CallMode.NUMPY: partial(_build_numpy_candidate, operation.optdsl, workload),
        CallMode.MLX: partial(_build_mlx_candidate, operation.optdsl, workload, compiled=False),
        CallMode.COMPILE: partial(_build_mlx_candidate, operation.optdsl, workload, compiled=True),
    }
    specs = [
        CandidateSpec(OPTDSL, mode, factories[mode], checker)
        for mode in call_modes
        if operation.is_compilable or mode != CallMode.COMPILE
    ]
    if not specs:
        return []
    if operation.mlx:
        compiled = operation.is_compilable
        factory = partial(_build_mlx_candidate, operation.mlx, workload, compiled, is_baseline=True)
        specs.append(
            CandidateSpec(Baseline.MLX, "compiled" if compiled else "plain", factory, checker)
        )
    for mode, function in operation.torch.items():
        factory = partial(_build_torch_candidate, function, workload, name == "clip_grad_norm")
        if is_installed(Baseline.TORCH):
            specs.append(CandidateSpec(Baseline.TORCH, mode, factory, checker))
        else:
            specs.append(build_uninstalled_spec(Baseline.TORCH))
    return run_benchmarks(specs, duration_seconds)

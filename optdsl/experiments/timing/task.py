"""The optimizer update to be timed, optdsl's call modes, and the baselines."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NoReturn

import numpy as np

from optdsl.api.optimizer import Optimizer
from optdsl.api.rules import std
from optdsl.experiments.inputs import find_required_inputs
from optdsl.experiments.timing.harness import CandidateSpec, SkipCandidate
from optdsl.experiments.timing.optimizer_mappings import (
    Arguments,
    BaselineOptimizer,
    get_standard_name,
    read_arguments,
)
from optdsl.experiments.timing.workloads import Workload
from optdsl.inspection.explain import Explanation
from optdsl.ir.ops import RESULT_COUNT, VIEW_OPS, Op, OpKind
from optdsl.runtime.engine import Engine
from optdsl.trees.flattened_tree import flatten_parameters

_LINEAR_ALGEBRA_OPS = frozenset(op for op in Op if op.kind is OpKind.EXTERN) - set(VIEW_OPS)
_DECOMPOSITION_OPS = frozenset(RESULT_COUNT)


class CallMode(StrEnum):
    """How optdsl is called. An optimizer has the first four, and an initializer the last two."""

    UPDATE = "update"
    APPLY = "apply"
    COMPILE = "compile"
    NUMPY = "numpy"
    MLX = "mlx"


class Baseline(StrEnum):
    MLX = "mlx"
    TORCH = "torch"
    NUMPY = "numpy"
    TORCH_COMPILE = "torch.compile"
    OPTAX = "optax"
    STREAM = "stream"


DEFAULT_BASELINES = (Baseline.MLX, Baseline.TORCH, Baseline.NUMPY, Baseline.STREAM)
_REQUIRED_PACKAGES = {
    Baseline.MLX: "mlx",
    Baseline.TORCH: "torch",
    Baseline.TORCH_COMPILE: "torch",
    Baseline.OPTAX: "optax",
}


def is_installed(baseline: Baseline) -> bool:
    package = _REQUIRED_PACKAGES.get(baseline)
    return package is None or importlib.util.find_spec(package) is not None


def build_uninstalled_spec(baseline: Baseline) -> CandidateSpec:
    """A spec that the harness reports as skipped, because `baseline` is not installed."""

    def skip_candidate() -> NoReturn:
        raise SkipCandidate("it is not installed")

    return CandidateSpec(baseline, "", skip_candidate)


@dataclass(frozen=True)
class UpdateTask:
    """Updates of a workload. Candidates run copies of `optimizer`, never the original."""

    optimizer: Optimizer
    workload: Workload
    clip: bool = False

    def copy_optimizer(self) -> Optimizer:
        """Return an optimizer without state. All copies draw the same random numbers."""
        options = self.optimizer.options.replace_values(seed=self.optimizer.options.seed or 0)
        optimizer = Optimizer(self.optimizer.hyperparameters, options)
        return std.clipped(optimizer, self.workload.max_norm) if self.clip else optimizer

    def explain_update(self) -> Explanation:
        return self.copy_optimizer().explain(self.workload.build_placeholders())

    def has_linear_algebra(self) -> bool:
        """Whether the update calls the array library, as for a matrix product."""
        return self.uses_any_op(_LINEAR_ALGEBRA_OPS)

    def has_decomposition(self) -> bool:
        return self.uses_any_op(_DECOMPOSITION_OPS)

    def uses_any_op(self, ops: frozenset[Op]) -> bool:
        optimizer, leaves = self.optimizer, flatten_parameters(self.workload.build_placeholders())
        engine = Engine(optimizer.hyperparameters, optimizer.options)
        parameters = engine.specialize_tree(leaves, None).parameters
        return any(parameter.uses_op(*ops) for parameter in parameters)

    def build_inputs(self, convert_array: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        """Positive tensors for each input that is `like param`, and 1 for each scalar input."""
        workload, inputs = self.workload, dict[str, Any]()
        required = find_required_inputs(self.optimizer, workload.build_placeholders())
        for name, is_tensor in required.items():
            magnitudes = (
                convert_array(np.asarray(np.abs(gradient)))
                for gradient in workload.get_gradients()[0]
            )
            inputs[name] = workload.build_tree(magnitudes) if is_tensor else 1.0
        return inputs

    def find_baseline_optimizer(
        self, optimizers: Mapping[str, BaselineOptimizer]
    ) -> BaselineOptimizer | None:
        return optimizers.get(get_standard_name(self.optimizer.hyperparameters) or "")

    def resolve_baseline(
        self, optimizers: Mapping[str, BaselineOptimizer], module: Any
    ) -> tuple[Any, Arguments]:
        """The constructor in `module` of the equivalent optimizer, and its keyword arguments."""
        baseline_optimizer = self.find_baseline_optimizer(optimizers)
        assert baseline_optimizer
        constructor = getattr(module, baseline_optimizer.name)
        arguments = read_arguments(self.optimizer)
        return constructor, baseline_optimizer.build_keywords(constructor, arguments)

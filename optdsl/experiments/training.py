"""The training loop of every problem, on MLX or NumPy arrays."""

import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from optdsl.api.optimizer import Optimizer
from optdsl.compiler.rule_features import has_evaluate_statement
from optdsl.diagnostics.errors import Error
from optdsl.experiments.protocol import (
    CheckedDefinition,
    ProblemError,
    is_torch_module,
    list_weights,
)
from optdsl.runtime.step_errors import NonFiniteError
from optdsl.trees.tree_spec import Tree, get_weights

type StepCallback = Callable[[list[float]], bool | None]
"""Called after each update with the losses so far. True means that the run has diverged."""


@dataclass
class TrainingResult:
    model: Tree
    """The trained model, with the optimizer's evaluation parameters unless the run diverged."""
    losses: list[float] = field(default_factory=list)
    """Each batch's loss before its update, up to and including the first non-finite one."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """With the option `metrics`, each metric's mean over the parameters after each update."""
    durations: list[float] = field(default_factory=list)
    """The seconds that each update took, with the rule's own evaluations."""
    backend: str | None = None
    """The backend of the latest update."""
    held_out_loss: float = math.inf
    held_out_accuracy: float | None = None
    error: Error | None = None
    """What ended a diverged run: `check_finite=True`, or an overflow in the problem's code."""

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.held_out_loss)

    @property
    def seconds_per_step(self) -> float | None:
        """The mean without the two steps that compile; of two steps, the second; of one, None."""
        durations = self.durations[2:] or self.durations[1:]
        return statistics.fmean(durations) if durations else None


def seed_libraries(seed: int) -> None:
    """Seed the global random states of Python, and of the array libraries that are imported."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if mlx := sys.modules.get("mlx.core"):
        mlx.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def call_with_seed[T](function: Callable[[], T], seed: int) -> T:
    """If `function` imports a library, it draws from a state without a seed, so it runs again."""
    libraries = _list_imported_libraries()
    seed_libraries(seed)
    result = function()
    return result if libraries == _list_imported_libraries() else call_with_seed(function, seed)


def _list_imported_libraries() -> list[str]:
    return [name for name in ("mlx.core", "torch") if sys.modules.get(name)]


def create_model(definition: Any, seed: int) -> Tree:
    build_model = partial(CheckedDefinition(definition).call_method, "build_model", seed)
    return call_with_seed(build_model, seed)


def list_parameter_sizes(model: Tree) -> list[int]:
    return [math.prod(array.shape) for array in list_weights(model)]


def train_model(
    definition: Any,
    model: Tree,
    optimizer: Optimizer,
    steps: int,
    seed: int = 0,
    on_step: StepCallback = lambda _: None,
) -> TrainingResult:
    """Train `model` in place, and evaluate it. `seed` selects the batches."""
    checked, result = CheckedDefinition(definition), TrainingResult(model)
    try:
        with np.errstate(all="ignore"):
            updater = _bind_optimizer(model, optimizer)
            if _run_steps(checked, result, optimizer, updater, steps, seed, on_step):
                result.model = _apply_evaluation_parameters(model, updater)
                evaluation = checked.evaluate_model(result.model)
                result.held_out_loss, result.held_out_accuracy = evaluation
    except NonFiniteError as error:
        result.error = error
    except ProblemError as error:
        # Python's floats raise where arrays would become infinite.
        if not (result.losses and isinstance(error.__cause__, OverflowError | FloatingPointError)):
            raise
        result.error = error
    return result


def _bind_optimizer(model: Tree, optimizer: Optimizer) -> Any:
    """Return the object whose `update` trains `model`."""
    if not is_torch_module(model):
        return optimizer
    # This module imports PyTorch, which is optional.
    from optdsl.experiments.torch_optimizer import ModuleOptimizer

    return ModuleOptimizer(model, optimizer)


def _run_steps(
    checked: CheckedDefinition,
    result: TrainingResult,
    optimizer: Optimizer,
    updater: Any,
    step_count: int,
    seed: int,
    on_step: StepCallback,
) -> bool:
    """Return whether all steps ran."""
    model, losses, rng = result.model, result.losses, np.random.default_rng(seed)
    adapter, input_names = checked.find_model_adapter(model), checked.list_inputs(optimizer)
    compute_gradients, reads_metrics = checked.bind_gradients(model), optimizer.options.metrics
    for _ in range(step_count):
        batch = checked.sample_batch(rng)
        loss, grads = compute_gradients(batch)
        inputs = {
            name: loss if name == "loss" else checked.call_method(f"compute_{name}", model, batch)
            for name in input_names
        }
        adapter.evaluate_arrays([loss, grads, inputs])
        losses.append(checked.convert_number(loss))
        if not math.isfinite(losses[-1]):
            return False
        start_time = time.perf_counter()
        updater.update(model, grads, closure=partial(compute_gradients, batch), **inputs)
        if adapter.name == "mlx":
            # A module is a dict of its arrays. Without this, lazy work would not be timed.
            adapter.evaluate_arrays([model, optimizer.state])
        result.durations.append(time.perf_counter() - start_time)
        result.backend = updater.last_backend
        if reads_metrics:
            for name, values in updater.metrics.items():
                mean = sum(map(float, values.values())) / len(values)
                result.metrics.setdefault(name, []).append(mean)
            reads_metrics = bool(result.metrics)
        if on_step(losses):
            return False
    return True


def _apply_evaluation_parameters(model: Tree, updater: Any) -> Tree:
    if is_torch_module(model):
        updater.eval()
        model.eval()
        return model
    is_module = get_weights(model) is not model
    if is_module:
        model.eval()
    if not has_evaluation_weights(updater):
        return model
    weights = updater.evaluation_parameters(model)
    return model.update(weights) if is_module else weights


def has_evaluation_weights(optimizer: Optimizer) -> bool:
    return has_evaluate_statement(optimizer.hyperparameters.definitions.values())

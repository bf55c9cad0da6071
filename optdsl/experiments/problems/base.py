"""A problem as a race sees it: a definition, a step count, and the result of a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optdsl.api.optimizer import Optimizer
from optdsl.experiments.protocol import CheckedDefinition, ProblemError, list_weights
from optdsl.experiments.training import create_model, train_model
from optdsl.trees.tree_spec import Tree

SOLVED_LOSS = 1e-12
"""On a surface, a smaller loss is mostly rounding error, so `solved_step` ranks such runs."""
_DEFAULT_STEP_COUNT = 300
_DIVERGED_LOSS_FACTOR = 1e6


@dataclass(frozen=True)
class RunResult:
    seed: int
    losses: np.ndarray
    """The loss after 0, 1, 2... updates, truncated at divergence. A study keeps only the first."""
    loss: float
    """The ranking metric. It is infinite if the run diverged."""
    trajectory: np.ndarray | None = None
    """For a surface, the point that corresponds to each element of `losses`."""
    solved_step: int | None = None
    """For a surface, the step from which the loss stays below `SOLVED_LOSS`."""
    accuracy: float | None = None
    metrics: Mapping[str, list[float]] = field(default_factory=dict)

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.loss)

    @property
    def exceeds_initial_loss(self) -> bool:
        return bool(self.loss > self.losses[0])


class Problem:
    min_loss = -math.inf
    """Reports show every smaller loss as this one."""

    def __init__(self, definition: Any, step_count: int | None = None) -> None:
        self.checked = checked = CheckedDefinition(definition)
        self.title = checked.title
        self.step_count: int = step_count or checked.step_count or _DEFAULT_STEP_COUNT
        self.metric_name = "held-out loss" if checked.has_method("evaluate_model") else "final loss"
        """The display name of `RunResult.loss`."""
        self.default_options: dict[str, Any] = {}
        """Options for every optimizer that does not set them itself."""
        self._initial_weight_sums: dict[int, list[float]] = {}

    def select_definition(self, optimizer: Optimizer) -> Any:
        return self.checked.definition

    def run_optimizer(self, optimizer: Optimizer, seed: int) -> RunResult:
        definition = self.select_definition(optimizer)
        model = create_model(definition, seed)
        self._check_initial_weights(model, seed)
        result = train_model(definition, model, optimizer, self.step_count, seed, _has_diverged)
        losses, metrics = np.array(result.losses), result.metrics
        if not math.isfinite(losses[0]):
            raise ProblemError(f"expected a finite loss before the first update, got {losses[0]}")
        if not result.diverged:
            accuracy = result.held_out_accuracy
            return RunResult(seed, losses, result.held_out_loss, accuracy=accuracy, metrics=metrics)
        # If only the last update diverged, every batch loss is finite, so append an infinite one.
        losses = np.append(losses[np.isfinite(losses)], math.inf)
        return RunResult(seed, losses, math.inf, metrics=metrics)

    def _check_initial_weights(self, model: Tree, seed: int) -> None:
        """Raise if a run would continue from the weights that an earlier run has trained."""
        sums = [float(abs(array).sum()) for array in list_weights(model)]
        expected = self._initial_weight_sums.setdefault(seed, sums)
        if len(sums) != len(expected) or not np.allclose(sums, expected, equal_nan=True):
            raise ProblemError(
                f"`build_model({seed})` returned other weights than at its first call; expected it"
                " to create new arrays each time, with random numbers that depend only on the seed"
            )


def _has_diverged(losses: list[float]) -> bool:
    """A steadily growing loss could take the rest of the run to overflow."""
    return losses[-1] > _DIVERGED_LOSS_FACTOR * max(abs(losses[0]), 1)

"""The results of a race or of tuning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from optdsl.api.optimizer import Optimizer
from optdsl.diagnostics.errors import Error
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.search.arguments import copy_optimizer, replace_arguments
from optdsl.experiments.search.calls import format_call
from optdsl.experiments.search.ranges import ArgumentRange
from optdsl.experiments.search.trials import Entry, Trial
from optdsl.runtime.settings.hyperparameters import Hyperparameters


@dataclass(frozen=True, repr=False)
class RankedResult:
    """All trials of one entry."""

    entry: Entry
    index: int
    """The entry's index in the input. It selects the plot color, independently of the rank."""
    ranges: Mapping[str, ArgumentRange]
    trials: tuple[Trial, ...]

    def __repr__(self) -> str:
        return f"<{self.call}: {f'{self.loss:.4g}' if self.best_trial.finished else self.status}>"

    @cached_property
    def best_trial(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.sort_key)

    @property
    def label(self) -> str:
        return self.entry.label

    @property
    def status(self) -> str:
        return self.best_trial.status

    @property
    def loss(self) -> float:
        return self.best_trial.loss

    @property
    def values(self) -> dict[str, float]:
        return dict(self.best_trial.values)

    @property
    def call(self) -> str:
        """The best trial's optimizer, in a form that the command line and Python accept."""
        optimizer = self.entry.optimizer
        hyperparameters = self.get_hyperparameters(self.best_trial) or optimizer.hyperparameters
        return format_call(hyperparameters, self.entry.reference, optimizer.options.get_overrides())

    def get_hyperparameters(self, trial: Trial) -> Hyperparameters | None:
        """Return None if the rule rejects the trial's values."""
        try:
            return replace_arguments(self.entry.optimizer.hyperparameters, trial.values)
        except Error:
            return None

    def create_optimizer(self) -> Optimizer:
        return copy_optimizer(self.entry.optimizer, self.values)

    def find_edge(self, name: str, margin: float) -> Literal["low", "high"] | None:
        """Return the end of the range within `margin` of the best value, unless all values tie."""
        if len({trial.sort_key for trial in self.trials}) == 1 or not self.best_trial.finished:
            return None
        argument_range, value = self.ranges[name], self.best_trial.values[name]
        low, high = min(ends := argument_range.list_values(2)), max(ends)
        position = argument_range.get_position(value)
        if value == low or position < margin:
            # Few rules accept a value below 0.
            return "low" if low else None
        return "high" if value == high or position > 1 - margin else None


@dataclass(frozen=True)
class Ranking:
    problem: Problem
    seeds: Sequence[int]
    names: Sequence[str]
    """The arguments that are varied."""
    entry_results: Sequence[RankedResult]
    """In the order of the input."""

    @cached_property
    def results(self) -> list[RankedResult]:
        """Best first."""
        return sorted(self.entry_results, key=lambda result: result.best_trial.sort_key)

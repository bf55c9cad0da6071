"""Run an optimizer at given argument values, for races, sweeps and tuning alike."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from optdsl.api.optimizer import Optimizer
from optdsl.api.rules import Rule
from optdsl.compiler import list_rule_arguments
from optdsl.diagnostics.errors import (
    Error,
    RuleError,
    UnavailableError,
    make_unknown_argument_error,
)
from optdsl.experiments.problems.base import SOLVED_LOSS, Problem, RunResult
from optdsl.experiments.protocol import ProblemError
from optdsl.experiments.search.arguments import (
    copy_optimizer,
    list_argument_paths,
    replace_arguments,
    resolve_argument,
)
from optdsl.experiments.search.ranges import ArgumentRange, Scale, accepts_value, infer_range

_PROBE_COUNT = 21

type ProgressCallback = Callable[[str, int, int], None]
"""Called before each trial with the entry's label, the completed trial count and the total."""


@dataclass(frozen=True)
class RangeRequest:
    """An argument to vary. Each rule infers what is None."""

    name: str
    bounds: tuple[float, float] | None = None
    scale: Scale | None = None

    def __post_init__(self) -> None:
        if self.bounds:
            ArgumentRange(*self.bounds, self.scale or "linear")


@dataclass(frozen=True)
class Entry:
    """An optimizer to compare."""

    label: str
    optimizer: Optimizer
    """Each run uses a copy."""
    reference: str | None = None
    """What a call starts with in place of the rule's name, such as `my.opt:mine`."""
    fixed_names: Collection[str] = ()
    """The numbers that are not varied, and the options that no default replaces."""

    def select_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        fixed_names = {*self.fixed_names, *self.optimizer.options.get_overrides()}
        return {name: value for name, value in defaults.items() if name not in fixed_names}


def instantiate_with_placeholders(
    rule: Rule, factory: Callable[..., Any], requests: Sequence[RangeRequest]
) -> Optimizer:
    """Call `factory`, with a value from its range for each required argument that is varied."""
    if rule.kind != "optimizer":
        raise Error(f"expected an optimizer, not the {rule.kind} `{rule.name}`")
    required_names = {x.name for x in list_rule_arguments(rule.definition) if not x.default_source}
    ranges = {
        request.name: ArgumentRange(*request.bounds, "linear")
        for request in requests
        if request.bounds and request.name in required_names
    }

    def create_optimizer(position: float) -> Optimizer:
        optimizer: Optimizer = factory(**{n: x.get_value(position) for n, x in ranges.items()})
        return optimizer

    for position in (0, 1) if ranges else ():
        with suppress(Error):
            return create_optimizer(position)
    return create_optimizer(0.5)


def resolve_ranges(
    entries: Sequence[Entry], requests: Sequence[RangeRequest]
) -> list[dict[str, ArgumentRange]]:
    """Return each entry's ranges. Raises `Error` for a request that applies to no entry."""
    entry_ranges = [_resolve_entry_ranges(entry, requests) for entry in entries]
    for name in (request.name for request in requests):
        if not any(name in ranges for ranges in entry_ranges):
            names = {
                n: None for x in entries for n in list_argument_paths(x.optimizer.hyperparameters)
            }
            message = f"no rule here has an argument `{name}`"
            if name in names:
                raise Error(f"{message} that is left to vary; remove it from the parentheses")
            raise make_unknown_argument_error(message, name, names)
    return entry_ranges


def _resolve_entry_ranges(
    entry: Entry, requests: Sequence[RangeRequest]
) -> dict[str, ArgumentRange]:
    hyperparameters, ranges = entry.optimizer.hyperparameters, dict[str, ArgumentRange]()
    known_names, names_by_path = list_argument_paths(hyperparameters), dict[object, str]()
    for request in (request for request in requests if request.name in known_names):
        name, path = request.name, resolve_argument(hyperparameters, request.name)
        if name in entry.fixed_names and len(path) == 1:
            continue
        if path in names_by_path:
            raise Error(f"`{names_by_path[path]}` and `{name}` are one argument of `{entry.label}`")
        names_by_path[path] = name
        ranges[name] = infer_range(hyperparameters, name, request.bounds, request.scale)
    # A value may be valid only together with another that is varied.
    for name, argument_range in ranges.items():
        values = argument_range.list_values(_PROBE_COUNT)
        if not any(accepts_value(hyperparameters, name, value) for value in values):
            middle = {other: x.get_value(0.5) for other, x in ranges.items()}
            replace_arguments(hyperparameters, middle)
    return ranges


@dataclass(frozen=True)
class Trial:
    """The runs of one entry at one point: one per seed, up to the first that diverges."""

    values: Mapping[str, float]
    """The arguments that are varied."""
    runs: tuple[RunResult, ...]
    error_message: str | None = None
    """Why the optimizer rejected the values or the problem."""
    is_unavailable: bool = False
    """Whether the reason is a backend that cannot run here, but may elsewhere or later."""

    @property
    def status(self) -> Literal["finished", "diverged", "refused"]:
        if self.error_message is not None:
            return "refused"
        return "diverged" if self.runs[-1].diverged else "finished"

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def loss(self) -> float:
        return statistics.median(run.loss for run in self.runs) if self.finished else math.inf

    @property
    def solved_step(self) -> float:
        if not self.finished:
            return math.inf
        return statistics.median(run.solved_step or math.inf for run in self.runs)

    @property
    def accuracy(self) -> float | None:
        accuracies = [run.accuracy for run in self.runs if run.accuracy is not None]
        return statistics.median(accuracies) if accuracies and self.finished else None

    @property
    def score(self) -> float:
        """The loss, except that solved trials are ordered by `solved_step`."""
        step = self.solved_step
        return SOLVED_LOSS * step / (step + 1) if step < math.inf else self.loss

    @property
    def sort_key(self) -> tuple[bool, float]:
        """Sorts the best trial first."""
        return self.error_message is not None, self.score


def run_trial(
    problem: Problem,
    entry: Entry,
    values: Mapping[str, float],
    seeds: Sequence[int],
    **options: Any,
) -> Trial:
    """`options` apply unless the entry sets them."""
    runs = list[RunResult]()
    try:
        optimizer = entry.optimizer
        for seed in seeds:
            run_options = entry.select_options({**problem.default_options, **options, "seed": seed})
            # Later seeds copy the first one's arguments, which have been validated.
            optimizer = copy_optimizer(optimizer, {} if runs else values, **run_options)
            runs.append(problem.run_optimizer(optimizer, seed))
            if runs[-1].diverged:
                break
    except ProblemError:
        raise
    except RuleError as error:
        return Trial(values, (), "; ".join(diagnostic.message for diagnostic in error.diagnostics))
    except Error as error:
        return Trial(values, (), " ".join(str(error).split()), isinstance(error, UnavailableError))
    return Trial(values, tuple(runs))

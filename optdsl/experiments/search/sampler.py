"""Chooses the argument values of a study's trials."""

from collections.abc import Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from optdsl.experiments.search.arguments import get_argument
from optdsl.experiments.search.ranges import ArgumentRange
from optdsl.experiments.search.trials import Trial
from optdsl.runtime.settings.hyperparameters import Hyperparameters

_STARTUP_TRIAL_COUNT = 8


class Sampler:
    """Tries the rule's own values, then points that cover the ranges evenly, then those of TPE.

    A trial's values depend only on its index and the finished trials, so a resumed study proceeds
    as an uninterrupted one does. TPE reads a copy of the trials in memory, without any query.
    """

    def __init__(
        self, hyperparameters: Hyperparameters, ranges: Mapping[str, ArgumentRange]
    ) -> None:
        self._ranges = dict(sorted(ranges.items()))
        self._own_values = {name: get_argument(hyperparameters, name) for name in ranges}
        self._keys = {
            name: f"1 - {name}" if x.scale == "complement" else name for name, x in ranges.items()
        }
        self._distributions = {
            self._keys[name]: _build_distribution(x) for name, x in self._ranges.items()
        }
        self._history = optuna.create_study()

    def create_record(self, values: Mapping[str, float], **fields: Any) -> FrozenTrial:
        params = {self._keys[n]: x.transform_value(values[n]) for n, x in self._ranges.items()}
        return optuna.trial.create_trial(params=params, distributions=self._distributions, **fields)

    def add_trial(self, trial: Trial) -> None:
        state = TrialState.COMPLETE if trial.finished else TrialState.PRUNED
        score = trial.score if trial.finished else None
        self._history.add_trial(self.create_record(trial.values, state=state, value=score))

    def sample_values(self, index: int) -> dict[str, float]:
        if index >= _STARTUP_TRIAL_COUNT:
            return self._sample_tpe_values(index)
        positions = _compute_sequence_point(index, len(self._ranges))
        values = {}
        for position, (name, x) in zip(positions, self._ranges.items(), strict=True):
            own_value = self._own_values[name]
            if index == 0 and own_value is not None and x.low <= own_value <= x.high:
                values[name] = own_value
            else:
                values[name] = x.get_value(position)
        return values

    def _sample_tpe_values(self, index: int) -> dict[str, float]:
        self._history.sampler = optuna.samplers.TPESampler(
            n_startup_trials=_STARTUP_TRIAL_COUNT // 2, seed=index, constant_liar=False
        )
        proposal = self._history.ask(self._distributions)
        params = proposal.params
        self._history.tell(proposal, state=TrialState.FAIL)
        return {
            name: x.round_value(x.transform_value(params[self._keys[name]]))
            for name, x in self._ranges.items()
        }


def _build_distribution(argument_range: ArgumentRange) -> BaseDistribution:
    ends = sorted(map(argument_range.transform_value, argument_range.list_values(2)))
    is_log = argument_range.scale != "linear"
    if argument_range.is_integer:
        return IntDistribution(int(ends[0]), int(ends[-1]), log=is_log)
    return FloatDistribution(ends[0], ends[-1], log=is_log)


def _compute_sequence_point(index: int, dimension_count: int) -> list[float]:
    """Return a point of a low-discrepancy sequence: multiples of the generalized golden ratio."""
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (dimension_count + 1))
    return [(0.5 + index / ratio ** (axis + 1)) % 1 for axis in range(dimension_count)]

"""Search the arguments of several optimizers, with the same number of trials for each."""

import hashlib
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from optdsl.api.schedule import JoinedSchedule, Schedule
from optdsl.diagnostics.errors import Error
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.protocol import list_weights
from optdsl.experiments.search.fingerprint import Fingerprint
from optdsl.experiments.search.ranking import RankedResult, Ranking
from optdsl.experiments.search.trials import (
    Entry,
    ProgressCallback,
    RangeRequest,
    resolve_ranges,
    run_trial,
)
from optdsl.experiments.training import create_model
from optdsl.frontend.semantic.modules import collect_reachable_definitions
from optdsl.frontend.syntax.walk import strip_spans
from optdsl.runtime.settings.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from optdsl.experiments.search.study import Study

DEFAULT_STORAGE = "sqlite:///optdsl-tune.db"
DEFAULT_TRIAL_COUNT = 30
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class TuningRanking(Ranking):
    trial_count: int
    """The budget of each entry that has an argument to vary."""
    storage_name: str | None
    """The storage's URL without credentials, or None for a study in memory."""
    resumed_count: int
    """The trials that the storage already had."""


def tune_entries(
    problem: Problem,
    entries: Sequence[Entry],
    seeds: Sequence[int],
    requests: Sequence[RangeRequest],
    trial_count: int,
    storage_url: str | None,
    on_trial: ProgressCallback,
) -> TuningRanking:
    """Run the trials that the storage lacks, and wait for those of other workers."""
    if not find_spec("optuna"):
        raise Error('tuning needs Optuna; install it with `pip install "optdsl[tune]"`')
    with warnings.catch_warnings():
        # In a notebook, Optuna's import warns about a progress bar that is not used here.
        warnings.filterwarnings("ignore", "IProgress not found")
        from optdsl.experiments.search.storage import open_storage
        from optdsl.experiments.search.study import Study

    entry_ranges = resolve_ranges(entries, requests)
    fingerprint = _fingerprint_problem(problem, seeds[0])
    shared_identity = {
        "problem": fingerprint.digest,
        "steps": problem.step_count,
        "seeds": [*seeds],
    }
    with open_storage(storage_url) as (storage, storage_name):
        studies = []
        for entry, ranges in zip(entries, entry_ranges, strict=True):
            range_texts = {name: str(ranges[name]) for name in sorted(ranges)}
            identity = {**_describe_entry(entry), **shared_identity, "ranges": range_texts}
            budget = trial_count if ranges else 1
            studies.append(Study(storage, entry, ranges, budget, identity, fingerprint.checksums))
        resumed_count = sum(len(study.list_finished_trials()) for study in studies)
        _run_studies(problem, studies, seeds, on_trial)
    results = [
        RankedResult(study.entry, index, ranges, tuple(study.list_finished_trials()))
        for index, (study, ranges) in enumerate(zip(studies, entry_ranges, strict=True))
    ]
    names = [request.name for request in requests]
    return TuningRanking(problem, seeds, names, results, trial_count, storage_name, resumed_count)


def _run_studies(
    problem: Problem, studies: Sequence["Study"], seeds: Sequence[int], on_trial: ProgressCallback
) -> None:
    """Take turns between the studies, so that an interrupted search has treated them equally."""
    total_count = sum(study.budget for study in studies)

    def count_finished_trials() -> int:
        return sum(len(study.list_finished_trials()) for study in studies)

    while count_finished_trials() < total_count:
        is_idle = True
        for study in studies:
            with study.claim_trial() as values:
                if values is not None:
                    is_idle = False
                    on_trial(study.entry.label, count_finished_trials(), total_count)
                    # Runs are deterministic, and integer arguments repeat.
                    repeats = (x for x in study.list_finished_trials() if x.values == values)
                    trial = next(repeats, None) or run_trial(problem, study.entry, values, seeds)
                    if trial.is_unavailable:
                        raise Error(f"cannot run `{study.entry.label}`: {trial.error_message}")
                    study.finish_trial(trial)
        if is_idle and (finished_count := count_finished_trials()) < total_count:
            on_trial("waiting for other workers", finished_count, total_count)
            time.sleep(_POLL_SECONDS)


def _fingerprint_problem(problem: Problem, seed: int) -> Fingerprint:
    """Cover the code and attributes, and through the first results, the data that is in files."""
    checked = problem.checked
    model = create_model(checked.definition, seed)
    batch = checked.sample_batch(np.random.default_rng(seed))
    loss = checked.convert_number(checked.bind_gradients(model)(batch)[0])
    parts = [
        checked.definition,
        list_weights(model),
        batch,
        loss,
        checked.evaluate_model(model).loss,
    ]
    module_name = type(checked.definition).__module__
    package = getattr(sys.modules.get(module_name), "__package__", None)
    return Fingerprint(parts, package or module_name)


def _describe_entry(entry: Entry) -> dict[str, Any]:
    hyperparameters, options = entry.optimizer.hyperparameters, entry.optimizer.options
    roots = [x for h in _iterate_rules(hyperparameters) for x in h.definitions.values()]
    source = [strip_spans(x.declaration) for x in collect_reachable_definitions(roots)]
    predicates = [predicate.function for predicate in hyperparameters.predicates.values()]
    settings = [hyperparameters.values, hyperparameters.groups, hyperparameters.group_options]
    # A rule's numbers are not computed, so the checksums can be compared exactly.
    fingerprint = Fingerprint([*settings, predicates, options.get_overrides()])
    return {
        "rule's source": hashlib.sha256(repr(source).encode()).hexdigest(),
        "arguments": [fingerprint.digest, *(f"{x:.9f}" for x in fingerprint.checksums)],
    }


def _iterate_rules(value: object) -> Iterator[Hyperparameters]:
    """Yield an optimizer's hyperparameters, and those of each schedule in them."""
    children: list[object] = []
    if isinstance(value, Hyperparameters):
        yield value
        children = [x for group in (value.values, *value.groups.values()) for x in group.values()]
    elif isinstance(value, Schedule | JoinedSchedule):
        children = [value.hyperparameters] if isinstance(value, Schedule) else [*value.schedules]
    for child in children:
        yield from _iterate_rules(child)

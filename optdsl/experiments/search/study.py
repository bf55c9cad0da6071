"""One rule's Optuna study, which any number of workers complete to exactly its budget.

Each trial has an index below the budget. A worker claims a free index by creating a running trial,
and owns it unless an older trial that has not failed has that index. The trial of a worker that
has died is marked as failed, which frees its index.
"""

import hashlib
import itertools
import json
import os
import socket
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from optuna.exceptions import DuplicatedStudyError, StorageInternalError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optdsl.diagnostics.errors import OptdslWarning
from optdsl.experiments.problems.base import RunResult
from optdsl.experiments.protocol import LIBRARY_DIRECTORIES
from optdsl.experiments.search.fingerprint import match_checksums
from optdsl.experiments.search.ranges import ArgumentRange
from optdsl.experiments.search.sampler import Sampler
from optdsl.experiments.search.trials import Entry, Trial

HEARTBEAT_SECONDS, STALE_SECONDS = 10.0, 60.0
_FORMAT_VERSION = 1


class Study:
    def __init__(
        self,
        storage: BaseStorage,
        entry: Entry,
        ranges: Mapping[str, ArgumentRange],
        budget: int,
        identity: Mapping[str, Any],
        checksums: list[float],
    ) -> None:
        """Open the study that has this `identity` and the problem's `checksums`, or create it."""
        self.entry, self.budget, self._storage = entry, budget, storage
        self._sampler = Sampler(entry.optimizer.hyperparameters, ranges)
        self._study_id = _open_study(storage, entry, identity, checksums)
        self._finished: dict[int, Trial] = {}
        self._owners: dict[int, FrozenTrial] = {}
        self._heartbeats: dict[int, tuple[object, float]] = {}
        """For each running trial, its latest heartbeat, and when this worker first saw that."""
        self._claim: tuple[int, int] | None = None
        """The index and the storage's ID of the trial that this worker is running."""
        self._is_shared = False
        """Until another worker appears, only this one's own trials are new."""
        self._read_trials()

    def list_finished_trials(self) -> list[Trial]:
        return [self._finished[index] for index in sorted(self._finished)]

    @contextmanager
    def claim_trial(self) -> Iterator[dict[str, float] | None]:
        """Yield the values to run, or None if no index is free. An unfinished trial then fails."""
        values = None
        try:
            while values is None and len(self._finished) < self.budget:
                if self._is_shared or self._find_free_index() is None:
                    self._read_trials()
                if (index := self._find_free_index()) is None:
                    break
                values = self._try_claim(index)
            if self._claim:
                with self._send_heartbeats(self._claim[1]):
                    yield values
            else:
                yield None
        finally:
            self._release_claim()

    def finish_trial(self, trial: Trial) -> None:
        assert self._claim
        (index, trial_id), self._claim = self._claim, None
        state = TrialState.COMPLETE if trial.finished else TrialState.PRUNED
        try:
            self._storage.set_trial_user_attr(trial_id, "result", _encode_trial(trial))
            values = [trial.loss] if trial.finished else None
            self._storage.set_trial_state_values(trial_id, state, values)
        except UpdateFinishedTrialError:
            # Another worker has taken this one for dead, and repeats the trial.
            return
        self._add_finished_trial(index, trial)

    def _find_free_index(self) -> int | None:
        return next((index for index in range(self.budget) if index not in self._owners), None)

    def _try_claim(self, index: int) -> dict[str, float] | None:
        values = self._sampler.sample_values(index)
        claim = {"index": index, "values": values, "host": _get_host_id(), "pid": os.getpid()}
        record = self._sampler.create_record(
            values, state=TrialState.RUNNING, user_attrs={"claim": claim}
        )
        self._claim = index, self._storage.create_new_trial(self._study_id, record)
        self._read_trials()
        if (owner := self._owners.get(index)) and owner._trial_id == self._claim[1]:
            return values
        self._is_shared = True
        self._release_claim()
        return None

    def _release_claim(self) -> None:
        if self._claim:
            (_, trial_id), self._claim = self._claim, None
            self._fail_trial(trial_id)

    def _fail_trial(self, trial_id: int) -> None:
        with suppress(UpdateFinishedTrialError):
            self._storage.set_trial_state_values(trial_id, TrialState.FAIL)

    def _add_finished_trial(self, index: int, trial: Trial) -> None:
        if index not in self._finished:
            self._finished[index] = trial
            self._sampler.add_trial(trial)

    def _read_trials(self) -> None:
        self._owners = {}
        for record in self._storage.get_all_trials(self._study_id, deepcopy=False):
            claim = record.user_attrs.get("claim")
            if record.state is TrialState.FAIL or not claim or claim["index"] >= self.budget:
                continue
            if record.state is TrialState.RUNNING and self._is_abandoned(record):
                self._fail_trial(record._trial_id)
                continue
            is_owner = self._owners.setdefault(index := claim["index"], record) is record
            if is_owner and record.state.is_finished() and index not in self._finished:
                trial = _decode_trial(claim["values"], record.user_attrs["result"])
                self._add_finished_trial(index, trial)

    def _is_abandoned(self, record: FrozenTrial) -> bool:
        claim = record.user_attrs["claim"]
        if claim["host"] == _get_host_id() and not _is_process_alive(claim["pid"]):
            return True
        # Only this worker's clock is read, since those of two machines may differ.
        heartbeat, now = record.user_attrs.get("heartbeat"), time.monotonic()
        last_heartbeat, start_time = self._heartbeats.setdefault(record.number, (heartbeat, now))
        if heartbeat != last_heartbeat:
            self._heartbeats[record.number] = heartbeat, now
            return False
        return now - start_time > STALE_SECONDS

    @contextmanager
    def _send_heartbeats(self, trial_id: int) -> Iterator[None]:
        """Optuna's own heartbeat misses a worker that is killed before the first one."""
        is_done = threading.Event()

        def send_heartbeats() -> None:
            for count in itertools.count():
                if is_done.wait(HEARTBEAT_SECONDS):
                    return
                with suppress(UpdateFinishedTrialError, StorageInternalError):
                    self._storage.set_trial_user_attr(trial_id, "heartbeat", count)

        thread = threading.Thread(target=send_heartbeats, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()


def _open_study(
    storage: BaseStorage, entry: Entry, identity: Mapping[str, Any], checksums: list[float]
) -> int:
    text = json.dumps([_FORMAT_VERSION, identity], sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    stem = f"{entry.optimizer.hyperparameters.name:.100}-{digest:.16}"
    description = {"rule": entry.label, "identity": identity, "checksums": checksums}
    for variant in itertools.count():
        try:
            study_id = storage.create_new_study([StudyDirection.MINIMIZE], f"{stem}-{variant}")
        except DuplicatedStudyError:
            study_id = storage.get_study_id_from_name(f"{stem}-{variant}")
        if not (stored := storage.get_study_user_attrs(study_id).get("optdsl")):
            earlier = [study.user_attrs.get("optdsl") for study in storage.get_all_studies()]
            _warn_about_changes(entry.label, description, list(filter(None, earlier)))
            storage.set_study_user_attr(study_id, "optdsl", description)
            return study_id
        if match_checksums(stored["checksums"], checksums):
            return study_id
    raise AssertionError("unreachable")


def _warn_about_changes(
    label: str, description: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]]
) -> None:
    """Name what differs from the most similar stored study of the same rule, if there is one."""

    def list_changes(other: Mapping[str, Any]) -> list[str]:
        identity = description["identity"]
        names = [name for name, value in identity.items() if other["identity"].get(name) != value]
        is_same_data = match_checksums(other["checksums"], description["checksums"])
        return names or ([] if is_same_data else ["problem"])

    candidates = [list_changes(other) for other in earlier if other["rule"] == description["rule"]]
    if changes := min(candidates, key=len, default=None):
        message = (
            f"`{label}` starts a new study, because the stored one differs in the"
            f" {' and the '.join(changes)}; the stored one is kept"
        )
        warnings.warn(message, OptdslWarning, skip_file_prefixes=LIBRARY_DIRECTORIES)


def _get_host_id() -> str:
    """Process IDs can be compared only within one host and, on Linux, one namespace."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"


def _is_process_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _encode_trial(trial: Trial) -> dict[str, Any]:
    runs = [[x.seed, x.losses[0], x.loss, x.solved_step, x.accuracy] for x in trial.runs]
    return {"refusal": trial.error_message, "runs": runs}


def _decode_trial(values: Mapping[str, float], data: Mapping[str, Any]) -> Trial:
    runs = tuple(
        RunResult(seed, np.array([first_loss]), loss, None, solved_step, accuracy)
        for seed, first_loss, loss, solved_step, accuracy in data["runs"]
    )
    return Trial(values, runs, data["refusal"])

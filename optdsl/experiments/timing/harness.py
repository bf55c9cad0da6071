"""Checks that candidates compute the same result, and times them in alternating rounds."""

import gc
import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optdsl.diagnostics.errors import Error
from optdsl.experiments.timing.result_checks import ResultChecker

OPTDSL = "optdsl"
_ROUND_COUNT = 5
_MAX_CALLS_PER_ROUND = 200
# A call that takes this many times the duration of a round gains nothing from warm caches.
_SLOW_CALL_FACTOR = 3
# Two rounds agree if the faster one's mean exceeds this fraction of the slower one's.
_MIN_AGREEMENT_RATIO = 0.75
_POLL_SECONDS, _MAX_POLL_COUNT = 0.005, 60


@dataclass(frozen=True)
class Candidate:
    """One implementation of the timed operation, ready to run."""

    run_step: Callable[[int], object]
    """Runs one whole call, evaluation included, on the gradient set with the given index."""
    get_results: Callable[[], Sequence[Any]]
    """Returns the output arrays of the latest call."""
    export_array: Callable[[Any], np.ndarray] = lambda array: np.asarray(array, np.float32)
    prepare_step: Callable[[int], object] = lambda _: None
    """Does what a backward pass would have done before `run_step`. It is not timed."""
    get_backend: Callable[[], str | None] = lambda: None


@dataclass(frozen=True)
class CandidateSpec:
    """A named candidate that is not built yet, so that a failure to build it can be reported."""

    implementation: str
    """`OPTDSL`, or the name of a baseline."""
    mode: str
    build_candidate: Callable[[], Candidate]
    checker: ResultChecker | None = None
    """None where results are not comparable, as for the streaming loop."""


@dataclass
class Timing:
    implementation: str
    mode: str
    seconds: float | None = None
    """The time of one call, or None if the candidate was skipped."""
    backend: str | None = None
    note: str | None = None
    """Why the candidate was skipped, or a warning about its time."""


class SkipCandidate(Exception):
    """A candidate cannot be timed. The message is the reason."""


@dataclass
class _CandidateTimer:
    candidate: Candidate
    checker: ResultChecker | None
    timing: Timing
    call_count: int = 0
    total_seconds: float = 0
    round_means: list[float] = field(default_factory=list)

    def time_call(self) -> float:
        # The indices are 0, 1, 2, 1, 2, ...: see `Workload.get_gradients`.
        gradient_index = self.call_count and 2 - self.call_count % 2
        self.call_count += 1
        self.candidate.prepare_step(gradient_index)
        start = time.perf_counter()
        self.candidate.run_step(gradient_index)
        return time.perf_counter() - start

    def sample_results(self) -> list[np.ndarray]:
        assert self.checker
        candidate = self.candidate
        return self.checker.sample_elements(candidate.get_results(), candidate.export_array)

    def record_round(self, durations: Sequence[float]) -> None:
        """Record the mean, since some rules do their expensive work only every few steps."""
        self.total_seconds += sum(durations)
        warm_up_count = math.ceil(len(durations) / 5)
        self.round_means.append(statistics.fmean(durations[warm_up_count:] or durations))

    def is_finished(self, duration_seconds: float) -> bool:
        """A slow candidate stops once two rounds agree: an early call may still be compiling."""
        latest = self.round_means[-2:]
        has_converged = len(latest) == 2 and min(latest) > _MIN_AGREEMENT_RATIO * max(latest)
        return has_converged and self.total_seconds > 1.5 * duration_seconds

    def run_round(self, round_seconds: float) -> None:
        _wait_for_idle_threads()
        deadline, durations = time.perf_counter() + round_seconds, [self.time_call()]
        is_slow = durations[0] >= _SLOW_CALL_FACTOR * round_seconds
        while not is_slow and len(durations) < _MAX_CALLS_PER_ROUND:
            durations.append(self.time_call())
            if time.perf_counter() > deadline:
                break
        self.record_round(durations)


def run_benchmarks(specs: Sequence[CandidateSpec], duration_seconds: float) -> list[Timing]:
    """Time each candidate for about `duration_seconds`, and return a timing for each spec.

    optdsl's specs must come first. The first that runs gives the expected results, and a candidate
    that fails or does not match them is skipped. Raises `Error` if none of optdsl's can run.
    """
    timings = [Timing(spec.implementation, spec.mode) for spec in specs]
    timers, errors, expected = list[_CandidateTimer](), list[Error](), list[np.ndarray]()
    for spec, timing in zip(specs, timings, strict=True):
        is_optdsl = spec.implementation == OPTDSL
        if not is_optdsl and not timers:
            break
        try:
            timers.append(_build_timer(spec, timing, expected, duration_seconds / _ROUND_COUNT))
        except Error as error:
            errors.append(error)
            timing.note = str(error)
        except Exception as error:
            # A baseline may fail in any way. MLX raises RuntimeError if a kernel does not build.
            if is_optdsl and not isinstance(error, SkipCandidate | RuntimeError):
                raise
            timing.note = _describe_failure(error)
    if not timers:
        raise errors[0] if errors else Error(str(timings[0].note))
    _run_rounds(timers, duration_seconds)
    for timer in timers:
        # Other activity on the machine can only add time, so the minimum is the best estimate.
        timer.timing.seconds = min(timer.round_means)
        timer.timing.backend = timer.candidate.get_backend()
        if timer.checker and not all(np.isfinite(array).all() for array in timer.sample_results()):
            timer.timing.note = "its results did not stay finite, which can change the time"
    return timings


def _build_timer(
    spec: CandidateSpec, timing: Timing, expected: list[np.ndarray], round_seconds: float
) -> _CandidateTimer:
    """Build the candidate, and compare its results with `expected`, which it fills if empty.

    The candidate runs twice: the first call compiles, and the second uses the state.
    """
    with warnings.catch_warnings():
        if spec.implementation != OPTDSL:
            warnings.simplefilter("ignore")
        timer = _CandidateTimer(spec.build_candidate(), spec.checker, timing)
        timer.time_call()
        if (seconds := timer.time_call()) >= _SLOW_CALL_FACTOR * round_seconds:
            timer.record_round([seconds])
    if checker := spec.checker:
        if not expected:
            expected += timer.sample_results()
        elif mismatch := checker.find_mismatch(timer.sample_results(), expected):
            raise SkipCandidate(f"it disagrees: {mismatch}")
    return timer


def _describe_failure(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return (
        text if isinstance(error, SkipCandidate) else f"it failed: {type(error).__name__}: {text}"
    )


def _run_rounds(timers: Sequence[_CandidateTimer], duration_seconds: float) -> None:
    # A garbage collection would charge one candidate for the objects of all the libraries.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        for _ in range(_ROUND_COUNT):
            for timer in timers:
                if not timer.is_finished(duration_seconds):
                    timer.run_round(duration_seconds / _ROUND_COUNT)
    finally:
        if was_gc_enabled:
            gc.enable()


def _wait_for_idle_threads() -> None:
    """OpenMP and BLAS threads spin for a while after their work, and would occupy a core."""
    for _ in range(_MAX_POLL_COUNT):
        initial_cpu_seconds = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - initial_cpu_seconds < _POLL_SECONDS / 5:
            return


def find_fastest_timing(timings: Sequence[Timing], implementation: str) -> Timing | None:
    """The timing of the fastest mode of `implementation`, if any mode ran."""
    completed = [
        timing for timing in timings if timing.implementation == implementation and timing.seconds
    ]
    return min(completed, key=lambda timing: timing.seconds or 0, default=None)

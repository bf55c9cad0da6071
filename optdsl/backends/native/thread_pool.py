"""Runs batches of C tasks on the pool of prelude/thread_pool.c, in as few calls as possible."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from optdsl.backends.native import macos
from optdsl.diagnostics.errors import Error

# With fewer elements, dispatching work to a thread costs more than it saves.
_MIN_ELEMENTS_PER_THREAD = 1 << 15
_MAX_THREADS = 64


@dataclass(frozen=True)
class TaskBatch:
    """Tasks that can run in any order."""

    tasks: np.ndarray
    """A row for each task: a function's address, its pointer argument and its index argument."""
    element_count: int

    @property
    def max_thread_count(self) -> int:
        return min(len(self.tasks), count_useful_threads(self.element_count))


type HostCallback = Callable[[], None]


def count_useful_threads(element_count: int) -> int:
    return 1 + element_count // _MIN_ELEMENTS_PER_THREAD


def get_function_address(function: "ctypes._FuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def merge_task_batches(batches: Sequence[TaskBatch]) -> TaskBatch:
    tasks = np.concatenate([batch.tasks for batch in batches])
    return TaskBatch(tasks, sum(batch.element_count for batch in batches))


def get_thread_count() -> int:
    setting = os.environ.get("OPTDSL_NUM_THREADS", "")
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise Error(f"OPTDSL_NUM_THREADS must be a positive integer, not `{setting}`")
    return min(int(setting or _count_usable_cores()), _MAX_THREADS)


def _count_usable_cores() -> int:
    """On macOS, efficiency cores are excluded: a task on one delays the end of its batch."""
    core_count: int | None
    if hasattr(os, "process_cpu_count"):
        core_count = os.process_cpu_count()
    else:
        # Python 3.12 has no single call that honors CPU affinity and exists on macOS.
        has_affinity = hasattr(os, "sched_getaffinity")
        core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    performance_count = macos.count_performance_cores() if sys.platform == "darwin" else 0
    return min(filter(None, (core_count, performance_count)), default=1)


class TaskBatchSequence:
    """Batches that run in order in one C call. It keeps them alive, as C has only addresses."""

    def __init__(self, batches: list[TaskBatch], runtime: ctypes.CDLL) -> None:
        thread_count = get_thread_count()
        rows = [
            (batch.tasks.ctypes.data, len(batch.tasks), min(thread_count, batch.max_thread_count))
            for batch in batches
        ]
        self._batches, self.table = batches, np.array(rows, np.int64)
        function_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        run_batches = function_type(("od_run_batches", runtime))
        self.c_function = partial(run_batches, self.table.ctypes.data, len(batches))
        """Calls into C without running any bytecode."""

    def __call__(self) -> None:
        self.c_function()


def build_callbacks(
    work: Sequence[TaskBatch | HostCallback], runtime: ctypes.CDLL
) -> list[HostCallback]:
    """Return `work` with each run of consecutive batches replaced by a `TaskBatchSequence`."""
    callbacks: list[HostCallback] = []
    batches: list[TaskBatch] = []
    for item in work:
        if isinstance(item, TaskBatch):
            batches.append(item)
        else:
            callbacks += [TaskBatchSequence(batches, runtime), item] if batches else [item]
            batches = []
    return [*callbacks, TaskBatchSequence(batches, runtime)] if batches else callbacks

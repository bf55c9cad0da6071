"""The launch tables and the task schedule of one update, for arrays of any library."""

# Only a plan with extern calls needs the Python emitter.
__lazy_modules__ = [
    "optdsl.backends.native.batches.narrow_products",
    "optdsl.backends.native.batches.row_streams",
    "optdsl.backends.native.batches.streaming_runner",
    "optdsl.backends.native.batches.stack_runner",
    "optdsl.backends.python.dialects",
    "optdsl.backends.python.stages",
]

import ctypes
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise, zip_longest

import numpy as np

from optdsl.backends.base import ParameterGroup, ProcessGroup
from optdsl.backends.native.batches.batch_runner import BatchRunner
from optdsl.backends.native.batches.narrow_products import replace_narrow_products
from optdsl.backends.native.batches.row_streams import find_row_streams
from optdsl.backends.native.batches.stack_runner import StackRunner, select_chunk_shape
from optdsl.backends.native.batches.streaming_runner import StreamingRunner
from optdsl.backends.native.emitter import emit_c_source
from optdsl.backends.native.launch_tables import LaunchTables, get_row_addresses
from optdsl.backends.native.thread_pool import (
    HostCallback,
    TaskBatch,
    TaskBatchSequence,
    build_callbacks,
    get_function_address,
    merge_task_batches,
)
from optdsl.backends.native.toolchain import compile_libraries, read_prelude
from optdsl.backends.python.dialects import IN_PLACE_NUMPY, NUMPY
from optdsl.backends.python.stages import create_extern_function
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.plan import ExternCall, GlobalReduction, Kernel, Plan, Stage
from optdsl.ir.types import resolve_shape


def build_libraries(groups: Sequence[ParameterGroup]) -> list[ctypes.CDLL]:
    """Return the runtime library, which has the thread pool, then each group's kernels."""
    runtime = read_prelude("operands.h", "thread_pool.c", "buffer_resolver.c", "tree_guard.c")
    return compile_libraries([runtime, *(emit_c_source(group.plan) for group in groups)])


class NativeStep:
    """The caller writes the addresses of the arrays into `tables`, then calls `run_callbacks`."""

    def __init__(self, groups: Sequence[ParameterGroup]) -> None:
        self.runtime, *libraries = build_libraries(groups)
        self.tables = [LaunchTables(*pair) for pair in zip(groups, libraries, strict=True)]
        self._batch_runners = [
            _create_batch_runners(tables, self.runtime) for tables in self.tables
        ]
        self._referenced_arrays: list[np.ndarray] = []
        """Keeps alive the arrays whose addresses are in the tasks."""
        self.set_process_group(None)

    def set_process_group(self, process_group: ProcessGroup | None) -> None:
        """Schedule the step, combining its global reductions with those of other ranks, if any."""
        self.process_group = process_group
        self._referenced_arrays.clear()
        self.callbacks = build_callbacks(list(self._list_work()), self.runtime)

    @property
    def calls_python(self) -> bool:
        """Whether other threads and signal handlers can run in the middle of the step."""
        return len(self.callbacks) != 1 or not isinstance(self.callbacks[0], TaskBatchSequence)

    def run_callbacks(self, commit: Callable[[], object] = tuple) -> None:
        """Run the step, then `commit`. Unless `calls_python`, no bytecode runs between them."""
        work = [c.c_function if isinstance(c, TaskBatchSequence) else c for c in self.callbacks]
        tuple(map(operator.call, (*work, commit)))

    def set_random_keys(self, keys: Sequence[Sequence[tuple[int, int]]]) -> None:
        for tables, group_keys in zip(self.tables, keys, strict=True):
            tables.set_random_keys(group_keys)

    def count_launches(self, group_index: int, stage: Stage) -> Mapping[str, int | None]:
        backend = "native" if isinstance(stage, Kernel) else "numpy"
        return {backend: len(self._batch_runners[group_index]) or 1}

    def _list_work(self) -> Iterator[TaskBatch | HostCallback]:
        """Between global reductions, the unbatched groups run together, then each batch runs."""
        plans = [tables.group.plan for tables in self.tables]
        stages = (stage for plan in plans for stage in plan.stages)
        barriers = {stage.phase + 1 for stage in stages if isinstance(stage, GlobalReduction)}
        phase_count = 1 + max(plan.last_phase for plan in plans)
        pairs = zip(self.tables, self._batch_runners, strict=True)
        unbatched_tables = [tables for tables, runners in pairs if not runners]
        for tables in unbatched_tables:
            self._referenced_arrays += _allocate_small_temporaries(tables)
        for start, end in pairwise([0, *sorted(barriers), phase_count]):
            yield from _merge_group_tasks(unbatched_tables, range(start, end))
            for runners in self._batch_runners:
                for runner in runners:
                    yield from runner.list_work(range(start, end))
            yield from self._list_global_reductions(end - 1)

    def _list_global_reductions(self, phase: int) -> Iterator[TaskBatch | HostCallback]:
        address_pairs: dict[tuple[str, Op], list[np.ndarray]] = defaultdict(list)
        results: dict[str, list[np.ndarray]] = defaultdict(list)
        for tables in self.tables:
            for node in tables.group.plan.get_global_reductions(phase):
                sources = self._get_scalar_addresses(tables, node.operands[0])
                targets = self._get_scalar_addresses(tables, node)
                address_pairs[node.label, node.op].append(np.stack([sources, targets], axis=1))
                results[node.label].append(tables.get_scalar_column(node))
        for (_, op), group_pairs in address_pairs.items():
            self._referenced_arrays.append(pairs := np.concatenate(group_pairs))
            function = get_function_address(getattr(self.runtime, f"od_reduce_{op}"))
            yield TaskBatch(np.array([(function, pairs.ctypes.data, len(pairs))], np.int64), 0)
        if results and self.process_group:
            yield partial(_reduce_across_ranks, self.process_group, results)

    def _get_scalar_addresses(self, tables: LaunchTables, node: Node) -> np.ndarray:
        if node.op is not Op.CONSTANT:
            return get_row_addresses(tables.get_scalar_column(node))
        self._referenced_arrays.append(constants := np.full(len(tables.shapes), node.value))
        return get_row_addresses(constants)


def _reduce_across_ranks(
    process_group: ProcessGroup, results: Mapping[str, list[np.ndarray]]
) -> None:
    for site in filter(results.__contains__, process_group.sites):
        value = process_group.all_reduce(site, results[site][0][0])
        for column in results[site]:
            column[:] = value


def _merge_group_tasks(group_tables: Sequence[LaunchTables], phases: range) -> Iterator[TaskBatch]:
    """Run the n-th chunks of all groups together, phase by phase, in merged task batches."""
    for chunks in zip_longest(*(tables.split_chunks() for tables in group_tables)):
        for phase in phases:
            pairs = zip(group_tables, chunks, strict=True)
            tasks = [_create_phase_tasks(tables, phase, rows) for tables, rows in pairs if rows]
            for batches in zip_longest(*tasks):
                yield merge_task_batches([batch for batch in batches if batch is not None])


def _create_phase_tasks(tables: LaunchTables, phase: int, rows: slice) -> list[TaskBatch]:
    kernels = tables.argument_layout.list_kernels(phase)
    kernel_tasks = [tables.create_kernel_tasks(kernel, rows) for kernel in kernels]
    return tables.create_scalar_tasks(phase, rows) + kernel_tasks


def _needs_batching(plan: Plan) -> bool:
    """Whether `plan` has an extern call, or a temporary of the parameter's size."""
    shape = plan.program.example_shape
    stored_buffers = (store.buffer for kernel in plan.get_kernels() for store in kernel.stores)
    return any(isinstance(stage, ExternCall) for stage in plan.stages) or any(
        buffer.is_temporary and math.prod(resolve_shape(buffer.shape, shape)) >= math.prod(shape)
        for buffer in stored_buffers
    )


def _create_batch_runners(
    tables: LaunchTables, runtime: ctypes.CDLL
) -> "list[BatchRunner | StackRunner]":
    plan = tables.group.plan
    if not _needs_batching(plan):
        return []
    stages = (stage for stage in plan.stages if isinstance(stage, ExternCall))
    functions = {
        stage: create_extern_function(
            plan.program, stage, IN_PLACE_NUMPY if stage.is_in_place else NUMPY
        )
        for stage in stages
    }
    create_runner = partial(BatchRunner, functions=functions)

    def select_runner(rows: slice) -> "BatchRunner | StackRunner":
        # A parameter that is large enough to have chunks is the only one of its batch.
        shape = tables.shapes[rows.start]
        if functions and (chunk_shape := select_chunk_shape(plan.program, shape)):
            return StackRunner(tables, rows.start, chunk_shape, create_runner)
        if functions and (streams := find_row_streams(plan, shape)):
            return StreamingRunner(tables, rows, functions, streams)
        if functions and tables.compute_dtype == np.float32:
            stack_size = rows.stop - rows.start
            replaced = replace_narrow_products(functions, shape, stack_size, runtime)
            return BatchRunner(tables, rows, replaced)
        return create_runner(tables, rows)

    return list(map(select_runner, tables.split_batches()))


def _allocate_small_temporaries(tables: LaunchTables) -> list[np.ndarray]:
    dtype = tables.compute_dtype
    return [
        tables.bind_buffer(key, rows, np.zeros(tables.get_stacked_shape(buffer, rows), dtype))
        for rows in tables.split_batches()
        for key, buffer in tables.argument_layout.buffers.items()
        if buffer.is_temporary
    ]

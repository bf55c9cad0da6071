"""The `stream` baseline: a loop that moves as many bytes as an update, with minimal arithmetic.

The CPU loop shares only its C compiler and its thread count with the `native` backend.
"""

import ctypes
from dataclasses import dataclass
from string import Template
from typing import Any

import numpy as np

from optdsl.backends.native.thread_pool import get_thread_count
from optdsl.backends.native.toolchain import compile_libraries
from optdsl.experiments.timing.harness import Candidate
from optdsl.experiments.timing.mlx_workloads import import_mlx
from optdsl.experiments.timing.workloads import Workload
from optdsl.inspection.explain import Explanation

# Starting a thread takes as long as streaming a large fraction of this many bytes.
_BYTES_PER_THREAD = 1 << 22
_SOURCE_TEMPLATE = Template("""\
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

enum { CHUNK_SIZE = 1 << 16 };
typedef struct { void **streams; int64_t length; atomic_long next_chunk; } Job;

static void process_chunk(int64_t start, int64_t end, $parameters) {
    for (int64_t i = start; i < end; i++) {
        const uint32_t sum = $sum;
        $stores
    }
}

static void *run_worker(void *argument) {
    Job *job = argument;
    for (int64_t start; (start = CHUNK_SIZE * job->next_chunk++) < job->length;) {
        const int64_t end = start + CHUNK_SIZE < job->length ? start + CHUNK_SIZE : job->length;
        process_chunk(start, end, $arguments);
    }
    return 0;
}

void run_streams(void **streams, int64_t length, int64_t thread_count) {
    Job job = {streams, length, 0};
    pthread_t workers[thread_count];
    int64_t worker_count = 0;
    while (worker_count < thread_count - 1
           && !pthread_create(workers + worker_count, 0, run_worker, &job))
        worker_count++;
    run_worker(&job);
    while (worker_count) pthread_join(workers[--worker_count], 0);
}
""")


@dataclass(frozen=True)
class StreamLayout:
    """The arrays that the loop traverses: each one's element size in bytes, and their length."""

    read_write_sizes: list[int]
    read_only_sizes: list[int]
    length: int


def compute_stream_layout(explanation: Explanation, workload: Workload) -> StreamLayout:
    """Weights and state are updated in place. Other traffic, such as a second pass, is read."""
    weight_bytes, total_bytes = workload.weights[0].itemsize, explanation.bytes_per_element
    state_bytes = explanation.state_bytes / workload.element_count
    read_write = [weight_bytes, *_split_bytes(min(state_bytes, total_bytes / 2 - weight_bytes))]
    read_only = _split_bytes(total_bytes - 2 * sum(read_write))
    # The length compensates for rounding the element sizes to whole bytes.
    length = round(workload.element_count * total_bytes / (2 * sum(read_write) + sum(read_only)))
    return StreamLayout(read_write, read_only, length)


def _split_bytes(byte_count: float) -> list[int]:
    """Element sizes of 4, 2 and 1 bytes that add up to `byte_count`, rounded."""
    word_count, remainder = divmod(max(round(byte_count), 0), 4)
    return [4] * word_count + [size for size in (2, 1) if remainder & size]


def _emit_source(layout: StreamLayout) -> str:
    sizes, written_count = (
        layout.read_write_sizes + layout.read_only_sizes,
        len(layout.read_write_sizes),
    )
    names = [f"stream{index}" for index in range(len(sizes))]
    return _SOURCE_TEMPLATE.substitute(
        parameters=", ".join(
            f"uint{8 * size}_t *restrict {name}" for name, size in zip(names, sizes, strict=True)
        ),
        arguments=", ".join(f"job->streams[{index}]" for index in range(len(sizes))),
        sum=" + ".join(["1", *(f"{name}[i]" for name in names[written_count:])]),
        stores=" ".join(f"{name}[i] += sum;" for name in names[:written_count]),
    )


def build_cpu_candidate(layout: StreamLayout) -> Candidate:
    run_streams = compile_libraries([_emit_source(layout)])[0].run_streams
    run_streams.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    run_streams.restype = None
    sizes = layout.read_write_sizes + layout.read_only_sizes
    # Untouched memory would map to one page of zeros, which is always in the cache.
    arrays = [np.ones(layout.length, f"u{size}") for size in sizes]
    table_type = ctypes.c_void_p * len(arrays)
    tables = [table_type(*(array.ctypes.data for array in arrays)) for _ in range(2)]
    if layout.read_only_sizes:
        # The last stream represents the gradients, and other candidates alternate two sets.
        arrays.append(arrays[-1].copy())
        tables[1][-1] = arrays[-1].ctypes.data
    thread_count = min(get_thread_count(), 1 + layout.length * sum(sizes) // _BYTES_PER_THREAD)
    return Candidate(
        lambda index: run_streams(tables[index % 2], layout.length, thread_count), lambda: arrays
    )


def build_gpu_candidate(layout: StreamLayout) -> Candidate:
    """The loop as one fused MLX kernel, which may reuse the buffers that it writes."""
    mx = import_mlx()
    dtypes = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32}
    outputs = [mx.ones(layout.length, dtypes[size]) for size in layout.read_write_sizes]
    inputs = [mx.ones(layout.length, dtypes[size]) for size in layout.read_only_sizes]

    def add_streams(outputs: list[Any], inputs: list[Any]) -> list[Any]:
        # MLX fuses only a graph that ends in one operation, so each result feeds the next.
        total, results = sum(inputs[1:], inputs[0]) if inputs else outputs[0], []
        for output in outputs:
            results.append(total := output + total.astype(output.dtype))
        return results

    compiled = mx.compile(add_streams)

    def run_step(_: int) -> None:
        outputs[:] = compiled(outputs, inputs)
        mx.eval(outputs)

    return Candidate(run_step, lambda: outputs)

"""Executes a launch on the CPU, and checks that its outputs are complete and deterministic."""

import ctypes
import dataclasses
import functools
import math
import threading
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from tests.emulator import build, translate
from tests.emulator.errors import KernelFaultError, LaunchError
from tests.emulator.launch import ArraySpec, LaunchRecord

_MAX_METAL_BUFFERS = 31
_MAX_CUDA_BUFFERS = 4096 // 8
_MAX_THREADGROUP_SIZE = 1024
_MIN_GUARD_BYTES = 1 << 16
_SMALL_ARENA_BYTES = 1 << 24
_UNSIGNED_DTYPES = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("accessed", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("is_output", ctypes.c_bool),
        ("is_initialized", ctypes.c_bool),
    )


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_uint),
        ("arena", ctypes.c_void_p),
        ("arena_size", ctypes.c_size_t),
        ("grid", ctypes.c_uint * 3),
        ("threadgroup", ctypes.c_uint * 3),
        ("needs_fibers", ctypes.c_bool),
        ("is_reversed", ctypes.c_bool),
        ("flushes_subnormals", ctypes.c_bool),
    )


@dataclasses.dataclass(frozen=True)
class _Allocation:
    """One buffer's range of the arena, and an access flag for each of its bytes."""

    name: str
    data: np.ndarray
    accessed: np.ndarray
    is_output: bool
    has_contents: bool


def execute_launch(
    launch: LaunchRecord, inputs: Sequence[mx.array], init_value: float | None
) -> tuple[list[mx.array], LaunchRecord]:
    """Run in both thread orders, with misaligned and then aligned inputs.

    Returns the buffers of `list_written_buffers`, and the launch with its byte counts.
    """
    _check_launch(launch)
    entry = build.load_entry_point(launch.source)
    contents = _build_input_buffers(launch, inputs)
    results = []
    for is_reversed in (False, True):
        arena, allocations = _allocate_buffers(launch, contents, aligns_inputs=is_reversed)
        outputs = [allocation for allocation in allocations if allocation.is_output]
        new_outputs = allocations[len(contents) :]
        for allocation, array in zip(new_outputs, launch.outputs, strict=True):
            if init_value is not None:
                allocation.data[:] = _view_bits(mx.array(float(init_value)).astype(array.dtype))
        _dispatch_kernel(launch, entry, arena, allocations, init_value is not None, is_reversed)
        if init_value is None:
            for allocation in new_outputs:
                written = allocation.accessed.view(allocation.data.dtype) == int(
                    "01" * allocation.data.itemsize, 16
                )
                _require_all(written, launch, allocation, "was never written")
        results.append([allocation.data.copy() for allocation in outputs])
    for allocation, first, second in zip(outputs, *results, strict=True):
        _require_all(
            first == second, launch, allocation, "depends on the order of threads or on alignment"
        )
    overwritten = list_written_buffers(launch)[: len(outputs) - len(new_outputs)]
    specs = [*(launch.inputs[index] for index in overwritten), *launch.outputs]
    arrays = [
        mx.array(bits).view(array.dtype).reshape(array.shape)
        for bits, array in zip(results[-1], specs, strict=True)
    ]
    mx.eval(arrays)
    read = sum(
        int(np.count_nonzero(allocation.accessed))
        for allocation in allocations
        if not allocation.is_output
    )
    written = sum(int(np.count_nonzero(allocation.accessed)) for allocation in outputs)
    return arrays, dataclasses.replace(launch, bytes_read=read, bytes_written=written)


def list_written_buffers(launch: LaunchRecord) -> list[int]:
    """Return the indices of the inputs that a CUDA kernel overwrites, then those of the outputs."""
    if launch.is_cuda:
        return translate.list_mutable_parameters(launch.source)
    return list(range(launch.buffer_count - len(launch.outputs), launch.buffer_count))


def _check_launch(launch: LaunchRecord) -> None:
    platform, limit = (
        ("CUDA", _MAX_CUDA_BUFFERS) if launch.is_cuda else ("Metal", _MAX_METAL_BUFFERS)
    )
    problems = {
        f"{launch.buffer_count} buffers exceed {platform}'s {limit}": launch.buffer_count > limit,
        f"the grid {launch.grid} is empty": min(launch.grid) < 1,
        f"the threadgroup {launch.threadgroup} must hold 1 to {_MAX_THREADGROUP_SIZE} threads": (
            min(launch.threadgroup) < 1 or math.prod(launch.threadgroup) > _MAX_THREADGROUP_SIZE
        ),
        "an empty array would be bound as a null buffer": any(
            array.size == 0 for array in launch.inputs + launch.outputs
        ),
        "only the safe math mode has defined results": not launch.safe_math,
    }
    if messages := [message for message, applies in problems.items() if applies]:
        raise LaunchError(f"{launch.name}: {'; '.join(messages)}")


def _view_bits(array: mx.array) -> np.ndarray:
    # NumPy has no bfloat16. Other dtypes skip MLX's `view`, which would hide their strides.
    values = np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
    return values.view(f"u{values.itemsize}")


def _build_input_buffers(launch: LaunchRecord, inputs: Sequence[mx.array]) -> list[np.ndarray]:
    """Return the contents of every read-only buffer, shape arguments included, in binding order."""
    names = translate.get_buffer_names(launch.source)
    buffers: list[np.ndarray] = []
    for array in inputs:
        name, bits = names[len(buffers)], _view_bits(array)
        if not launch.row_contiguous and not bits.flags.c_contiguous:
            raise LaunchError(f"{launch.name}: '{name}' is not row-contiguous and was not copied")
        buffers.append(bits)
        strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        for suffix, value, dtype in (
            ("shape", array.shape, np.int32),
            ("strides", strides, np.int64),
            ("ndim", array.ndim, np.int32),
        ):
            if f"{name}_{suffix}" in names:
                buffers.append(np.array(value, dtype))
    return buffers


@functools.lru_cache(maxsize=8)
def _get_small_arena(thread_id: int) -> np.ndarray:
    """Page faults in a new arena would take most of the time of a small launch."""
    return np.empty(_SMALL_ARENA_BYTES, np.uint8)


def _allocate_buffers(
    launch: LaunchRecord, contents: list[np.ndarray], aligns_inputs: bool
) -> tuple[np.ndarray, list[_Allocation]]:
    """Allocate the buffers with guard regions, so that an overrun does not reach a neighbour."""
    specs = [ArraySpec(bits.shape, _UNSIGNED_DTYPES[bits.itemsize]) for bits in contents]
    specs += launch.outputs
    guard_bytes = max(_MIN_GUARD_BYTES, *(array.nbytes for array in specs))
    size = sum(array.nbytes + guard_bytes + 32 for array in specs) + guard_bytes
    is_small = size <= _SMALL_ARENA_BYTES
    arena = _get_small_arena(threading.get_ident())[:size] if is_small else np.empty(size, np.uint8)
    allocations, end, written = [], 0, set(list_written_buffers(launch))
    for name, array in zip(translate.get_buffer_names(launch.source), specs, strict=True):
        has_contents, is_output = len(allocations) < len(contents), len(allocations) in written
        start = end + guard_bytes + -(arena.ctypes.data + end + guard_bytes) % 16
        # Any input may be a slice of a larger array, with no more than element alignment.
        start += array.dtype.size if has_contents and not aligns_inputs else 0
        end = start + array.nbytes
        data = arena[start:end].view(f"u{array.dtype.size}")
        if has_contents:
            data.reshape(array.shape)[...] = contents[len(allocations)]
        allocations.append(
            _Allocation(name, data, np.zeros(array.nbytes, np.uint8), is_output, has_contents)
        )
    return arena, allocations


def _dispatch_kernel(
    launch: LaunchRecord,
    entry: ctypes.c_void_p,
    arena: np.ndarray,
    allocations: list[_Allocation],
    is_initialized: bool,
    is_reversed: bool,
) -> None:
    buffers = [
        _Buffer(
            name=allocation.name.encode(),
            data=allocation.data.ctypes.data,
            accessed=allocation.accessed.ctypes.data,
            size=allocation.data.nbytes,
            is_output=allocation.is_output,
            is_initialized=is_initialized or allocation.has_contents,
        )
        for allocation in allocations
    ]
    dispatch = _Dispatch(
        entry=entry,
        buffers=(_Buffer * len(buffers))(*buffers),
        buffer_count=len(buffers),
        arena=arena.ctypes.data,
        arena_size=arena.size,
        grid=launch.grid,
        threadgroup=tuple(map(min, launch.threadgroup, launch.grid)),
        needs_fibers=translate.needs_fibers(launch.source),
        is_reversed=is_reversed,
        flushes_subnormals=not launch.is_cuda,
    )
    if fault := _load_runtime().emulator_run(ctypes.byref(dispatch)):
        raise KernelFaultError(f"{launch.name}: {fault.decode()}")


@functools.cache
def _load_runtime() -> ctypes.PyDLL:
    # PyDLL keeps the interpreter lock, which is what guards the runtime's global state.
    runtime = ctypes.PyDLL(str(build.build_runtime()))
    runtime.emulator_run.restype = ctypes.c_char_p
    return runtime


def _require_all(
    condition: np.ndarray, launch: LaunchRecord, allocation: _Allocation, problem: str
) -> None:
    if not condition.all():
        raise KernelFaultError(
            f"{launch.name}: element {condition.argmin()} of '{allocation.name}' {problem}"
            f" ({np.count_nonzero(~condition)} of {condition.size} elements)"
        )

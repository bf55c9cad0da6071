"""Describes a kernel launch, from MLX's export records."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from tests.emulator import translate

ExportRecord = dict[str, Any]


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of an input or output."""

    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


@dataclass(frozen=True)
class LaunchRecord:
    """A call of a custom kernel.

    `name` is MLX's: the given name with a prefix and the buffer types. The byte counts are of
    distinct bytes, as a cache would see them, and are None unless the emulator ran the kernel.
    """

    name: str
    source: str
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]
    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    row_contiguous: bool
    safe_math: bool
    traced: bool = False
    bytes_read: int | None = None
    bytes_written: int | None = None
    is_cuda: bool = False

    @property
    def buffer_count(self) -> int:
        """The number of bound buffers, including shape and stride arguments."""
        if self.is_cuda:
            return len(self.inputs) + len(self.outputs)
        return len(translate.get_buffer_names(self.source))


def export_records(function: Callable[..., Any], arrays: Sequence[mx.array]) -> list[ExportRecord]:
    """Trace `function`. Without a GPU, MLX builds custom kernels only during an export."""
    records: list[ExportRecord] = []
    mx.export_function(records.append, function, *arrays)
    return records


def parse_kernel_record(record: ExportRecord) -> LaunchRecord:
    """Read a `CustomKernel` record."""
    name, source, *rest = record["arguments"]
    # The arguments before the dimensions vary by MLX version; the shape flags follow them.
    flags_index = next(index for index, value in enumerate(rest) if isinstance(value, list))
    return LaunchRecord(
        name=name,
        source=source,
        grid=tuple(rest[flags_index - 6 : flags_index - 3]),
        threadgroup=tuple(rest[flags_index - 3 : flags_index]),
        inputs=tuple(ArraySpec(tuple(shape), dtype) for _, shape, dtype in record["inputs"]),
        outputs=tuple(ArraySpec(tuple(shape), dtype) for _, shape, dtype in record["outputs"]),
        row_contiguous=rest[flags_index + 1],
        safe_math=rest[-1] == 0,
    )


def describe_metal_launch(
    kernel: Callable[..., Any], inputs: Sequence[mx.array], options: ExportRecord
) -> LaunchRecord:
    """Return the launch that MLX would submit to Metal for this call."""
    # Export needs an argument. Placeholders isolate this trace from an enclosing one.
    placeholders = [mx.zeros(()), *(mx.zeros(array.shape, array.dtype) for array in inputs)]
    records = export_records(
        lambda _, *arrays: kernel(inputs=list(arrays), **options), placeholders
    )
    return parse_kernel_record(
        next(record for record in records if record.get("name") == "CustomKernel")
    )


def describe_cuda_launch(source: str, options: ExportRecord) -> LaunchRecord:
    """Return the launch that `mx.fast.precompiled_cuda_kernel(**options)` would submit."""
    block = tuple(map(min, options["threadgroup"], options["grid"]))
    # MLX rounds the grid up to whole blocks.
    sizes = zip(options["grid"], options["threadgroup"], block, strict=True)
    outputs = zip(options["output_shapes"], options["output_dtypes"], strict=True)
    return LaunchRecord(
        name=options["name"],
        source=source,
        grid=tuple(-(-threads // requested) * size for threads, requested, size in sizes),
        threadgroup=block,
        inputs=tuple(ArraySpec(array.shape, array.dtype) for array in options["inputs"]),
        outputs=tuple(ArraySpec(tuple(shape), dtype) for shape, dtype in outputs),
        row_contiguous=options["ensure_row_contiguous"],
        safe_math=True,
        is_cuda=True,
    )

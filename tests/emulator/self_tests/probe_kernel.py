"""Launches a small Metal kernel for the emulator's self-tests."""

from typing import Any

import mlx.core as mx
import pytest

from tests import emulator

requires_emulator = pytest.mark.skipif(emulator.HAS_METAL, reason="a real GPU does not report this")


def launch_probe(
    body: str,
    x: mx.array | None = None,
    *,
    header: str = "",
    dtype: mx.Dtype = mx.float32,
    size: int | None = None,
    **options: Any,
) -> mx.array:
    """Run `body`, which sees the input `x`, the output `out` and the thread index `i`."""
    x = mx.arange(64, dtype=mx.float32) if x is None else x
    size = x.size if size is None else size
    with emulator.install_hooks():
        kernel = mx.fast.metal_kernel(
            name="probe",
            input_names=["x"],
            output_names=["out"],
            source=f"uint i = thread_position_in_grid.x;\n{body}",
            header=f"{header}\n",
        )
        options = {"grid": (size, 1, 1), "threadgroup": (64, 1, 1)} | options
        return kernel(inputs=[x], output_shapes=[(size,)], output_dtypes=[dtype], **options)[0]

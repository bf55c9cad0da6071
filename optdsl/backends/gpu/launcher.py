"""The operations that a launch plan needs from the array library that owns the GPU's memory."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.gpu.dialects import GpuDialect, KernelSource
from optdsl.ir.types import DType


class Launcher(Protocol):
    @property
    def dialect(self) -> GpuDialect: ...

    @property
    def library(self) -> str:
        """The name of the array library, which selects the Python dialect of extern calls."""

    def launch_kernel(
        self,
        source: KernelSource,
        warp_count: int,
        inputs: Sequence[Array],
        shapes: Sequence[tuple[int, ...]],
        dtypes: Sequence[DType],
    ) -> list[Array]:
        """Queue a launch, and return its new outputs of `shapes` and `dtypes`."""

    def upload_array(self, array: np.ndarray) -> Array:
        """Copy `array` to the device, without waiting for queued work."""

    def download_array(self, array: Array) -> np.ndarray: ...

    def start_evaluation(self, arrays: Sequence[Array]) -> None:
        """Submit the work that produces `arrays`, if the library is lazy."""

    def create_placeholder(self, dtype: DType) -> Array:
        """Return an array for a kernel's unused slots."""

    def convert_scalar(self, value: Array | float) -> Array:
        """Return a float32 array with one element."""

    def view_range(self, array: Array, offset: int, shape: tuple[int, ...]) -> Array:
        """Return the elements of `array` from the row-major index `offset`, in `shape`."""

    def concatenate_arrays(self, arrays: Sequence[Array]) -> Array: ...

    def convert_results(
        self,
        results: Sequence[Array],
        shapes: Sequence[tuple[int, ...]],
        dtype: DType,
        is_decomposition: bool,
    ) -> list[Array]:
        """Return the results of an extern call as kernel inputs of `shapes` and `dtype`."""

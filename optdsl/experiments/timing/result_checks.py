"""Checks that two candidates computed the same result, on a sample of their arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optdsl.ir.types import DType

type Sample = Sequence[np.ndarray]

_SAMPLE_TENSOR_COUNT, _SAMPLE_ELEMENT_COUNT = 8, 8192
# A rule that takes a sign may step in either direction where the argument is almost zero.
_MAX_OUTLIER_FRACTION = 0.02
# bfloat16 has 8 significant bits. Each of two steps may round a weight twice, and the two
# candidates may round in opposite directions.
_ROUNDING_TOLERANCES = {DType.FLOAT32: 6 * 2.0**-23, DType.BFLOAT16: 3 * 2.0**-7}
# These are relative to the size of the update. Adjacent 4-bit levels often differ by a factor of 2.
_FLOAT32_TOLERANCE, _LOW_PRECISION_TOLERANCE, _4_BIT_TOLERANCE = 0.005, 0.1, 0.5
_MIN_MOMENT_SAMPLE_SIZE = 30


class ResultChecker(ABC):
    def sample_elements(
        self, arrays: Sequence[Any], export_array: Callable[[Any], np.ndarray]
    ) -> list[np.ndarray]:
        """Copy evenly spaced elements of several of `arrays` to float32 NumPy arrays."""
        tensor_stride = len(arrays) // _SAMPLE_TENSOR_COUNT | 1
        vectors = [array.reshape(-1) for array in arrays[::tensor_stride]]
        return [
            np.array(export_array(vector[:: len(vector) // _SAMPLE_ELEMENT_COUNT | 1]))
            for vector in vectors
        ]

    @abstractmethod
    def find_mismatch(self, actual: Sample, expected: Sample) -> str | None:
        """Describe how `actual` differs from `expected`, or return None if they match."""


@dataclass(frozen=True)
class UpdateChecker(ResultChecker):
    """Compares the change in the weights, because an update is small relative to the weights."""

    initial_values: Sequence[np.ndarray]
    dtype: DType
    low_precision: bool = False
    """Whether either side computes in bfloat16, has low-precision state or a very long sum."""
    has_4_bit_state: bool = False
    export_initial: Callable[[Any], np.ndarray] = lambda array: array.astype(np.float32)

    def find_mismatch(self, actual: Sample, expected: Sample) -> str | None:
        is_low_precision = self.low_precision or self.dtype is DType.BFLOAT16
        relative_tolerance = _LOW_PRECISION_TOLERANCE if is_low_precision else _FLOAT32_TOLERANCE
        if self.has_4_bit_state:
            relative_tolerance = _4_BIT_TOLERANCE
        initial_sample = self.sample_elements(self.initial_values, self.export_initial)
        for initial, actual_values, expected_values in zip(
            initial_sample, actual, expected, strict=True
        ):
            rms_change = math.sqrt(np.mean(np.square(expected_values - initial, dtype=np.float64)))
            rounding_error = _ROUNDING_TOLERANCES[self.dtype] * np.abs(initial)
            tolerance = relative_tolerance * rms_change + rounding_error
            is_close = np.isclose(actual_values, expected_values, 0, tolerance, equal_nan=True)
            outlier_count = np.count_nonzero(~is_close)
            if outlier_count > _MAX_OUTLIER_FRACTION * initial.size + (initial.size > 4):
                return (
                    f"the update of {outlier_count / initial.size:.0%} of a tensor's weights"
                    f" differs by more than {relative_tolerance:.1%}"
                )
        return None


class NullChecker(ResultChecker):
    """Accepts results that depend on rounding, such as the eigenvectors of a singular matrix."""

    def find_mismatch(self, actual: Sample, expected: Sample) -> str | None:
        return None


class MomentChecker(ResultChecker):
    """Compares the mean and the mean square, because libraries sample different random numbers."""

    def find_mismatch(self, actual: Sample, expected: Sample) -> str | None:
        for actual_values, expected_values in zip(actual, expected, strict=True):
            if expected_values.size < _MIN_MOMENT_SAMPLE_SIZE:
                continue
            for power, moment_name in ((1, "mean"), (2, "mean square")):
                actual_powers = actual_values.astype(np.float64) ** power
                expected_powers = expected_values.astype(np.float64) ** power
                variance = expected_powers.var() + actual_powers.var()
                standard_error = math.sqrt(variance / expected_powers.size)
                tolerance = 6 * standard_error + 0.02 * np.abs(expected_powers).mean()
                actual_moment, expected_moment = actual_powers.mean(), expected_powers.mean()
                if not abs(expected_moment - actual_moment) <= tolerance:
                    return (
                        f"a tensor's {moment_name} is {actual_moment:.3g};"
                        f" expected {expected_moment:.3g}"
                    )
        return None

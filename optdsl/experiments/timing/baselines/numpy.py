"""NumPy's `Generator` as a candidate for initializers."""

from typing import Any

import numpy as np

from optdsl.api.initializer import Initializer
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.experiments.timing.harness import Candidate, SkipCandidate
from optdsl.experiments.timing.samplers import Samplers, bind_samplers, build_sampling_candidate
from optdsl.experiments.timing.workloads import Shape, Workload


def build_initializer_candidate(initializer: Initializer, workload: Workload) -> Candidate:
    generator, dtype = np.random.default_rng(), NUMPY.get_dtype(workload.dtype)

    def rescale_values(values: Any, offset: float, scale: float) -> np.ndarray:
        if scale != 1:
            values *= scale
        if offset:
            values += offset
        return np.asarray(values, dtype)

    def sample_normal(shape: Shape, mean: float, std: float) -> np.ndarray:
        return rescale_values(generator.standard_normal(shape, np.float32), mean, std)

    def sample_uniform(shape: Shape, low: float, high: float) -> np.ndarray:
        return rescale_values(generator.random(shape, np.float32), low, high - low)

    def sample_truncated(
        shape: Shape, mean: float, std: float, low: float, high: float
    ) -> np.ndarray:
        values = sample_normal(shape, mean, std).reshape(-1)
        rejected = np.flatnonzero((values < low) | (values > high))
        while rejected.size:
            if rejected.size > max(100, 0.9 * values.size):
                raise SkipCandidate(f"under 10% of its samples lie in [{low:g}, {high:g}]")
            values[rejected] = resampled = sample_normal(rejected.shape, mean, std)
            rejected = rejected[(resampled < low) | (resampled > high)]
        return values.reshape(shape)

    samplers: Samplers = {
        "normal": sample_normal,
        "uniform": sample_uniform,
        "truncated": sample_truncated,
        "constant": lambda shape, value: np.full(shape, value, dtype),
        "identity": lambda shape, gain: rescale_values(np.eye(*shape, dtype=dtype), 0, gain),
    }
    sample_arrays = bind_samplers(samplers, initializer, workload.shapes, workload.shapes)
    return build_sampling_candidate(sample_arrays, "numpy")

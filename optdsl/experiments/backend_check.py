"""Compare a backend's results with those of the NumPy reference backend."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from optdsl.api.rules import Rules, load
from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import ArrayLibrary
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.types import DType

REFERENCE_BACKEND = "numpy"

# Neither size is a multiple of the vector width or the threadgroup size, and "large" is split
# across threads.
_SHAPES = {"large": (301, 131), "small": (7, 5)}
_STEP_COUNT = 3


@dataclass(frozen=True)
class BackendCheck:
    topic: str
    rule_name: str
    """An optimizer in backend_check.opt."""
    dtype: DType = DType.FLOAT32
    tolerance: float = 1e-4


BACKEND_CHECKS = (
    BackendCheck("elementwise", "elementwise"),
    BackendCheck("reductions", "reductions"),
    BackendCheck("branches", "branches"),
    BackendCheck("random numbers", "random_numbers"),
    BackendCheck("matrices", "matrices"),
    BackendCheck("evaluations", "evaluations"),
    # A one-ulp difference in float32 can change the direction of each step's bfloat16 rounding.
    BackendCheck("bfloat16", "elementwise", DType.BFLOAT16, _STEP_COUNT * 2**-7),
)


def find_backend_failures(backend: str, array_library: ArrayLibrary) -> list[str]:
    """Run every check and return a message for each one that fails.

    Raises `UnavailableError` if `backend` cannot run here, unless an earlier check has failed.
    """
    failures: list[str] = []
    for check in BACKEND_CHECKS:
        try:
            max_error = compute_max_error(check, backend, array_library)
        except UnavailableError:
            if not failures:
                raise
        # MLX raises RuntimeError for a kernel that does not compile.
        except RuntimeError as error:
            failures.append(f"{check.topic} failed: {error}")
        else:
            # Negated, so that NaN fails.
            if not max_error <= check.tolerance:
                failures.append(f"{check.topic} is off by {max_error:.2g}")
    return failures


def compute_max_error(check: BackendCheck, backend: str, array_library: ArrayLibrary) -> float:
    """Return the largest error: absolute for magnitudes up to 1, relative above."""
    actual = _compute_weights(check, backend, array_library)
    expected = _compute_reference_weights(check)
    with np.errstate(all="ignore"):
        return float(np.max(np.abs(actual - expected) / np.maximum(np.abs(expected), 1)))


@functools.cache
def _load_rules() -> Rules:
    return load(Path(__file__).with_suffix(".opt"))


@functools.cache
def _compute_reference_weights(check: BackendCheck) -> np.ndarray:
    return _compute_weights(check, REFERENCE_BACKEND, "numpy")


def _compute_weights(check: BackendCheck, backend: str, array_library: ArrayLibrary) -> np.ndarray:
    adapter, rng = load_adapter(array_library), np.random.default_rng(0)
    dtype = NUMPY.get_dtype(check.dtype)
    params, *gradients = (
        {
            name: adapter.convert_array(rng.normal(size=shape).astype(dtype))
            for name, shape in _SHAPES.items()
        }
        for _ in range(1 + _STEP_COUNT)
    )
    optimizer = _load_rules()[check.rule_name](backend=backend, seed=0)
    for grads in gradients:
        optimizer.update(params, grads, closure=lambda: (0.5, dict(params)))
    return np.concatenate(
        [NUMPY.convert_array(param).astype(np.float64).ravel() for param in params.values()]
    )

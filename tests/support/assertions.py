"""Assertions and reference formulas shared by the test suites."""

import contextlib
import cProfile
import pstats

import numpy as np
import pytest
from mlx.utils import tree_flatten

import optdsl
from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY

_MAX_CALL_COUNT = 10**7


def make_float32(*values):
    return np.array(values, np.float32)


def assert_allclose(actual, expected, rtol=1e-5, atol=1e-7):
    actual = NUMPY.convert_array(actual) if get_adapter(actual) else np.asarray(actual)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=rtol, atol=atol)


def snapshot_bytes(tree):
    """Return a value that compares the names, shapes, dtypes and bytes of a tree's arrays."""
    leaves = {
        name: NUMPY.convert_array(array) for name, array in tree_flatten(tree) if get_adapter(array)
    }
    return {name: (array.shape, array.dtype, array.tobytes()) for name, array in leaves.items()}


@contextlib.contextmanager
def assert_rejected(pattern, optimizer=None, *trees):
    """Expect an `optdsl.Error` matching `pattern`, and no change to `optimizer` or `trees`."""

    def take_snapshot():
        return optimizer and (repr(optimizer), snapshot_bytes([optimizer.state_dict(), *trees]))

    before = take_snapshot()
    with pytest.raises(optdsl.Error, match=pattern):
        yield
    assert take_snapshot() == before


def run_reference_adamw(param, grads, lr=1e-3, weight_decay=0.01):
    """Run Loshchilov and Hutter's algorithm 2 in float64, with the default betas and eps."""
    param, m, v = np.asarray(param, np.float64), 0.0, 0.0
    for t, grad in enumerate((np.asarray(g, np.float64) for g in grads), 1):
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        param = param - lr * (direction + weight_decay * param)
    return param


@contextlib.contextmanager
def assert_call_count_below_limit():
    """Limit the block to about two seconds of calls. A count, unlike a time, is deterministic."""
    with cProfile.Profile() as profile:
        yield
    assert pstats.Stats(profile).total_calls < _MAX_CALL_COUNT

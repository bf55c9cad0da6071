"""Chooses the step count that keys stochastic rounding, for callers that keep no state.

A `Parameters` object may be created for each call, and a compiled function runs no Python. With the
same count at every call, the same elements would always be rounded down.
"""

import itertools
from collections.abc import Sequence

from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.backends.registry import load_call_counter
from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.engine import Engine
from optdsl.runtime.state.tree import SCALARS, OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree

# Smaller counts are exact in float32.
_COUNT_MODULUS = 2**23
# The fast path and compiled functions count up from a value, so consecutive values are far apart.
# The stride is odd, and about the modulus divided by the golden ratio.
_start_counts = itertools.count(step=5_184_445)


def reseed_rounding(engine: Engine, flattened: FlattenedTree, state: OptimizerState) -> None:
    """Set the step counters of `state` to a new value, if the step stores a 16-bit parameter."""
    if not any(array.size and array.itemsize == 2 for array in flattened.parameters):
        return
    adapter, arrays = flattened.adapter, flattened.parameters + flattened.gradients
    count = next(_start_counts) % _COUNT_MODULUS
    if adapter.is_traced(arrays):
        count = (count + _trace_call_count(arrays, adapter)) % _COUNT_MODULUS
    engine.allocate_state(engine.specialize_tree(flattened, state).parameters, state, adapter)
    scalars, xp = state.tree[SCALARS], adapter.module
    scalars[STEP_LABEL] = xp.full(scalars[STEP_LABEL].shape, count).astype(xp.int32)


def _trace_call_count(arrays: Sequence[Array], adapter: ArrayAdapter) -> Array:
    """Return a uint32 scalar that differs between the calls of the function being traced."""
    is_compiling = adapter.get_trace_kind().is_compile
    if is_compiling and (add_call_counter := load_call_counter()):
        return add_call_counter(arrays)
    mx = adapter.module
    return sum(mx.stop_gradient(x).reshape(-1).view(mx.uint8).sum() for x in arrays)

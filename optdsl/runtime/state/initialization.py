"""Reads from the step counters whether a state has received its initial values."""

from collections.abc import Sequence

from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.state.tree import SCALARS, OptimizerState, escape_name


def is_initialized(state: OptimizerState, names: Sequence[str]) -> bool:
    """Return whether every call has run for the parameters `names`, or for all with a state."""
    slots = state.get_slots()
    keys = list(map(escape_name, names)) or list(slots)
    if not keys or not all(key in slots for key in keys):
        return False
    counters = (
        vector.tolist()
        for label, vector in state.tree[SCALARS].items()
        if label.rpartition("/")[2] == STEP_LABEL
    )
    return all(counts[slots[key]] > 0 for counts in counters for key in keys)

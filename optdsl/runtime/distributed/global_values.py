"""Gives every rank the global states, including a rank whose parameters do not update them."""

from collections.abc import Mapping, Sequence

import numpy as np

from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.runtime.distributed.collectives import Communicator
from optdsl.runtime.model_wide.global_states import find_writers
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.state.replicas import GLOBALS, locate_replica, write_global_values
from optdsl.runtime.state.tree import OptimizerState


def add_initial_values(
    values: Mapping[str, Array], parameters: Sequence[SpecializedParameter], adapter: ArrayAdapter
) -> dict[str, Array]:
    """Return `values`, and the initial value of each other global state of `parameters`."""
    results = {label: adapter.convert_array(value) for label, value in values.items()}
    for label, (writer, *_) in find_writers(parameters).items():
        if label not in results:
            spec = next(spec for spec in writer.list_state_specs() if spec.label == label)
            dtype = adapter.get_dtype(spec.dtype.array_dtype)
            results[label] = adapter.module.full(spec.shape or (), spec.initial_value, dtype)
    return results


class GlobalValueExchange:
    """Copies the global states that a step has updated to `GLOBALS`, on every rank."""

    def __init__(
        self,
        communicator: Communicator,
        parameters: Sequence[SpecializedParameter],
        ranks: Mapping[str, int],
    ) -> None:
        self._communicator = communicator
        self._writer_keys = {
            label: {ranks[writer.key]: writer.key for writer in writers}
            for label, writers in sorted(find_writers(parameters).items())
        }
        """For each label, the key of a parameter that updates it on each rank that has one."""

    def share_values(self, state: OptimizerState) -> None:
        if not self._writer_keys or not (adapter := state.adapter):
            return
        layout, values, received = state.layout, state.tree[GLOBALS], {}
        for label, keys in self._writer_keys.items():
            if key := keys.get(self._communicator.rank):
                values[label] = locate_replica(layout, key, label).read_value(state.tree, adapter)
            if len(keys) < self._communicator.size:
                received[label] = self._broadcast_value(values[label], min(keys), adapter)
        write_global_values(state.tree, received, adapter)
        if not self._communicator.is_traced:
            # A lazy slice would keep the next step from updating its vector in place.
            adapter.evaluate_arrays([values])

    def _broadcast_value(self, value: Array, source_rank: int, adapter: ArrayAdapter) -> Array:
        communicator = self._communicator
        if communicator.is_traced:
            row = communicator.all_gather(value.reshape(-1))[source_rank]
            return adapter.module.where(communicator.has_failed, value, row.reshape(value.shape))
        local = np.array(value)
        row = communicator.all_gather_floats(local.ravel().tolist())[source_rank]
        return adapter.convert_array(row.astype(local.dtype).reshape(local.shape))

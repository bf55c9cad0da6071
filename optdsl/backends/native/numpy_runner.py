"""The `native` backend's runner for NumPy arrays, which it writes in place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands, ParameterGroup, RecordedStep, RecordedTrees
from optdsl.backends.native.buffer_resolver import BufferResolver
from optdsl.backends.native.fast_path.tree_guard import ArrayInspector, TreeGuard
from optdsl.backends.native.launch_tables import get_row_addresses
from optdsl.backends.native.step import NativeStep
from optdsl.diagnostics.errors import UnavailableError


class NativeNumpyRunner:
    def __init__(self, groups: Sequence[ParameterGroup]) -> None:
        self._step = step = NativeStep(groups)
        self.set_random_keys, self.count_launches = step.set_random_keys, step.count_launches
        self._resolver = BufferResolver(step.tables, step.runtime)
        self._step_scalars = [
            (group_index, index, key)
            for group_index, tables in enumerate(step.tables)
            for index, key in tables.argument_layout.list_step_scalars()
        ]
        self._constants: Sequence[Array] | None = None

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        pairs = zip(self._step.tables, arguments, strict=True)
        return [np.array(tables.argument_layout.list_arguments(values)) for tables, values in pairs]

    def run_update(self, operands: Operands) -> None:
        if operands.process_group is not self._step.process_group:
            self._step.set_process_group(operands.process_group)
        arrays = self._resolver.resolve_addresses(operands)
        self._update_arrays(arrays, operands.constants, operands.step_inputs)

    def _update_arrays(
        self,
        arrays: list[Array],
        constants: Sequence[Array],
        step_inputs: Sequence[Mapping[str, Any]],
        commit: Callable[[], object] = tuple,
    ) -> bool:
        """Update `arrays`, whose addresses are in the tables and which must outlive the run."""
        group_tables = self._step.tables
        if constants is not self._constants:
            self._constants = constants
            for tables, values in zip(group_tables, constants, strict=True):
                tables.arguments[:] = values
        for group_index, index, key in self._step_scalars:
            group_tables[group_index].arguments[index] = step_inputs[group_index][key]
        self._step.run_callbacks(commit)
        return True

    def create_inspector(self, recorded: RecordedTrees) -> ArrayInspector:
        # NumPy changes its ABI only with its major version.
        if not np.__version__.startswith("2."):
            raise UnavailableError(f"the fast path needs NumPy 2, not {np.__version__}")
        return ArrayInspector(self._resolver.library, "od_inspect_numpy", np.ndarray)

    def record_step(self, recorded: RecordedTrees) -> RecordedStep:
        inspector, is_atomic = self.create_inspector(recorded), not self._step.calls_python
        return _InPlaceStep(self._resolver, inspector, recorded, self._update_arrays, is_atomic)


class _InPlaceStep:
    def __init__(
        self,
        resolver: BufferResolver,
        inspector: ArrayInspector,
        recorded: RecordedTrees,
        update_arrays: Callable[..., bool],
        is_atomic: bool,
    ) -> None:
        self._resolver, self.try_run_step, self.is_atomic = resolver, update_arrays, is_atomic
        paths = resolver.flatten_operands(recorded.tensors, recorded.scalars)
        requests = dict(zip(paths, get_row_addresses(resolver.requests).tolist(), strict=True))
        self._guard = TreeGuard(
            resolver.library, resolver.state_address, inspector, recorded, requests
        )

    def find_arrays(self, trees: list[Any], evaluate: Callable[[list[Array]], None]) -> list[Array]:
        arrays = self._guard.find_arrays(trees, evaluate)
        return arrays if arrays and self._resolver.are_disjoint() else []

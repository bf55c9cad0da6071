"""The base of the `numpy` and `mlx` runners, which call one generated module per group."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands, ParameterGroup, ProcessGroup
from optdsl.backends.python.dialects import PythonDialect
from optdsl.backends.python.emitter import GeneratedModule, emit_module
from optdsl.backends.python.function_emitter import GeneratedFunction
from optdsl.backends.python.module import load_module
from optdsl.backends.python.prelude.any_arrays import run_in_lockstep
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.plan import Stage, order_global_reductions

type _Reducer = Callable[[list[Array]], Array]


class ArrayRunner(ABC):
    """Runs generated modules. A subclass defines how its array library represents scalars.

    A group's scalars are vectors in slot order, like the state's, which avoids a permutation.
    """

    name: str
    dialect: PythonDialect
    library: Any

    def __init__(self, groups: Sequence[ParameterGroup]) -> None:
        self._groups = groups
        self._modules = [self.generate_module(group.plan.program) for group in groups]
        self._namespaces = [load_module(module.text) for module in self._modules]
        self._sorted_groups = [_sort_by_slot(group) for group in groups]
        self._slots = [_get_slot_index(group) for group in self._sorted_groups]
        self._vector_indices = list(map(_compute_vector_indices, groups, self._sorted_groups))
        self._static_indices = list(map(_merge_indices_by_shape, groups, self._vector_indices))
        self._random_keys = [
            [self.library.array(key, self.library.uint32) for key in group.random_keys]
            for group in groups
        ]
        self._sites = order_global_reductions(group.plan for group in groups)

    def generate_module(self, program: Program) -> GeneratedModule:
        return emit_module(program, self.dialect)

    @abstractmethod
    def split_scalars(
        self, node: Node, value: Array, indices: list[int], operands: Operands
    ) -> Sequence[Array]:
        """Return the elements of a vector at `indices`, or a scalar `value` once per index."""

    def count_launches(self, group_index: int, stage: Stage) -> Mapping[str, int | None]:
        return {self.name: None}

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        return [
            constant
            for group, module, namespace, values in zip(
                self._sorted_groups, self._modules, self._namespaces, arguments, strict=True
            )
            for constant in _compute_constants(namespace, module.constants, group, values)
        ]

    def run_prologues(self, operands: Operands) -> list[list[Sequence[Array]]]:
        """Run each group's prologue, and store the outputs that depend on no tensor.

        Returns, for each group and each scalar input of `update_parameter`, a value per parameter.
        """
        constants, scalar_columns = iter(operands.constants), []
        for index, module in enumerate(self._modules):
            slots, prologue = self._slots[index], module.prologue
            values = {node: next(constants) for node in module.constants.exports}
            values |= _load_scalars(prologue.inputs, operands, index, slots, self.library)
            run_prologue = self._namespaces[index][prologue.name]
            results = run_prologue(*(values[node] for node in prologue.inputs))
            values |= zip(prologue.exports, results, strict=False)
            output_values = results[len(prologue.exports) :]
            for output, value in zip(prologue.outputs, output_values, strict=True):
                _store_scalars(operands.scalars, output.target, slots, value, self.library)
            scalar_columns.append(
                [
                    self.split_scalars(node, values[node], self._get_indices(node, index), operands)
                    for node in module.update.inputs
                    if not node.is_tensor
                ]
            )
        return scalar_columns

    def _get_indices(self, scalar: Node, group_index: int) -> list[int]:
        is_static = scalar.binding_time <= BindingTime.ATTRIBUTE
        return (self._static_indices if is_static else self._vector_indices)[group_index]

    def run_tensor_updates(
        self,
        tensors: list[dict[str, list[Array]]],
        scalar_columns: list[list[Sequence[Array]]],
        process_group: ProcessGroup | None = None,
    ) -> list[list[tuple[Array, ...]]]:
        """Return each group's results for each parameter, given the result of `run_prologues`."""
        results, shared = [], dict[Any, Any]()
        for index, (group, module) in enumerate(zip(self._groups, self._modules, strict=True)):
            update = module.update
            implicit: dict[str, Iterable[Any]] = {
                "shape": group.shapes,
                "random_key": self._random_keys[index],
                "shared": [shared] * group.row_count,
            }
            columns = [implicit[name] for name in update.implicit_parameters]
            columns += [tensors[index][node.key] for node in update.inputs if node.is_tensor]
            update_parameter = self._namespaces[index][update.name]
            # The names supply the row count if the function has no parameters.
            rows = zip(group.names, *columns, *scalar_columns[index], strict=True)
            results.append([update_parameter(*row[1:]) for row in rows])
        # With global reductions, `update_parameter` returns a generator that has yet to run.
        pending = [rows for rows, m in zip(results, self._modules, strict=True) if m.sites]
        if pending:
            generators = [generator for rows in pending for generator in rows]
            completed = iter(run_in_lockstep(generators, self._build_reducers(process_group)))
            for group_results in pending:
                group_results[:] = [next(completed) for _ in group_results]
        return results

    def store_results(self, operands: Operands, results: list[list[tuple[Array, ...]]]) -> None:
        library = self.library
        for index, (module, rows) in enumerate(zip(self._modules, results, strict=True)):
            for output, column in zip(module.update.outputs, zip(*rows, strict=True), strict=True):
                target = output.target
                if target.is_tensor:
                    operands.tensors[index][target.key] = list(column)
                else:
                    elements = dict(zip(self._vector_indices[index], column, strict=True))
                    vector = library.stack([library.array(elements[i]) for i in range(len(column))])
                    _store_scalars(operands.scalars, target, self._slots[index], vector, library)

    def _build_reducers(self, process_group: ProcessGroup | None) -> dict[str, _Reducer]:
        """Return the function of each global reduction, in execution order."""
        local_reducers = {
            site: reducer
            for namespace in self._namespaces
            for site, reducer in namespace.get("GLOBAL_REDUCERS", {}).items()
        }
        if process_group is None:
            return {site: local_reducers[site] for site in self._sites}

        def reduce_across_ranks(site: str, contributions: list[Array]) -> Array:
            return process_group.all_reduce(site, local_reducers[site](contributions))

        return {
            site: partial(reduce_across_ranks, site)
            for site in process_group.sites
            if site in local_reducers
        }


def _sort_by_slot(group: ParameterGroup) -> ParameterGroup:
    return group.select_rows(sorted(range(group.row_count), key=group.slots.__getitem__))


def _get_slot_index(group: ParameterGroup) -> slice | list[int]:
    """Return the index of the group's entries in a vector, as a slice if they are consecutive."""
    span = range(group.slots[0], group.slots[0] + group.row_count)
    return slice(span.start, span.stop) if group.slots == tuple(span) else list(group.slots)


def _compute_vector_indices(group: ParameterGroup, sorted_group: ParameterGroup) -> list[int]:
    """Return the row in `sorted_group` of each parameter of `group`."""
    sorted_rows = {index: row for row, index in enumerate(sorted_group.indices)}
    return [sorted_rows[index] for index in group.indices]


def _merge_indices_by_shape(group: ParameterGroup, vector_indices: list[int]) -> list[int]:
    """Give parameters of equal shape and layer one index: their static scalars are equal."""
    first_indices: dict[object, int] = {}
    return list(map(first_indices.setdefault, group.list_static_keys(), vector_indices))


def _compute_constants(
    namespace: Mapping[str, Any],
    function: GeneratedFunction,
    group: ParameterGroup,
    arguments: Mapping[str, float],
) -> tuple[Array, ...]:
    uses_shape = bool(function.implicit_parameters)
    shapes = [np.array(group.get_view_shapes(), np.float64).T] if uses_shape else []
    inputs = (
        np.array([values[node.key] for values in group.layer_values], np.float64)
        if node.op is Op.LAYER
        else arguments[node.label]
        for node in function.inputs
    )
    constants: tuple[Array, ...] = namespace[function.name](*shapes, *inputs)
    return constants


def _load_scalars(
    nodes: Iterable[Node],
    operands: Operands,
    group_index: int,
    slots: slice | list[int],
    library: Any,
) -> dict[Node, Array]:
    """Return the values of the scalar leaves in `nodes` that change between steps."""
    values = {}
    for node in nodes:
        if node.op in (Op.STATE, Op.COUNT):
            vector = operands.scalars[node.key]
            has_all_slots = slots == slice(0, len(vector))
            values[node] = vector if has_all_slots else vector[_convert_index(slots, library)]
        elif node.op in (Op.SCHEDULED, Op.INPUT):
            values[node] = operands.step_inputs[group_index][node.key]
    return values


def _store_scalars(
    scalars: dict[str, Array], leaf: Node, slots: slice | list[int], value: Array, library: Any
) -> None:
    if leaf.op is Op.RESULT:
        scalars[leaf.key] = value
        return
    vector = scalars[leaf.key]
    has_all_slots = slots == slice(0, len(vector))
    if has_all_slots and (value.shape, value.dtype) == (vector.shape, vector.dtype):
        scalars[leaf.key] = value
    else:
        scalars[leaf.key] = library.array(vector)
        scalars[leaf.key][_convert_index(slots, library)] = value


def _convert_index(slots: slice | list[int], library: Any) -> Any:
    return slots if isinstance(slots, slice) else library.array(slots)

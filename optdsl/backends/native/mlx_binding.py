"""Maps the operands of a step to the inputs and outputs of the MLX primitive."""

import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from optdsl.backends.base import ProcessGroup
from optdsl.backends.native.launch_tables import LaunchTables, OperandUse, get_row_addresses
from optdsl.backends.native.primitive import PrimitiveProgram, PrimitiveSpec, load_primitive
from optdsl.backends.native.step import NativeStep
from optdsl.backends.native.thread_pool import TaskBatchSequence
from optdsl.backends.segments import GroupSubset
from optdsl.ir.ops import Op


class _Operand(NamedTuple):
    """One array: a parameter's tensor, a pack's state, or a vector of scalar states."""

    use: OperandUse
    byte_count: int
    group_index: int | None
    """None for a vector."""
    key: str
    rows: Sequence[int]
    targets: Sequence[tuple[int, int]]
    """Each byte offset in the array, with the address of the table entry that points to it."""
    leaf_index: int = 0
    example: mx.array | None = None
    """Has the shape and dtype of an OUTPUT operand."""


class MlxBinding:
    """One node of MLX's graph. Its inputs are the operands, the constants and the step scalars."""

    def __init__(self, subsets: Sequence[GroupSubset], argument_offsets: Sequence[int]) -> None:
        """`argument_offsets` locates each group's arguments in the runner's array of constants."""
        self._subsets, self._argument_offsets = subsets, argument_offsets
        self.step = NativeStep([subset.group for subset in subsets])
        pairs = list(zip(subsets, self.step.tables, strict=True))
        # MLX computes inputs in their order, which must be the model's for it to free activations.
        tensors = [operand for pair in pairs for operand in _list_tensor_operands(*pair)]
        tensors.sort(key=operator.attrgetter("leaf_index"))
        self._output_only = [operand for operand in tensors if operand.use is OperandUse.OUTPUT]
        self.inputs = [operand for operand in tensors if operand.use is not OperandUse.OUTPUT]
        self.inputs += _list_vector_operands(self.step.tables)
        self.updated_indices = [
            index for index, operand in enumerate(self.inputs) if operand.use is OperandUse.UPDATED
        ]
        self.outputs = [self.inputs[index] for index in self.updated_indices] + self._output_only
        self.output_bytes = sum(operand.byte_count for operand in self.outputs)
        self._step_scalars = [
            (subset.group_index, key, tables.arguments[index:].ctypes.data)
            for subset, tables in pairs
            for index, key in tables.argument_layout.list_step_scalars()
        ]
        self._program: PrimitiveProgram | None = None

    def list_scalars(
        self, constants: Sequence[Any], step_inputs: Sequence[Mapping[str, Any]]
    ) -> list[Any]:
        """Return the inputs that follow the operands."""
        step_scalars = [
            _convert_scalar(step_inputs[group_index][key])
            for group_index, key, _ in self._step_scalars
        ]
        return [*constants, *step_scalars]

    def get_program(
        self, inputs: list[mx.array], process_group: ProcessGroup | None = None
    ) -> PrimitiveProgram:
        """Return the program, which takes the shapes and dtypes of the first call's `inputs`."""
        if self._program is None:
            if process_group:
                self.step.set_process_group(process_group)
            examples = [
                *inputs,
                *(operand.example for operand in self._output_only if operand.example is not None),
            ]
            self._program = PrimitiveProgram(
                load_primitive(), self._build_spec(inputs), examples, self.step
            )
        return self._program

    def _build_spec(self, inputs: list[mx.array]) -> PrimitiveSpec:
        constants_index = len(self.inputs)
        # A vector has a slot for every parameter of the model, so only the array has its size.
        operands = [
            (operand.use, array.nbytes if operand.group_index is None else operand.byte_count)
            for operand, array in zip(self.inputs, inputs, strict=False)
        ]
        operands += [(OperandUse.SCALARS, 0)] * (len(inputs) - constants_index)
        operands += [(OperandUse.OUTPUT, operand.byte_count) for operand in self._output_only]
        indexed_operands = [*enumerate(self.inputs), *enumerate(self._output_only, len(inputs))]
        pointers = [
            (index, *target) for index, operand in indexed_operands for target in operand.targets
        ]
        scalars = [
            (
                constants_index,
                self._argument_offsets[subset.group_index],
                len(tables.arguments),
                tables.arguments.ctypes.data,
            )
            for subset, tables in zip(self._subsets, self.step.tables, strict=True)
        ]
        for index, (_, _, target) in enumerate(self._step_scalars, constants_index + 1):
            scalars.append((index, 0, 1, target))
        keys = [operand.key for operand in self.inputs]
        match self.step.callbacks:
            case [TaskBatchSequence() as batches]:
                return PrimitiveSpec(operands, pointers, scalars, batches, input_keys=keys)
        runs_on_caller = bool(self.step.process_group)
        return PrimitiveSpec(
            operands, pointers, scalars, self.step.run_callbacks, runs_on_caller, keys
        )


def select_operands[T](
    operands: Sequence[_Operand], tensors: Sequence[Mapping[str, list[T]]], vectors: Mapping[str, T]
) -> list[T]:
    """Return the array, or the path, of each operand."""
    return [
        vectors[operand.key]
        if operand.group_index is None
        else tensors[operand.group_index][operand.key][operand.rows[0]]
        for operand in operands
    ]


def _list_tensor_operands(subset: GroupSubset, tables: LaunchTables) -> list[_Operand]:
    group, packs = subset.group, subset.group.packs
    single_rows = [(row,) for row in range(group.row_count)]
    packed_rows = {row for pack in packs for row in pack}
    state_rows = [*packs, *(rows for rows in single_rows if rows[0] not in packed_rows)]
    operands = []
    for buffer, use in tables.list_operands():
        sizes = tables.count_bytes(buffer)
        targets = get_row_addresses(tables.get_pointer_column(buffer.key)).tolist()
        dtype = getattr(mx, buffer.dtype.array_dtype)
        for rows in state_rows if buffer.key.startswith(f"{Op.STATE}:") else single_rows:
            *offsets, byte_count = accumulate((sizes[row] for row in rows), initial=0)
            operands.append(
                _Operand(
                    use,
                    byte_count,
                    subset.group_index,
                    buffer.key,
                    [subset.rows[row] for row in rows],
                    [(offset, targets[row]) for offset, row in zip(offsets, rows, strict=True)],
                    group.indices[rows[0]],
                    mx.zeros(group.shapes[rows[0]], dtype, stream=mx.cpu)
                    if use is OperandUse.OUTPUT
                    else None,
                )
            )
    return operands


def _list_vector_operands(group_tables: Sequence[LaunchTables]) -> list[_Operand]:
    targets: dict[str, list[tuple[int, int]]] = {}
    for tables in group_tables:
        for key in tables.argument_layout.vector_keys:
            addresses = get_row_addresses(tables.get_pointer_column(key)).tolist()
            targets.setdefault(key, []).extend((0, address) for address in addresses)
    return [
        _Operand(OperandUse.UPDATED, 0, None, key, (), pointers)
        for key, pointers in targets.items()
    ]


def _convert_scalar(value: Any) -> mx.array:
    if not isinstance(value, mx.array):
        return mx.array(value, mx.float64)
    return value if value.dtype == mx.float32 else value.astype(mx.float64, stream=mx.cpu)

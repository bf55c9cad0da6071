"""Writes the addresses of a step's NumPy arrays into the launch tables.

The C side is prelude/buffer_resolver.c.
"""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.base import Operands
from optdsl.backends.native.launch_tables import LaunchTables, OperandUse, get_row_addresses
from optdsl.backends.native.toolchain import bind_with_gil, get_python_functions
from optdsl.diagnostics.errors import Error

# The fields of the C struct `BufferRequest`.
_BYTES, _USE, _TARGET, _OVERLAPS = range(4)
_PYTHON_API = (
    "PyList_GetItem",
    "PyObject_GetBuffer",
    "PyBuffer_IsContiguous",
    "PyBuffer_Release",
    "PyObject_Size",
    "PyList_Append",
    "PyDict_Next",
    "PyObject_RichCompareBool",
)


class _ResolverState(ctypes.Structure):
    _fields_ = (
        ("python", ctypes.c_int64 * len(_PYTHON_API)),
        ("requests", ctypes.c_int64),
        ("updated_ranges", ctypes.c_int64),
        ("request_count", ctypes.c_int64),
        ("updated_count", ctypes.c_int64),
        ("moved_uses", ctypes.c_int64),
    )


def create_resolver_state() -> _ResolverState:
    """Return a state that has the functions of Python's C API, and no requests."""
    return _ResolverState(tuple(get_python_functions(*_PYTHON_API)))


def create_size_error(key: str, actual_bytes: int, expected_bytes: int) -> Error:
    return Error(
        "an array of the optimizer's state was replaced by one of another size:"
        f" `{key}` has {actual_bytes} bytes; expected {expected_bytes}"
    )


class BufferResolver:
    """Finds the address of each operand, and copies those that a kernel cannot use directly."""

    def __init__(self, group_tables: Sequence[LaunchTables], library: ctypes.CDLL) -> None:
        self._group_tables, self.library = group_tables, library
        self._resolve_from = bind_with_gil(
            library, "od_resolve_addresses", ctypes.c_void_p, ctypes.py_object, ctypes.c_int64
        )
        self._mark_overlaps = bind_with_gil(library, "od_mark_overlaps", ctypes.c_void_p)
        self._columns: list[tuple[int, str]] = []
        self._tensor_paths: list[tuple[int, str, int]] = []
        """The group, key and row of each tensor. The requests for the vectors follow theirs."""
        requests = [
            request for group in range(len(group_tables)) for request in self._add_group(group)
        ]
        keys = (key for tables in group_tables for key in tables.argument_layout.vector_keys)
        self._vector_keys = list(dict.fromkeys(keys))
        self._vector_addresses = np.zeros(len(self._vector_keys), np.int64)
        targets = get_row_addresses(self._vector_addresses).tolist()
        requests += [(0, OperandUse.UPDATED, target, 0) for target in targets]
        self.requests = np.array(requests, np.int64).reshape(-1, 4)
        """A `BufferRequest` row for each array, in the order of `flatten_operands`."""
        self._vector_size = -1
        self._updated_ranges = np.zeros((len(requests), 2), np.int64)
        self._state = create_resolver_state()
        self._state.requests, self._state.request_count = self.requests.ctypes.data, len(requests)
        self._state.updated_ranges = self._updated_ranges.ctypes.data
        self.state_address = ctypes.addressof(self._state)

    def _add_group(self, group: int) -> list[tuple[int, int, int, int]]:
        """Register the tensors of a group, and return their requests."""
        tables, requests = self._group_tables[group], []
        for buffer, use in tables.list_operands():
            self._columns.append((group, buffer.key))
            self._tensor_paths += [(group, buffer.key, row) for row in range(len(tables.shapes))]
            targets = get_row_addresses(tables.get_pointer_column(buffer.key)).tolist()
            sizes = tables.count_bytes(buffer)
            requests += [
                (size, int(use), target, 0) for size, target in zip(sizes, targets, strict=True)
            ]
        return requests

    def flatten_operands[T](
        self, tensors: Sequence[Mapping[str, list[T]]], vectors: Mapping[str, T]
    ) -> list[T]:
        flattened: list[T] = []
        for group, key in self._columns:
            flattened += tensors[group][key]
        return flattened + [vectors[key] for key in self._vector_keys]

    def resolve_addresses(self, operands: Operands) -> list[Array]:
        """Return the arrays whose addresses are in the tables. They must outlive the run."""
        arrays = self.flatten_operands(operands.tensors, operands.scalars)
        vectors = arrays[len(self._tensor_paths) :]
        if vectors and vectors[0].size != self._vector_size:
            self._vector_size = vectors[0].size
            self.requests[len(self._tensor_paths) :, _BYTES] = [vector.nbytes for vector in vectors]
        array_count = len(arrays)
        while True:
            index = 0
            while (index := self._resolve_from(self.state_address, arrays, index)) < array_count:
                self._substitute_copy(index, arrays, operands)
            if self.are_disjoint():
                return arrays
            for index in np.flatnonzero(self.requests[:, _OVERLAPS]).tolist():
                self._substitute_copy(index, arrays, operands)

    def are_disjoint(self) -> bool:
        """Whether no resolved array overlaps an updated one. If so, this completes the tables.

        A gradient that overlaps a parameter would change while it is read.
        """
        if moved_uses := self._state.moved_uses:
            if self._mark_overlaps(self.state_address):
                return False
            if moved_uses >> OperandUse.UPDATED & 1:
                self._bind_vectors()
            self._state.moved_uses = 0
        return True

    def _bind_vectors(self) -> None:
        addresses = dict(zip(self._vector_keys, self._vector_addresses.tolist(), strict=True))
        for tables in self._group_tables:
            for key in tables.argument_layout.vector_keys:
                tables.get_pointer_column(key)[:] = addresses[key]

    def _substitute_copy(self, index: int, arrays: list[Array], operands: Operands) -> None:
        """Replace an array by a contiguous copy. If the step writes it, the copy is the result."""
        copy = arrays[index] = np.array(arrays[index], order="C")
        vector_index = index - len(self._tensor_paths)
        is_vector = vector_index >= 0
        key = self._vector_keys[vector_index] if is_vector else self._tensor_paths[index][1]
        if copy.nbytes != (expected_bytes := int(self.requests[index, _BYTES])):
            raise create_size_error(key, copy.nbytes, expected_bytes)
        if self.requests[index, _USE] == OperandUse.READ:
            return
        operands.has_foreign_arrays = True
        if is_vector:
            operands.scalars[key] = copy
        else:
            group, _, row = self._tensor_paths[index]
            operands.tensors[group][key][row] = copy

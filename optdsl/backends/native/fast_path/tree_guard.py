"""Builds the table with which prelude/tree_guard.c checks trees and finds their arrays."""

import ctypes
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.base import OperandPath, RecordedTrees
from optdsl.backends.native.launch_tables import OperandUse
from optdsl.backends.native.thread_pool import get_function_address
from optdsl.backends.native.toolchain import bind_with_gil
from optdsl.diagnostics.errors import UnavailableError

# These are as in prelude/operands.h.
_USABLE, _LAZY = 0, 2
_MAX_RANK = 64
type _PathTrie = dict[Any, _PathTrie]

_GETTERS: dict[type, str] = {
    dict: "PyDict_GetItem",
    list: "PyList_GetItem",
    tuple: "PyTuple_GetItem",
}
# C bypasses these methods, so it cannot walk a subclass that overrides one.
_ACCESS_METHODS = ("__getitem__", "__setitem__", "__len__", "__iter__", "items")


class _GuardNode(ctypes.Structure):
    _fields_ = (
        ("get_from_parent", ctypes.c_int64),
        ("key", ctypes.c_int64),
        ("type", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("child_count", ctypes.c_int64),
        ("signature", ctypes.c_int64),
        ("request", ctypes.c_int64),
        ("needs_unique_reference", ctypes.c_int64),
    )


class ArrayInspector:
    """A C function that reads an array's dtype, shape and status without calling Python."""

    def __init__(self, library: ctypes.CDLL, function_name: str, *array_types: type) -> None:
        self._inspect_array = bind_with_gil(
            library, function_name, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p
        )
        self.address, self.array_types = get_function_address(self._inspect_array), array_types

    def get_signature(self, array: Array) -> tuple[int, ...]:
        """Return the array's dtype, rank and shape."""
        info = (ctypes.c_int64 * (3 + _MAX_RANK))()
        self._inspect_array(array, OperandUse.CHECKED, info)
        return tuple(info[1 : 3 + info[2]])


class TreeGuard:
    """Checks every node of the complete trees, and in the others the paths to the arrays.

    `requests` has the address of each operand's `BufferRequest`, by path. The step replaces the
    arrays at `replaced_paths`, so a tuple that contains one must have no other reference.
    """

    def __init__(
        self,
        runtime: ctypes.CDLL,
        resolver_state_address: int,
        inspector: ArrayInspector,
        recorded: RecordedTrees,
        requests: Mapping[OperandPath, int],
        replaced_paths: Collection[OperandPath] = (),
    ) -> None:
        self._inspector, self._complete_trees = inspector, recorded.complete_trees
        self._replaced_paths = replaced_paths
        self._requests = {**dict.fromkeys(recorded.checked_paths, 0), **requests}
        self.operand_paths: list[OperandPath] = []
        """In the order in which `find_arrays` lists the operands."""
        self._getters = {
            container_type: get_function_address(getattr(ctypes.pythonapi, name))
            for container_type, name in _GETTERS.items()
        }
        trie: _PathTrie = {root: {} for root in self._complete_trees}
        for path in self._requests:
            subtrie = trie
            for key in path:
                subtrie = subtrie.setdefault(key, {})
        self._nodes: list[_GuardNode] = []
        self._signatures: dict[tuple[int, ...], Any] = {}
        self._referenced_objects: list[object] = []
        """Keeps alive the keys, types and dtypes whose addresses are in the table."""
        self._add_node(list(recorded.trees), (), trie, 0, 0)
        if sum(bool(node.signature) for node in self._nodes) < len(self._requests):
            raise UnavailableError("the tree guard cannot reach every array")
        self._table = np.frombuffer(b"".join(self._nodes), np.int64)
        del self._nodes, self._requests, self._replaced_paths
        self._guard = (ctypes.c_int64 * 3)(
            resolver_state_address, inspector.address, self._table.ctypes.data
        )
        argument_types = (ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
        self._check_trees = bind_with_gil(runtime, "od_check_trees", *argument_types)

    def find_arrays(self, trees: list[Any], evaluate: Callable[[list[Array]], None]) -> list[Array]:
        """Return the operands, or an empty list if the trees differ from the recorded ones."""
        status = self._check_trees(self._guard, trees, arrays := list[Array]())
        if status == _LAZY:
            evaluate(arrays)
            arrays.clear()
            status = self._check_trees(self._guard, trees, arrays)
        return arrays if status == _USABLE else []

    def _add_node(
        self, value: Any, path: OperandPath, trie: _PathTrie, getter: int, key: int
    ) -> bool:
        """Return whether the step replaces `value`, which it does to a tuple with its items."""
        node = _GuardNode(getter, key, id(type(value)), -1, 0, 0, self._requests.get(path, 0))
        self._nodes.append(node)
        self._referenced_objects.append(type(value))
        base_type = next((base for base in _GETTERS if isinstance(value, base)), None)
        if base_type is not None:
            has_replaced_child = self._add_children(value, base_type, path, trie, node)
            node.needs_unique_reference = has_replaced_child and base_type is tuple
        elif type(value) in self._inspector.array_types and path in self._requests:
            self.operand_paths += [path] if node.request else []
            node.signature = self._intern_signature(value)
        elif path in self._requests:
            raise UnavailableError(f"the tree guard does not support a {type(value).__name__}")
        return bool(node.needs_unique_reference) or path in self._replaced_paths

    def _intern_signature(self, array: Array) -> int:
        """Return the address of the array's signature."""
        signature = self._inspector.get_signature(array)
        if signature not in self._signatures:
            self._signatures[signature] = (ctypes.c_int64 * len(signature))(*signature)
            self._referenced_objects.append(array.dtype)
        return ctypes.addressof(self._signatures[signature])

    def _add_children(
        self, container: Any, base_type: type, path: OperandPath, trie: _PathTrie, node: _GuardNode
    ) -> bool:
        """Return whether the step replaces any child of `container`."""
        is_complete, is_dict = bool(path) and path[0] in self._complete_trees, base_type is dict
        keys = list(trie if not is_complete else container if is_dict else range(len(container)))
        has_base_methods = type(container) is base_type or all(
            getattr(type(container), name, None) is getattr(base_type, name, None)
            for name in _ACCESS_METHODS
        )
        if not has_base_methods or not all(
            type(key) is str or (type(key) is int and key >= 0) for key in keys
        ):
            raise UnavailableError(
                f"the tree guard does not support the methods or keys of this"
                f" {type(container).__name__}"
            )
        node.length, node.child_count = len(container), len(keys)
        self._referenced_objects += keys
        # A complete dict is iterated, which checks its order: a result has its keys in that order.
        getter = 0 if is_complete and is_dict else self._getters[base_type]
        has_replaced_child = False
        for key in keys:
            has_replaced_child |= self._add_node(
                container[key], (*path, key), trie.get(key, {}), getter, id(key) if is_dict else key
            )
        return has_replaced_child

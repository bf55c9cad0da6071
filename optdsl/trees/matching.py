"""Compares a tree with a known structure, without a Python call for each node.

A recursive walk costs more for each leaf than rebinding or copying a small array does. A pattern
goes through the tree one level at a time, in loops that the interpreter runs in C.
"""

from collections.abc import Container, Sequence
from itertools import chain
from operator import is_, methodcaller
from typing import Any

type Tree = Any
"""Any nesting of dicts, lists and tuples, or a bare array. An `mlx.nn.Module` is a dict."""
type TreePath = tuple[Any, ...]
"""The keys that lead from the root of a tree to a node."""

CONTAINER_TYPES = (dict, list, tuple)
_GET_VALUES = methodcaller("values")
_PARAMETER_METHODS = ("parameters", "filter_and_map", "valid_parameter_filter")


class TreePattern:
    """The keys and types at each level of a tree. It refers to none of the tree's objects."""

    def __init__(
        self,
        tree: Tree,
        leaves: Sequence[Any],
        leaf_paths: Sequence[TreePath],
        container_paths: Container[TreePath],
    ) -> None:
        """Raises `LookupError` if the keys and types of `tree` do not determine its `leaves`."""
        self._root_signature = _get_root_signature(tree)
        self._levels: list[tuple[list[int], list[int], object]] = []
        nodes, paths, start = [tree], list[TreePath]([()]), 0
        while level := [i for i in range(start, len(nodes)) if paths[i] in container_paths]:
            dict_indices = [i for i in level if isinstance(nodes[i], dict)]
            sequence_indices = [i for i in level if isinstance(nodes[i], list | tuple)]
            start = len(nodes)
            signature = _append_children(nodes, dict_indices, sequence_indices)
            self._levels.append((dict_indices, sequence_indices, signature))
            paths += [(*paths[i], key) for i in dict_indices for key in nodes[i]]
            paths += [(*paths[i], key) for i in sequence_indices for key in range(len(nodes[i]))]
        if any(map(_overrides_parameter_methods, set(map(type, nodes)))):
            raise LookupError("a module's parameters may depend on more than its items")
        node_indices = {path: index for index, path in enumerate(paths)}
        self._leaf_indices = [node_indices[path] for path in leaf_paths]
        if not all(map(is_, map(nodes.__getitem__, self._leaf_indices), leaves)):
            raise LookupError("the leaves are not items of the tree")

    def match_leaves(self, tree: Tree) -> list[Any] | None:
        """Return the leaves of `tree`, or None if it differs in a key or a type."""
        nodes = [tree]
        if _get_root_signature(tree) != self._root_signature:
            return None
        for dict_indices, sequence_indices, signature in self._levels:
            if _append_children(nodes, dict_indices, sequence_indices) != signature:
                return None
        return list(map(nodes.__getitem__, self._leaf_indices))


def _get_root_signature(tree: Tree) -> tuple[type, int]:
    return type(tree), len(tree) if isinstance(tree, CONTAINER_TYPES) else 0


def _overrides_parameter_methods(node_type: type) -> bool:
    methods = (getattr(node_type, name) for name in _PARAMETER_METHODS if hasattr(node_type, name))
    return not all(getattr(method, "__module__", "").startswith("mlx.") for method in methods)


def _append_children(
    nodes: list[Tree], dict_indices: list[int], sequence_indices: list[int]
) -> object:
    """Append the children of these nodes to `nodes`, and return their keys, counts and types."""
    dicts = list(map(nodes.__getitem__, dict_indices))
    sequences = list(map(nodes.__getitem__, sequence_indices))
    keys = list(chain.from_iterable(dicts))
    children = list(chain.from_iterable([*map(_GET_VALUES, dicts), *sequences]))
    nodes += children
    return keys, list(map(len, dicts + sequences)), list(map(type, keys + children))

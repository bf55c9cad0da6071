"""`TreeSpec`, the structure of a parameter tree, and the functions that convert trees to lists.

A leaf is any node that is neither None nor a dict, list or tuple.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, repeat
from operator import getitem, is_not
from typing import Any, Literal, NamedTuple

from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.lru import LruList
from optdsl.trees.matching import CONTAINER_TYPES as CONTAINER_TYPES
from optdsl.trees.matching import Tree as Tree
from optdsl.trees.matching import TreePath as TreePath
from optdsl.trees.matching import TreePattern

type ModuleFilter = Literal["none", "root", "all"]
"""Which modules of a tree contribute only their `parameters()`. The others are read as dicts."""

_SPEC_CACHE_SIZE = 16
_LEAF = True
"""Marks a leaf in `TreeSpec.skeleton`."""


class _Edges(NamedTuple):
    """For some nodes, the index of each one's parent among the containers, and its key there."""

    parent_indices: list[int]
    keys: list[Any]


class TreeSpec:
    """The paths of some leaves of a tree. It is immutable, and equal paths make equal specs."""

    def __init__(
        self, paths: Iterable[TreePath], skeleton: Tree = None, pattern: TreePattern | None = None
    ) -> None:
        self.paths = tuple(paths)
        self.skeleton = skeleton
        """The whole tree as plain containers without arrays, if `flatten_tree` made this spec."""
        self.pattern = pattern
        """None if the tree's keys and types alone do not determine its leaves."""

    def __eq__(self, other: object) -> bool:
        # The keys 1 and True are equal, but give different names.
        return isinstance(other, TreeSpec) and (
            self is other or (self.paths == other.paths and self.names == other.names)
        )

    def __hash__(self) -> int:
        return hash(self.paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return TreeSpec, (self.paths,)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(format_path, self.paths))

    @cached_property
    def indices(self) -> dict[str, int]:
        """The index of each leaf, by name."""
        return {name: index for index, name in enumerate(self.names)}

    def check_distinct_names(self) -> None:
        """A key may contain a dot, so different paths can have the same name."""
        if len(self.indices) < len(self.paths):
            raise Error(
                f"two parameters have the name `{Counter(self.names).most_common(1)[0][0]}`"
            )

    def select_paths(self, indices: Iterable[int]) -> TreeSpec:
        return TreeSpec(map(self.paths.__getitem__, indices))

    @cached_property
    def _edges(self) -> tuple[list[_Edges], _Edges]:
        """The edges to each level of containers, and those to the leaves.

        Container 0 is a list around the root, so that a bare array has a parent too.
        """
        paths = [(0, *path) for path in self.paths]
        prefixes = dict.fromkeys(path[:depth] for path in paths for depth in range(1, len(path)))
        container_paths = sorted(prefixes, key=len)
        indices = {path: index for index, path in enumerate([(), *container_paths])}

        def build_edges(level: Sequence[TreePath]) -> _Edges:
            return _Edges([indices[path[:-1]] for path in level], [path[-1] for path in level])

        levels = [build_edges(list(level)) for _, level in groupby(container_paths, len)]
        return levels, build_edges(paths)


class _TreeWalker:
    """Collects the leaves of a tree whose structure is not cached."""

    def __init__(self, module_filter: ModuleFilter) -> None:
        self._module_filter = module_filter
        self.leaves: list[Array] = []
        self.leaf_paths: list[TreePath] = []
        self.container_paths: set[TreePath] = set()

    def visit_node(self, node: Tree, path: TreePath) -> Tree:
        """Return the skeleton of `node`."""
        if node is None:
            return None
        if not isinstance(node, CONTAINER_TYPES):
            self.leaves.append(node)
            self.leaf_paths.append(path)
            return _LEAF
        self.container_paths.add(path)
        if self._module_filter == "all" or (self._module_filter == "root" and not path):
            node = get_weights(node)
        children = {key: self.visit_node(child, (*path, key)) for key, child in _list_items(node)}
        return _build_container(node, children)


_spec_caches = defaultdict[ModuleFilter, LruList[TreeSpec]](lambda: LruList(_SPEC_CACHE_SIZE))


def flatten_tree(
    tree: Tree, leaf_kind: str = "parameter", module_filter: ModuleFilter = "root"
) -> tuple[TreeSpec, list[Array]]:
    """Return the structure of `tree` and its leaves. `leaf_kind` names a leaf in errors."""
    recent_specs = _spec_caches[module_filter]
    for spec in recent_specs:
        if (leaves := match_tree(spec, tree)) is not None:
            return recent_specs.mark_used(spec), leaves
    walker = _TreeWalker(module_filter)
    try:
        skeleton = walker.visit_node(tree, ())
    except RecursionError:
        raise Error(f"the {leaf_kind}s contain themselves, or nest too deeply") from None
    leaves, paths = walker.leaves, walker.leaf_paths
    try:
        pattern = TreePattern(tree, leaves, paths, walker.container_paths)
    except LookupError:
        return TreeSpec(paths, skeleton), leaves
    return recent_specs.mark_used(TreeSpec(paths, skeleton, pattern)), leaves


def match_tree(spec: TreeSpec, tree: Tree) -> list[Array] | None:
    """Return the leaves of `tree` if it has exactly the keys and types of `spec`, or else None."""
    return spec.pattern.match_leaves(tree) if spec.pattern else None


def select_leaves(spec: TreeSpec, tree: Tree, leaf_kind: str = "gradient") -> list[Array]:
    """Return the leaves of `tree` at the paths of `spec`. The tree may have others too."""
    with suppress(LookupError, TypeError):
        leaves = _get_children(_list_containers(spec, tree), spec._edges[1])
        if not any(map(isinstance, leaves, repeat(CONTAINER_TYPES))):
            return leaves
    raise _create_path_error(spec, tree, leaf_kind)


def assign_leaves(spec: TreeSpec, tree: Tree, leaves: Sequence[Array]) -> None:
    """Replace the leaves of `tree` at the paths of `spec`, and each tuple that holds a new one."""
    levels, leaf_edges = spec._edges
    containers = writable = _list_containers(spec, tree)
    if any(map(isinstance, containers, repeat(tuple))):
        writable = [list(node) if isinstance(node, tuple) else node for node in containers]
    for parent_index, key, leaf in zip(*leaf_edges, leaves, strict=True):
        writable[parent_index][key] = leaf
    if writable is not containers:
        edges = [edge for level in levels for edge in zip(*level, strict=True)]
        for index, (parent_index, key) in reversed(list(enumerate(edges, 1))):
            old, items = containers[index], writable[index]
            if old is not items and any(map(is_not, old, items)):
                writable[parent_index][key] = _build_container(old, dict(enumerate(items)))


def unflatten_tree(spec: TreeSpec, leaves: Iterable[Array], defaults: Tree = None) -> Tree:
    """Return a plain tree with `leaves`. Where `spec` has None, it has the node of `defaults`."""
    return _fill_skeleton(spec.skeleton, iter(leaves), defaults)


def get_weights(model: Tree, trainable: bool = False) -> Tree:
    """Return a module's arrays without its other attributes. Any other tree is returned as is."""
    method = getattr(type(model), "trainable_parameters" if trainable else "parameters", None)
    return method(model) if callable(method) else model


def format_path(path: TreePath) -> str:
    return ".".join(map(str, path))


def _list_items(container: Tree) -> Iterable[tuple[Any, Tree]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _build_container(template: Tree, children: dict[Any, Tree]) -> Tree:
    if isinstance(template, dict):
        return children
    items = list(children.values())
    if isinstance(template, list):
        return items
    return type(template)(*items) if hasattr(template, "_fields") else type(template)(items)


def _fill_skeleton(skeleton: Tree, leaves: Iterator[Array], defaults: Tree) -> Tree:
    if skeleton is None:
        return defaults
    if skeleton is _LEAF:
        return next(leaves)
    children = {
        # This runs at every step, and most children are leaves, for which the test saves a call.
        key: next(leaves)
        if child is _LEAF
        else _fill_skeleton(child, leaves, find_child(defaults, key))
        for key, child in _list_items(skeleton)
    }
    return _build_container(skeleton, children)


def find_child(tree: Tree, key: Any) -> Tree:
    """Return `tree[key]`, or None if `tree` is not a container that has `key`."""
    if isinstance(tree, dict):
        return tree.get(key)
    return tree[key] if isinstance(tree, (list, tuple)) and key in range(len(tree)) else None


def _get_children(containers: list[Tree], edges: _Edges) -> list[Tree]:
    return list(map(getitem, map(containers.__getitem__, edges.parent_indices), edges.keys))


def _list_containers(spec: TreeSpec, tree: Tree) -> list[Tree]:
    """Return the containers on the paths of `spec`. Raises `LookupError` or `TypeError`."""
    containers = [[tree]]
    for edges in spec._edges[0]:
        level = _get_children(containers, edges)
        # An array could be indexed too, and would give a row in place of a child.
        if not all(map(isinstance, level, repeat(CONTAINER_TYPES))):
            raise TypeError("expected a container")
        containers += level
    return containers


def _create_path_error(spec: TreeSpec, tree: Tree, leaf_kind: str) -> Error:
    """Return an error that names the first path of `spec` at which `tree` has no leaf."""
    for path in spec.paths:
        node = tree
        for depth in range(len(path) + 1):
            name, expects_container = format_path(path[:depth]), depth < len(path)
            if isinstance(node, CONTAINER_TYPES) != expects_container:
                actual = "leaf" if expects_container else type(node).__name__
                return Error(
                    f"{f'`{name}`' if depth else 'the whole tree'} is a {actual} among the"
                    f" parameters, but its {leaf_kind} is a"
                    f" {'container' if expects_container else 'leaf'}"
                )
            try:
                node = node[path[depth]] if expects_container else node
            except (LookupError, TypeError):
                return make_unknown_name_error(
                    f"there is a {leaf_kind} for `{format_path(path[: depth + 1])}`,"
                    " but no such parameter",
                    path[depth],
                    map(str, node) if isinstance(node, dict) else (),
                )
    return Error("the parameter tree changed while it was being read")

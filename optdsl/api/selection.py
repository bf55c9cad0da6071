"""A live, ordered selection of the arrays of a module or a tree."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Self

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.runtime.validation import describe_parameter
from optdsl.trees.tree_spec import Tree, TreeSpec, flatten_tree, select_leaves

type NameFilter = str | Callable[[str], object]
"""A glob, or a predicate on the dotted name."""
type NamedArrays = Mapping[str, Array]


class SelectionIndexError(Error, IndexError):
    """An index past the end of a selection."""


class Selection:
    def __init__(self, model: Tree) -> None:
        self._tree, self._selected_spec = unwrap_selection(model)
        if not isinstance(model, Selection):
            read_arrays(model)

    def __repr__(self) -> str:
        names = self.names
        return f"<{len(names)} parameters: {', '.join(names[:6] + ['...'] * (len(names) > 6))}>"

    def __len__(self) -> int:
        return len(self._get_spec().paths)

    def __iter__(self) -> Iterator[Self]:
        spec = self._get_spec()
        return (self._select_indices(spec, [index]) for index in range(len(spec.paths)))

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, key: int | slice | str) -> Self:
        spec = self._get_spec()
        if isinstance(key, str):
            if key not in spec.indices:
                raise make_unknown_name_error(f"there is no parameter `{key}`", key, spec.names)
            return self._select_indices(spec, [spec.indices[key]])
        indices = range(len(spec.paths))
        try:
            selected = indices[key] if isinstance(key, slice) else [indices[operator.index(key)]]
        except IndexError:
            raise SelectionIndexError(f"there is no parameter {key} among {len(indices)}") from None
        except (TypeError, ValueError):
            raise Error(f"a parameter is selected by index, slice or name, not {key!r}") from None
        return self._select_indices(spec, selected)

    @property
    def names(self) -> list[str]:
        """The dotted names, in the model's order."""
        return list(self._get_spec().names)

    @property
    def name(self) -> str:
        """The name of the only selected parameter."""
        return self._get_single_array("name")[0]

    def filter(self, test: NameFilter) -> Self:
        """Select those whose names match a glob or satisfy a predicate. There may be none."""
        matches, spec = _build_predicate(test), self._get_spec()
        return self._select_indices(spec, [i for i, name in enumerate(spec.names) if matches(name)])

    def first(self, test: NameFilter) -> Self | None:
        """Select the first that `filter` would, or return None."""
        matches = _build_predicate(test)
        return next((parameter for parameter in self if matches(parameter.name)), None)

    def _get_spec(self) -> TreeSpec:
        """The whole set follows the model as it grows. A selection from it keeps its paths."""
        return self._selected_spec or read_arrays(self._tree)[0]

    def _select_indices(self, spec: TreeSpec, indices: Iterable[int]) -> Self:
        selection = copy.copy(self)
        selection._selected_spec = spec.select_paths(indices)
        return selection

    def _get_single_array(self, member_name: str) -> tuple[str, Array]:
        _, arrays = read_arrays(self)
        if len(arrays) != 1:
            raise Error(
                f"`{member_name}` needs one parameter, not {len(arrays)}; select one, as in p[0]"
            )
        return next(iter(arrays.items()))


def unwrap_selection(source: Tree) -> tuple[Tree, TreeSpec | None]:
    """Return the tree of a selection, module or tree, and the selected paths or None for all."""
    if isinstance(source, Selection):
        return source._tree, source._selected_spec
    return source, None


def read_arrays(source: Tree) -> tuple[TreeSpec, NamedArrays]:
    """Return the paths of a selection, module or tree, and its current arrays by name."""
    tree, spec = unwrap_selection(source)
    if spec is None:
        spec, leaves = flatten_tree(tree, module_filter="all")
        spec.check_distinct_names()
    else:
        leaves = _read_selected_leaves(spec, tree)
    arrays = dict(zip(spec.names, leaves, strict=True))
    # Most trees have one or two leaf types, so one leaf of each type is tested.
    if not all(map(get_adapter, dict(zip(map(type, leaves), leaves, strict=True)).values())):
        name, leaf = next(item for item in arrays.items() if not get_adapter(item[1]))
        raise Error(
            f"{describe_parameter(name)} is a {type(leaf).__name__}, not a NumPy or MLX array"
        )
    return spec, arrays


def _read_selected_leaves(spec: TreeSpec, tree: Tree) -> list[Array]:
    with suppress(Error):
        if all(map(get_adapter, leaves := select_leaves(spec, tree))):
            return leaves
    if len(spec.paths) == 1:
        raise Error(f"{describe_parameter(spec.names[0])} is no longer in the model")
    # Reading one path at a time finds the one to name.
    indices = range(len(spec.paths))
    return [_read_selected_leaves(spec.select_paths([index]), tree)[0] for index in indices]


def _build_predicate(test: NameFilter) -> Callable[[str], object]:
    if isinstance(test, str):
        return lambda name: fnmatchcase(name, test)
    if not callable(test):
        raise Error(f"`test` must be a glob or a function of the name, not {test!r}")
    return test

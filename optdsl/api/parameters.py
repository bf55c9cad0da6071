"""`Parameters`: copies, shares, interpolates, clamps and initializes a selection of arrays."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from optdsl.api import pairing
from optdsl.api.arithmetic import Operation, OperationCache
from optdsl.api.initializer import Initializer
from optdsl.api.rules import Rule
from optdsl.api.selection import NamedArrays, Selection, read_arrays, unwrap_selection
from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.diagnostics.errors import Error
from optdsl.runtime.fast_path import FastPath, StepSpecs
from optdsl.runtime.settings.values import convert_to_float
from optdsl.runtime.validation import describe_parameter
from optdsl.trees.flattened_tree import FlattenedTree, pair_leaves
from optdsl.trees.tree_spec import CONTAINER_TYPES, Tree, TreeSpec, assign_leaves, unflatten_tree


class Parameters(Selection):
    """NumPy arrays are written in place. MLX arrays are replaced in the tree, never written."""

    def __init__(self, model: Tree, *, backend: str = "auto") -> None:
        super().__init__(model)
        self._operations = OperationCache(backend)
        self._fast_paths: dict[Operation, tuple[TreeSpec | None, FastPath]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a smaller selection, starts without recorded steps."""
        return vars(self) | {"_fast_paths": {}}

    def copied(self) -> Array:
        """Return a copy of the only selected parameter."""
        _, array = self._get_single_array("copied")
        return _get_adapter(array).module.array(array)

    def copy_to(self, array: np.ndarray) -> None:
        """Write the only selected parameter into a NumPy array."""
        name, source = self._get_single_array("copy_to")
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise Error("`copy_to` needs a writable NumPy array; `copied()` makes a new array")
        if array.shape != source.shape:
            raise Error(
                f"{describe_parameter(name)} has shape {source.shape},"
                f" but `array` has {array.shape}"
            )
        np.copyto(array, pairing.convert_source(source, array, name))

    def copy_from(self, other: Tree) -> None:
        """Copy the values of another selection, module, tree or array. Dtypes are unchanged."""
        spec, targets = self._read_writable_arrays()
        sources = pairing.pair_sources(targets, read_arrays(other)[1])
        sources = pairing.copy_overlapping_sources(sources, targets)
        self._store_arrays(spec, targets, pairing.convert_sources(sources, targets))

    def share(self, other: Tree, renamer: pairing.Renamer | None = None) -> None:
        """Bind the arrays of `other` without a copy. On MLX that lasts until either is updated.

        `renamer` takes a name and returns the source's name, or None to skip. If it requires a
        second argument, that is the name of the source at the same index, or "".
        """
        (spec, targets), (_, sources) = read_arrays(self), read_arrays(other)
        if renamer is None:
            sources = pairing.pair_sources(targets, sources)
        else:
            sources = pairing.pair_renamed_sources(targets, sources, renamer)
        self._check_rebindable(spec, sources)
        for name, source in sources.items():
            target = targets[name]
            if type(source) is not type(target) and _get_adapter(source) is not _get_adapter(
                target
            ):
                raise Error(
                    f"{describe_parameter(name)} cannot be shared between NumPy and MLX;"
                    " use copy_from"
                )
        self._rebind_arrays(spec, sources)

    def lerp(self, weight: float, other: Tree) -> None:
        """Set each parameter to `(1 - weight) * parameter + weight * other`."""
        weight = _validate_range(weight, "weight", 0, 1)
        # A weight of 1 is a copy, and rounds as `copy_from` does.
        operation = self._operations.get_operation("move", is_stochastic=weight < 1)
        self._run_update(operation, other, {"weight": weight})

    def clamp(self, min: float | None = None, max: float | None = None) -> None:
        """Limit each element to the bounds that are given. NaN stays NaN."""
        if min is None and max is None:
            raise Error("`clamp` needs `min`, `max` or both")
        low = -math.inf if min is None else _validate_range(min, "min", -math.inf, math.inf)
        high = math.inf if max is None else _validate_range(max, "max", low, math.inf)
        self._run_update(self._operations.get_operation("limit"), self, {"low": low, "high": high})

    def clip_grad_norm(
        self, grads: Tree, max_norm: float, norm_type: float | str = 2
    ) -> tuple[Tree, Array]:
        """Return new gradients, and the norm of the selection's old ones taken as one vector.

        They are scaled by `min(1, max_norm / (norm + 1e-6))`. The others are passed through.
        """
        inputs = {"max_norm": _validate_range(max_norm, "max_norm", 0, math.inf)}
        order = math.inf if str(norm_type) == "inf" else convert_to_float(norm_type, "`norm_type`")
        if not order > 0:
            raise Error(f"`norm_type` must be positive or infinite, not {order}")
        operation = self._operations.get_operation("clip", p=order)
        fast_path = self._get_fast_path(operation, None)
        if results := fast_path.try_run_step(grads, self._tree, operation.state, inputs):
            return unflatten_tree(*results), operation.get_total(operation.state)
        flattened, selected_spec = pair_leaves(grads, self._tree), self._selected_spec
        spec, leaves = flattened.spec, flattened.gradients
        spec.check_distinct_names()
        indices = [
            index
            for index, name in enumerate(spec.names)
            if selected_spec is None or name in selected_spec.indices
        ]
        state = operation.run_step(selected := flattened.select_leaves(indices), inputs)
        if any(gradient.size for gradient in selected.gradients):
            norm = operation.get_total(state)
            if len(indices) == len(leaves) and operation.state.tree:
                fast_path.record_step(grads, self._tree, state, {}, StepSpecs(spec, spec))
        else:
            norm = flattened.adapter.module.zeros((), flattened.adapter.module.float32)
        for index, clipped in zip(indices, selected.parameters, strict=True):
            leaves[index] = clipped
        return unflatten_tree(spec, leaves), norm

    def initialize(self, initializer: Callable[[Array], Array]) -> None:
        """Set each parameter to `initializer` of it. MLX's initializers work too."""
        if isinstance(initializer, Rule):
            name = initializer.name
            raise Error(f"`{name}` is a rule; call it, as in initialize({name}(...))")
        if not callable(initializer):
            raise Error(f"`initialize` needs an initializer, not {type(initializer).__name__}")
        spec, arrays = self._read_writable_arrays()
        targets = _remove_numpy_duplicates(arrays)
        if isinstance(initializer, Initializer):
            self._store_arrays(spec, arrays, initializer.many(targets, self._tree))
        else:
            _, values = read_arrays({name: initializer(x) for name, x in targets.items()})
            sources = pairing.pair_sources(targets, values)
            self._store_arrays(spec, arrays, pairing.convert_sources(sources, targets))

    def _run_update(self, operation: Operation, other: Tree, inputs: Mapping[str, float]) -> None:
        """Run a rule of `parameters.opt`, which reads the arrays of `other` as `grad`."""
        other_tree, other_selection = unwrap_selection(other)
        fast_path = self._get_fast_path(operation, other_selection)
        if fast_path.try_run_step(other_tree, self._tree, operation.state, inputs):
            return
        (spec, arrays), (other_spec, others) = self._read_writable_arrays(), read_arrays(other)
        sources, targets = pairing.pair_sources(arrays, others), _remove_numpy_duplicates(arrays)
        for name, target in targets.items():
            pairing.check_castable(sources[name], target, name)
        flattened = FlattenedTree(
            self._tree,
            _select_names(spec, targets),
            list(targets.values()),
            [_get_adapter(x).convert_array(sources[name]) for name, x in targets.items()],
        )
        operation.run_step(flattened, inputs)
        self._store_arrays(spec, arrays, dict(zip(targets, flattened.parameters, strict=True)))
        are_trees_static = _has_static_leaves(self, spec) and _has_static_leaves(other, other_spec)
        if targets and len(targets) == len(arrays) and are_trees_static and operation.state.tree:
            specs = StepSpecs(
                _select_names(other_spec, pairing.match_source_names(arrays, others).values()),
                spec,
                are_gradients_complete=other_selection is None,
                are_parameters_complete=self._selected_spec is None,
            )
            fast_path.record_step(other_tree, self._tree, operation.state, {}, specs)

    def _get_fast_path(self, operation: Operation, other_selection: TreeSpec | None) -> FastPath:
        """A recorded step is valid only for the selection of sources that it was recorded with."""
        entry = self._fast_paths.get(operation)
        if entry is None or entry[0] is not other_selection:
            entry = other_selection, FastPath(operation.engine, operation.in_place)
            self._fast_paths[operation] = entry
        return entry[1]

    def _read_writable_arrays(self) -> tuple[TreeSpec, NamedArrays]:
        spec, arrays = read_arrays(self)
        numpy_arrays = pairing.filter_numpy_arrays(arrays)
        for name, array in numpy_arrays.items():
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise Error(
                    f"{describe_parameter(name)} is read-only; give the tree a copy, np.array(x)"
                )
        self._check_rebindable(spec, (name for name in arrays if name not in numpy_arrays))
        return spec, arrays

    def _check_rebindable(self, spec: TreeSpec, names: Iterable[str]) -> None:
        """An array can be replaced only if there is a dict or a list on its path."""
        for name in () if isinstance(self._tree, dict | list) else names:
            node, path = self._tree, spec.paths[spec.indices[name]]
            for key in path:
                node = node[key] if isinstance(node, tuple) else None
            if node is not None:
                problem = "is held only by tuples" if path else "is a bare array"
                raise Error(
                    f"{describe_parameter(name)} {problem}, so it cannot be replaced;"
                    " put it in a dict or list"
                )

    def _rebind_arrays(self, spec: TreeSpec, arrays: NamedArrays) -> None:
        assign_leaves(_select_names(spec, arrays), self._tree, list(arrays.values()))

    def _store_arrays(self, spec: TreeSpec, targets: NamedArrays, values: NamedArrays) -> None:
        if numpy_targets := pairing.filter_numpy_arrays(targets):
            for name, value in values.items():
                if name in numpy_targets and value is not numpy_targets[name]:
                    np.copyto(numpy_targets[name], value)
            values = {name: value for name, value in values.items() if name not in numpy_targets}
        if values:
            self._rebind_arrays(spec, values)


def _select_names(spec: TreeSpec, names: Iterable[str]) -> TreeSpec:
    selected = tuple(names)
    return (
        spec
        if selected == spec.names
        else spec.select_paths(map(spec.indices.__getitem__, selected))
    )


def _has_static_leaves(source: Tree, spec: TreeSpec) -> bool:
    """Return whether the tree's keys and types alone determine which arrays `source` has."""
    tree, selected_spec = unwrap_selection(source)
    return bool(selected_spec or spec.pattern) or not isinstance(tree, CONTAINER_TYPES)


def _get_adapter(array: Array) -> ArrayAdapter:
    return get_adapter(array) or NUMPY


def _remove_numpy_duplicates(arrays: NamedArrays) -> NamedArrays:
    """A NumPy array that the tree holds twice is written once, under its first name."""
    first_names = {id(array): name for name, array in reversed(list(arrays.items()))}
    return {
        name: array
        for name, array in arrays.items()
        if first_names[id(array)] == name or not isinstance(array, np.ndarray)
    }


def _validate_range(value: Any, name: str, low: float, high: float) -> float:
    if not low <= (number := convert_to_float(value, f"`{name}`")) <= high:
        raise Error(f"`{name}` must be from {low} to {high}, not {number}")
    return number

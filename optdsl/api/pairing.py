"""Pairs each target array of a `Parameters` operation with its source, and converts the source."""

import inspect
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from optdsl.api.selection import NamedArrays
from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, get_dtype_name
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.ir.types import FLOAT_DTYPES
from optdsl.runtime.validation import describe_parameter

type Renamer = Callable[..., str | None]
_GET_SHAPE, _GET_DTYPE = attrgetter("shape"), attrgetter("dtype")


def pair_sources(targets: NamedArrays, sources: NamedArrays) -> NamedArrays:
    """Return the source of each target, under the target's name and in the targets' order."""
    if list(targets) == list(sources) and _have_equal_attribute(_GET_SHAPE, targets, sources):
        return sources
    return _select_sources(targets, sources, match_source_names(targets, sources))


def match_source_names(targets: NamedArrays, sources: NamedArrays) -> dict[str, str]:
    """Return the name of each target's source: the same name, or by index if no name matches."""
    if targets.keys().isdisjoint(sources):
        if len(targets) != len(sources):
            raise Error(
                f"no names match, and {len(targets)} parameters cannot be paired by position with"
                f" {len(sources)}; use `filter` to select as many on each side"
            )
        return dict(zip(targets, sources, strict=True))
    unmatched = [name for name in sources if name not in targets]
    for name in targets:
        if name not in sources:
            raise make_unknown_name_error(f"the source has no parameter `{name}`", name, unmatched)
    if unmatched:
        raise Error(
            f"the source has {len(sources)} parameters, but the selection has {len(targets)} and"
            f" no `{unmatched[0]}`; use `filter` to select the same ones on each side"
        )
    return {name: name for name in targets}


def pair_renamed_sources(
    targets: NamedArrays, sources: NamedArrays, renamer: Renamer
) -> NamedArrays:
    if not callable(renamer):
        raise Error(f"`renamer` must be a function, such as a dict's `get`, not {renamer!r}")
    source_order, takes_source_name, source_names = (
        iter(sources),
        _requires_two_arguments(renamer),
        {},
    )
    for target in targets:
        name = renamer(target, next(source_order, "")) if takes_source_name else renamer(target)
        if name is None:
            continue
        if not isinstance(name, str):
            raise Error(
                f"`renamer` must return a name or None, but returned {name!r} for `{target}`"
            )
        if name not in sources:
            message = f"`renamer` returned `{name}` for `{target}`, but the source has no such name"
            raise make_unknown_name_error(message, name, sources)
        source_names[target] = name
    return _select_sources(targets, sources, source_names)


def check_castable(source: Array, target: Array, name: str) -> None:
    if type(source) is type(target) and source.dtype == target.dtype:
        return
    actual, expected = get_dtype_name(source), get_dtype_name(target)
    if actual != expected and not (actual in FLOAT_DTYPES and expected in FLOAT_DTYPES):
        raise Error(
            f"the values of {describe_parameter(name)} cannot be cast from {actual} to {expected}"
        )


def convert_sources(sources: NamedArrays, targets: NamedArrays) -> NamedArrays:
    """Apply `convert_source` to a result of `pair_sources`."""
    array_types: set[Any] = {*map(type, sources.values()), *map(type, targets.values())}
    if len(array_types) != 1 or not _have_equal_attribute(_GET_DTYPE, sources, targets):
        return {name: convert_source(x, targets[name], name) for name, x in sources.items()}
    if issubclass(array_type := array_types.pop(), np.ndarray):
        return sources
    # `x += 1` mutates an MLX array object, so each target gets a new one, on the same buffer.
    return dict(zip(sources, map(array_type.__copy__, sources.values()), strict=True))


def convert_source(source: Array, target: Array, name: str) -> Array:
    """Return the values of `source` in the library and dtype of `target`."""
    check_castable(source, target, name)
    adapter = get_adapter(target) or NUMPY
    if adapter.name == "numpy":
        return adapter.convert_array(source).astype(target.dtype, copy=False)
    if isinstance(source, NUMPY.types) and get_dtype_name(source) == "float64":
        # A GPU cannot cast from float64.
        source = np.asarray(source, NUMPY.get_dtype(FLOAT_DTYPES[get_dtype_name(target)]))
    return adapter.convert_array(source).astype(target.dtype)


def filter_numpy_arrays(arrays: NamedArrays) -> NamedArrays:
    # Most trees have one library, which their few types show without a loop in Python.
    is_numpy = {issubclass(kind, NUMPY.types) for kind in set(map(type, arrays.values()))}
    if len(is_numpy) > 1:
        return {name: x for name, x in arrays.items() if isinstance(x, NUMPY.types)}
    return arrays if True in is_numpy else {}


def copy_overlapping_sources(sources: NamedArrays, targets: NamedArrays) -> NamedArrays:
    """Return `sources`, with a copy of each that a write to `targets` could change."""
    if not (written := filter_numpy_arrays(targets).values()):
        return sources
    arrays = [*written, *filter_numpy_arrays(sources).values()]
    if len({id(array) for array in arrays if array.flags.owndata}) == len(arrays):
        return sources
    get_byte_range = np.lib.array_utils.byte_bounds
    starts, ends = np.array(list(map(get_byte_range, written)), np.int64).T

    def overlaps_targets(source: Array) -> bool:
        start, end = get_byte_range(source) if isinstance(source, np.ndarray) else (0, 0)
        return bool(np.any((starts < end) & (start < ends)))

    return {name: x.copy() if overlaps_targets(x) else x for name, x in sources.items()}


def _requires_two_arguments(function: Renamer) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters) == 2


def _select_sources(
    targets: NamedArrays, sources: NamedArrays, source_names: Mapping[str, str]
) -> dict[str, Array]:
    for target, source in source_names.items():
        if targets[target].shape != sources[source].shape:
            source_label = f" `{source}`" if source not in ("", target) else ""
            raise Error(
                f"{describe_parameter(target)} has shape {targets[target].shape}, but its"
                f" source{source_label} has shape {sources[source].shape}"
            )
    return {target: sources[source] for target, source in source_names.items()}


def _have_equal_attribute(
    get_attribute: Callable[[Array], object], first: NamedArrays, second: NamedArrays
) -> bool:
    """Compare index by index, without a Python call for each array."""
    return list(map(get_attribute, first.values())) == list(map(get_attribute, second.values()))

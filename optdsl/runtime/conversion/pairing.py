"""Finds the parameter that each state of a source belongs to, and the order of its axes.

PyTorch's order of parameters and axes is never assumed to be ours. What names, shapes, modules and
weights leave ambiguous is an error.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from typing import NamedTuple

import numpy as np

from optdsl.arrays.protocol import format_dtype
from optdsl.compiler import Layout
from optdsl.diagnostics.errors import Error
from optdsl.runtime.conversion.sources import SourceParameter, convert_source_array
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import find_child

type Axes = tuple[int, ...]
_BFLOAT16_EPSILON = 2.0**-7


class PairedSource(NamedTuple):
    source: SourceParameter
    axes: Axes | None
    """The argument of `transpose` for the source's arrays, or None if they are in our layout."""


def pair_sources(
    sources: Sequence[SourceParameter],
    flattened: FlattenedTree,
    layout: Layout,
    names: Sequence[str] | None,
    axes: Mapping[str, Sequence[int]],
) -> dict[str, PairedSource]:
    """Return the sources that have a state, by parameter name."""
    if names is not None and (isinstance(names, str) or len(names) != len(sources)):
        raise Error(f"`names` is {names!r:.200}; expected a list of {len(sources)} names")
    matcher, pairs = _ParameterMatcher(flattened, layout, axes), dict[str, PairedSource]()
    for index, source in enumerate(sources):
        if not source.arrays:
            continue
        name = source.name if names is None else names[index]
        name = matcher.find_name(source, index) if name is None else name
        if name not in matcher.parameters:
            raise Error(f"the source has a state for `{name}`, which `params` lacks")
        if name in pairs:
            raise Error(f"the source has two states for `{name}`; expected 1")
        is_torch = source.library == "PyTorch"
        pairs[name] = PairedSource(source, matcher.find_axes(source, name) if is_torch else None)
    return pairs


class _ParameterMatcher:
    def __init__(
        self, flattened: FlattenedTree, layout: Layout, axes: Mapping[str, Sequence[int]]
    ) -> None:
        self._model, self._layout, self._axes = flattened.model, layout, axes
        self.parameters = dict(zip(flattened.spec.names, flattened.parameters, strict=True))
        self._paths = dict(zip(flattened.spec.names, flattened.spec.paths, strict=True))
        self._names_by_lengths = defaultdict[Axes, list[str]](list)
        for name, parameter in self.parameters.items():
            self._names_by_lengths[tuple(sorted(parameter.shape))].append(name)
        for glob in axes:
            if not any(fnmatchcase(name, glob) for name in self.parameters):
                raise Error(f"the glob `{glob}` of `axes` matches no parameter")

    def find_name(self, source: SourceParameter, index: int) -> str:
        shape = _get_source_shape(source)
        names = self._names_by_lengths[tuple(sorted(shape))]
        names = [name for name in names if self._list_fitting_axes(name, shape)]
        subject = f"the source's parameter {index} has shape {shape}"
        if not names:
            raise Error(f"{subject}, which fits no parameter of `params`")
        matches = names
        if len(names) > 1 and source.weights is not None:
            matches = [name for name in names if self._list_axes_by_weights(source, name)]
        if len(matches) != 1:
            raise Error(
                f"{subject}, which fits both `{names[0]}` and `{names[1]}`; pass `names`, with the"
                " name in `params` of each parameter in the order of the source's groups"
            )
        return matches[0]

    def find_axes(self, source: SourceParameter, name: str) -> Axes:
        shape, expected = _get_source_shape(source), tuple(self.parameters[name].shape)
        if not (candidates := self._list_fitting_axes(name, shape)):
            raise Error(
                f"the source's state of `{name}` has shape {shape}; expected {expected} in the"
                f" layout `{self._layout}`; if the axes have another order, pass `axes`"
            )
        matches = candidates
        if source.weights is not None:
            matches = self._list_axes_by_weights(source, name) or candidates
        if len(matches) != 1:
            raise Error(
                f"the source's state of `{name}` has shape {shape}, which the axis orders"
                f" {candidates[0]} and {candidates[1]} both turn into {expected}; pass the MLX"
                f" module as `params`, or the order, as in axes={{{name!r}: {candidates[0]}}}"
            )
        return matches[0]

    def _list_fitting_axes(self, name: str, shape: Axes) -> list[Axes]:
        """Orders that differ only in axes of length 1 count as one."""
        expected = tuple(self.parameters[name].shape)
        fitting = {
            tuple(axis for axis in axes if shape[axis] != 1): axes
            for axes in self._list_axes(name)
            if len(axes) == len(shape) and tuple(shape[axis] for axis in axes) == expected
        }
        return list(fitting.values())

    def _list_axes(self, name: str) -> list[Axes]:
        identity = tuple(range(self.parameters[name].ndim))
        for glob, axes in reversed(list(self._axes.items())):
            if fnmatchcase(name, glob) and len(axes) == len(identity):
                if set(axes) != set(identity):
                    raise Error(f"`axes` has {axes} for `{name}`; expected an order of {identity}")
                return [tuple(axes)]
        kernel = identity[2:]
        if self._layout == "torch" or len(identity) < (3 if self._layout == "mlx" else 2):
            return [identity]
        # Embeddings and stacked matrices can keep their order. PyTorch's transposed convolutions
        # have the inputs first.
        if self._layout == "jax":
            return [(*kernel, 1, 0), (*kernel, 0, 1), identity]
        convolution, transposed = (0, *kernel, 1), (1, *kernel, 0)
        for base in type(reduce(find_child, self._paths[name][:-1], self._model)).__mro__:
            if base.__module__.startswith("mlx.nn.") and base.__name__.startswith("Conv"):
                return [transposed if "Transpose" in base.__name__ else convolution]
        return [convolution, transposed, identity]

    def _list_axes_by_weights(self, source: SourceParameter, name: str) -> list[Axes]:
        parameter = self.parameters[name]
        is_rounded = format_dtype(parameter.dtype) != format_dtype(source.weights.dtype)

        def are_equal(actual: np.ndarray, expected: np.ndarray) -> bool:
            return np.allclose(actual, expected, _BFLOAT16_EPSILON * is_rounded, 1e-7 * is_rounded)

        def convert_weights(index: tuple[slice, ...]) -> list[np.ndarray]:
            return [convert_source_array(x[index], name) for x in (source.weights, parameter)]

        # Every order keeps the first element, so most parameters need not be read.
        if parameter.ndim and not are_equal(*convert_weights((slice(1),) * parameter.ndim)):
            return []
        actual, expected = convert_weights(())
        candidates = self._list_fitting_axes(name, actual.shape)
        matches = [axes for axes in candidates if are_equal(actual.transpose(axes), expected)]
        # Some conversions of a model transpose its matrices, which a square shape does not show.
        is_square = actual.shape == expected.shape == (len(actual),) * 2 if actual.ndim else False
        return [(1, 0)] if is_square and not matches and are_equal(actual.T, expected) else matches


def _get_source_shape(source: SourceParameter) -> Axes:
    """Factored states broadcast to the shape of their parameter."""
    shapes = [tuple(getattr(array, "shape", ())) for array in source.arrays.values()]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"one parameter of the source has states of shapes {shapes}") from None

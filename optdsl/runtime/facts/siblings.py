"""Finds the siblings of each parameter: the arrays whose names differ only after the last dot."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.protocol import Array, ArrayAdapter, get_dtype_name
from optdsl.compiler import LoweredRule, ParameterSpec, SiblingSpec
from optdsl.ir.labels import SIBLING_PREFIX
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.types import FLOAT_DTYPES
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import Tree, flatten_tree


def describe_siblings(model: Tree) -> dict[str, dict[str, SiblingSpec]]:
    """Return the non-empty floating-point arrays of `model`, by parent name and last component."""
    tree_spec, leaves = flatten_tree(model)
    tree_spec.check_distinct_names()
    siblings: dict[str, dict[str, SiblingSpec]] = {}
    for name, leaf in zip(tree_spec.names, leaves, strict=True):
        if (
            get_adapter(leaf)
            and all(leaf.shape)
            and (dtype := FLOAT_DTYPES.get(get_dtype_name(leaf)))
        ):
            parent, _, last = name.rpartition(".")
            siblings.setdefault(parent, {})[last] = SiblingSpec(tuple(leaf.shape), dtype)
    return siblings


def add_siblings(specs: Sequence[ParameterSpec], model: Tree) -> list[ParameterSpec]:
    siblings = describe_siblings(model)
    return [replace(x, siblings=siblings.get(x.name.rpartition(".")[0], {})) for x in specs]


def get_sibling_array(arrays: Mapping[str, Array], parameter_name: str, leaf: Node) -> Array:
    """Return the value of the sibling `leaf`. `arrays` has the model's leaves by name."""
    parent, separator, _ = parameter_name.rpartition(".")
    return arrays[parent + separator + leaf.label.removeprefix(SIBLING_PREFIX)]


def list_sibling_arrays(
    parameters: Sequence[SpecializedParameter], model: Tree
) -> list[tuple[int, Node, Array]]:
    """Return the parameter's index, the leaf and the model's array for each sibling read."""
    tree_spec, leaves = flatten_tree(model)
    arrays = dict(zip(tree_spec.names, leaves, strict=True))
    return [
        (parameter.index, leaf, get_sibling_array(arrays, parameter.spec.name, leaf))
        for parameter in parameters
        for leaf in _list_sibling_leaves(parameter.lowered)
    ]


def collect_sibling_tensors(
    parameters: Sequence[SpecializedParameter], flattened: FlattenedTree, adapter: ArrayAdapter
) -> dict[str, list[Array]]:
    """Return the siblings' values before the step, by leaf key and in the order of the leaves."""
    tensors: dict[str, list[Array]] = {}
    for index, leaf, array in list_sibling_arrays(parameters, flattened.model):
        assert leaf.storage
        array, dtype = adapter.convert_array(array), adapter.get_dtype(leaf.storage.array_dtype)
        if leaf.key not in tensors:
            tensors[leaf.key] = [None] * len(flattened.parameters)
        # The step may overwrite a NumPy array. MLX's `astype` returns another reference to the
        # buffer, which prevents its donation.
        tensors[leaf.key][index] = adapter.copy_array(array, dtype)
    return tensors


@functools.lru_cache(maxsize=256)
def _list_sibling_leaves(lowered: LoweredRule) -> list[Node]:
    return [x for x in lowered.program.get_leaves(Op.INPUT) if x.label.startswith(SIBLING_PREFIX)]

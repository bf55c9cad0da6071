"""The parameters and gradients of one step, as parallel lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, ArrayAdapter
from optdsl.trees.tree_spec import Tree, TreeSpec, assign_leaves, flatten_tree, select_leaves


@dataclass(slots=True)
class FlattenedTree:
    """The leaves that take part in a step, which replaces the items of `parameters`."""

    model: Tree
    """The caller's whole tree, which may have more leaves than `spec`."""
    spec: TreeSpec
    parameters: list[Array]
    gradients: list[Array]
    assign_to_model: Callable[[Sequence[Array]], None] | None = None
    """Stores new parameters in `model`. MLX can reuse an old buffer only after that."""

    @property
    def adapter(self) -> ArrayAdapter:
        """The adapter of the first parameter. Validation reports a leaf that is not an array."""
        return (get_adapter(self.parameters[0]) if self.parameters else None) or NUMPY

    def assign_parameters(self) -> None:
        if self.assign_to_model:
            self.assign_to_model(self.parameters)

    def select_leaves(self, indices: Sequence[int]) -> FlattenedTree:
        """Return some of the leaves. Their results are not assigned to `model`."""
        return FlattenedTree(
            self.model,
            self.spec.select_paths(indices),
            [self.parameters[index] for index in indices],
            [self.gradients[index] for index in indices],
        )


def pair_leaves(gradients: Tree, model: Tree, leaf_kind: str = "gradient") -> FlattenedTree:
    """Pair each leaf of `gradients` with the leaf of `model` at the same path."""
    spec, leaves = flatten_tree(gradients, leaf_kind, module_filter="none")
    parameters = select_leaves(spec, model, leaf_kind)
    return FlattenedTree(model, spec, parameters, leaves, partial(assign_leaves, spec, model))


def flatten_parameters(model: Tree) -> FlattenedTree:
    """Flatten `model` for a step without gradients. Each parameter is its own placeholder."""
    spec, leaves = flatten_tree(model)
    return FlattenedTree(model, spec, leaves, list(leaves))

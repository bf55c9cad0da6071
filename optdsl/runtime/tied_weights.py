"""A weight with several names takes one step, on the sum of their gradients.

The first name of a tie is its canonical name, under which it has its state. The others are aliases.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import is_torch_tensor
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.ir.types import DType
from optdsl.runtime.validation import (
    check_writable,
    describe_parameter,
    validate_float_array,
    validate_matching_array,
)
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import Tree, TreeSpec, assign_leaves, flatten_tree, unflatten_tree


class TiedWeights:
    """Merges the leaves of each tie before a step, and gives every alias the result after it."""

    def __init__(self, canonical_names: Mapping[str, str], unmerged: FlattenedTree) -> None:
        self._canonical_names, self._gradient_spec = canonical_names, unmerged.spec
        self._model_spec, self._model_leaves = flatten_tree(unmerged.model)
        self._model_spec.check_distinct_names()
        for name, canonical_name in canonical_names.items():
            self._check_alias(name, canonical_name)
        gradients: dict[str, list[Array]] = {}
        for name, gradient, parameter in zip(
            unmerged.spec.names, unmerged.gradients, unmerged.parameters, strict=True
        ):
            description = describe_parameter(name)
            if name not in self._model_spec.indices:
                raise Error(f"there is a gradient for `{name}`, which `parameters()` does not list")
            validate_float_array(parameter, None, description)
            adapter = get_adapter(parameter)
            validate_matching_array(gradient, parameter, adapter, f"the gradient of {description}")
            gradients.setdefault(canonical_names.get(name, name), []).append(gradient)
        merged_indices = {name: index for index, name in enumerate(gradients)}
        self._sources = {
            model_index: merged_indices[canonical_name]
            for name, model_index in self._model_spec.indices.items()
            if (canonical_name := canonical_names.get(name, name)) in merged_indices
        }
        """For each leaf of the model that the step changes, the index of its result."""
        model_indices = [self._model_spec.indices[name] for name in gradients]
        self.merged = FlattenedTree(
            unmerged.model,
            self._model_spec.select_paths(model_indices),
            [self._model_leaves[index] for index in model_indices],
            list(map(_sum_gradients, gradients.values())),
            # This must not refer to `self`, or a cycle would keep the gradients alive.
            partial(
                _assign_to_aliases,
                self._model_spec,
                unmerged.model,
                self._model_leaves,
                self._sources,
            ),
        )
        """One leaf for each tie and for each other parameter that has a gradient."""

    def build_result_tree(self) -> Tree:
        """Return the results, shaped like the gradients. An alias whose gradient is None gets its
        tie's result."""
        leaves, indices = list(self._model_leaves), self._model_spec.indices
        for model_index, source in self._sources.items():
            leaves[model_index] = self.merged.parameters[source]
        results = (leaves[indices[name]] for name in self._gradient_spec.names)
        return unflatten_tree(
            self._gradient_spec, results, unflatten_tree(self._model_spec, leaves)
        )

    def check_aliases_writable(self) -> None:
        """A NumPy array that `copy_to_aliases` writes may overlap only its own tie."""
        names, canonical_names = self._model_spec.names, self._canonical_names
        for model_index, source in self._sources.items():
            name, alias = names[model_index], self._model_leaves[model_index]
            if alias is self.merged.parameters[source] or is_torch_tensor(alias):
                continue
            check_writable([name], [alias])
            for other_name, other in zip(names, self._model_leaves, strict=True):
                is_untied = canonical_names.get(other_name) != canonical_names[name]
                if (
                    is_untied
                    and isinstance(other, np.ndarray)
                    and np.may_share_memory(alias, other)
                ):
                    check_writable([name, other_name], [alias, other])

    def copy_to_aliases(self) -> None:
        for model_index, source in self._sources.items():
            if (alias := self._model_leaves[model_index]) is not self.merged.parameters[source]:
                self.merged.adapter.write_array(alias, self.merged.parameters[source])

    def _check_alias(self, name: str, canonical_name: str) -> None:
        indices = self._model_spec.indices
        if name not in indices:
            message = f"`tied` names `{name}`, which is not a parameter"
            raise make_unknown_name_error(message, name, indices)
        alias, canonical = (self._model_leaves[indices[key]] for key in (name, canonical_name))
        actual = validate_float_array(alias, None, describe_parameter(name))
        expected = validate_float_array(canonical, None, describe_parameter(canonical_name))
        if actual is not expected or alias.shape != canonical.shape:
            raise Error(
                f"the tied parameters `{canonical_name}` and `{name}` differ in shape or dtype:"
                f" {expected} {canonical.shape} and {actual} {alias.shape}"
            )


def _assign_to_aliases(
    spec: TreeSpec,
    model: Tree,
    model_leaves: list[Array],
    sources: Mapping[int, int],
    results: Sequence[Array],
) -> None:
    """Every name of a tie must drop the old array before MLX can reuse its buffer."""
    for model_index, source in sources.items():
        model_leaves[model_index] = results[source]
    assign_leaves(spec, model, model_leaves)


def _sum_gradients(gradients: list[Array]) -> Array:
    """Sum in at least float32."""
    if len(gradients) == 1:
        return gradients[0]
    adapter = get_adapter(gradients[0])
    assert adapter
    float32 = adapter.get_dtype(DType.FLOAT32)
    first, *others = (adapter.copy_array(x, float32) if x.itemsize < 4 else x for x in gradients)
    return sum(others, first)

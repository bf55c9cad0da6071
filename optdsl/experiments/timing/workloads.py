"""Parameter shapes of typical models, and the weights and gradients that candidates start from."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.ir.types import DType
from optdsl.trees.tree_spec import Tree, flatten_tree

type Shape = tuple[int, ...]
# With weights this small, a typical update is visible even in bfloat16.
_WEIGHT_SCALE = 0.02


def _build_linear_layout(input_size: int, output_size: int) -> Tree:
    return {"weight": (output_size, input_size), "bias": (output_size,)}


def _build_norm_layout(width: int) -> Tree:
    return {"weight": (width,), "bias": (width,)}


def _build_transformer_block_layout(width: int) -> Tree:
    return {
        "norm1": _build_norm_layout(width),
        "attention": {
            "qkv": _build_linear_layout(width, 3 * width),
            "out": _build_linear_layout(width, width),
        },
        "norm2": _build_norm_layout(width),
        "mlp": {
            "up": _build_linear_layout(width, 4 * width),
            "down": _build_linear_layout(4 * width, width),
        },
    }


WORKLOADS: dict[str, Tree] = {
    "mlp": {
        "layers": [_build_linear_layout(*sizes) for sizes in ((784, 128), (128, 128), (128, 10))]
    },
    "lora": {"layers": [{"lora_a": (1024, 8), "lora_b": (8, 1024)} for _ in range(112)]},
    "gpt": {
        "tokens": {"weight": (50257, 384)},
        "positions": {"weight": (256, 384)},
        "blocks": [_build_transformer_block_layout(384) for _ in range(6)],
        "norm": _build_norm_layout(384),
    },
}
"""The layout of each standard workload: a tree whose leaves are shapes."""


def map_leaves(tree: Tree, function: Callable[[Any], Any]) -> Tree:
    """Apply `function` to each leaf. Only dicts and lists are containers, so a shape is a leaf."""
    if isinstance(tree, dict):
        return {key: map_leaves(child, function) for key, child in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(child, function) for child in tree]
    return function(tree)


def list_leaves(tree: Tree) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return leaves


def _remove_vectors(layout: Tree) -> Tree:
    if isinstance(layout, dict):
        return {key: pruned for key, child in layout.items() if (pruned := _remove_vectors(child))}
    if isinstance(layout, list):
        return [pruned for child in layout if (pruned := _remove_vectors(child))]
    return layout if len(layout) > 1 else None


class Workload:
    """Weights and gradients for a layout. They are created on first use, and never written."""

    def __init__(self, name: str, layout: Tree, dtype: DType) -> None:
        self.name, self.layout, self.dtype = name, layout, dtype
        self.shapes: list[Shape] = list_leaves(layout)
        self.element_count = sum(map(math.prod, self.shapes))
        self._converted_gradients: dict[object, list[list[Any]]] = {}

    @cached_property
    def matrices(self) -> "Workload":
        """This workload without its vectors, unless it has nothing else."""
        layout = _remove_vectors(self.layout)
        is_unchanged = not layout or layout == self.layout
        return self if is_unchanged else type(self)(self.name, layout, self.dtype)

    @property
    def names(self) -> list[str]:
        return list(flatten_tree(self.build_placeholders())[0].names)

    def build_tree(self, arrays: Iterable[Any]) -> Tree:
        remaining = iter(arrays)
        return map_leaves(self.layout, lambda _: next(remaining))

    def build_placeholders(self) -> Tree:
        """A tree of arrays that have the workload's shapes and take no memory."""
        zero = np.zeros((), NUMPY.get_dtype(self.dtype))
        return map_leaves(self.layout, lambda shape: np.broadcast_to(zero, shape))

    def export_array(self, array: Any) -> np.ndarray:
        """Copy one of this workload's arrays, or a slice of it, to a float32 NumPy array."""
        return np.array(array, np.float32)

    @cached_property
    def weights(self) -> list[Any]:
        return self._sample_normal(0, _WEIGHT_SCALE)

    def get_gradients(
        self, convert_array: Callable[[np.ndarray], Any] = np.asarray
    ) -> list[list[Any]]:
        """Three gradient sets: one for the first step, then a set and its negation to alternate.

        On one fixed gradient, some rules grow their steps until they overflow, and the averages
        of others decay into subnormal numbers, which are many times slower.
        """
        cache = self._converted_gradients
        if convert_array not in cache:
            cache[convert_array] = [list(map(convert_array, arrays)) for arrays in self._gradients]
        return cache[convert_array]

    @property
    def max_norm(self) -> float:
        """Half of the gradients' norm, so that clipping has an effect."""
        return math.sqrt(self.element_count) / 2

    @property
    def has_long_sums(self) -> bool:
        """Whether a naive float32 sum over one tensor is inaccurate.

        On the CPU, MLX's sum of the squares of `gpt`'s embedding is 4% too small.
        """
        return any(math.prod(shape) > 1 << 22 for shape in self.shapes)

    @cached_property
    def _gradients(self) -> list[list[Any]]:
        alternating = self._sample_normal(2, 1)
        return [self._sample_normal(1, 1), alternating, self._negate_arrays(alternating)]

    def _negate_arrays(self, arrays: list[Any]) -> list[Any]:
        return [np.asarray(-array) for array in arrays]

    def _sample_normal(self, seed: int, scale: float) -> list[Any]:
        generator, dtype = np.random.default_rng(seed), NUMPY.get_dtype(self.dtype)
        return [
            np.asarray(generator.standard_normal(shape, np.float32) * scale, dtype)
            for shape in self.shapes
        ]

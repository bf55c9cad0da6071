"""Infers each parameter's batch axes and role from the module that owns it, or else from its name.

Modules are recognized by their attributes, so no model library is imported.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from optdsl.compiler import Layout, Role
from optdsl.runtime.facts.names import find_layer_numbers, find_role_glob
from optdsl.trees.tree_spec import Tree, TreePath, TreeSpec, find_child

_CONVOLUTION_ATTRIBUTES = ("stride", "padding", "dilation", "kernel_size")
_CONTAINERS = ("Module", "Sequential", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList")
_POSITION_NAMES = ("pos", "wpe")


class InferredFacts(NamedTuple):
    batch_axes: dict[str, int]
    """By name. It lacks the parameters whose modules do not tell."""
    roles: dict[str, Role]
    layer_numbers: dict[str, int]
    """It lacks the parameters that are outside the numbered layers."""
    has_modules: bool


class _Leaf(NamedTuple):
    path: TreePath
    shape: tuple[int, ...]
    owner: Any
    """The innermost module that contains the leaf, or None."""


def infer_facts(
    model: Tree,
    spec: TreeSpec,
    arrays: list[Any],
    layout: Layout,
    needs_roles: bool,
    owners: Mapping[str, Any] | None = None,
) -> InferredFacts:
    """`spec` and `arrays` are those of the whole `model`, frozen parameters included.

    Without `needs_roles`, the result has neither roles nor layers. `owners` has each parameter's
    module by name, for modules that are not part of the tree, as PyTorch's are not.
    """
    leaves = {
        name: _Leaf(path, tuple(array.shape), owners[name] if owners else _find_owner(model, path))
        for name, path, array in zip(spec.names, spec.paths, arrays, strict=True)
        if hasattr(array, "shape")
    }
    roles: dict[str, Role] = {}
    layer_numbers = find_layer_numbers(leaves) if needs_roles else {}
    if needs_roles:
        roles = {name: _infer_role(name, x, name in layer_numbers) for name, x in leaves.items()}
        heads = _find_heads_by_shape(leaves, roles, layer_numbers, layout)
        roles.update(dict.fromkeys(heads, "head"))
    batch_axes = {
        name: count
        for name, leaf in leaves.items()
        if leaf.owner is not None and (count := _infer_batch_axes(leaf)) is not None
    }
    has_modules = any(leaf.owner is not None for leaf in leaves.values())
    return InferredFacts(batch_axes, roles, layer_numbers, has_modules)


def _find_owner(node: Tree, path: TreePath) -> Any:
    owner = None
    for key in path:
        if callable(getattr(type(node), "parameters", None)):
            owner = node
        node = find_child(node, key)
    return owner


def _infer_batch_axes(leaf: _Leaf) -> int | None:
    owner, rank = leaf.owner, len(leaf.shape)
    is_bias = rank == 2 and "bias" in str(leaf.path[-1])
    if rank != 3 and not is_bias:
        return None
    is_standard_layer = any(
        base.__module__.startswith(("mlx.nn.", "torch.nn.")) and base.__name__ not in _CONTAINERS
        for base in type(owner).__mro__
    )
    # Some models define a convolution that keeps nothing but its weight.
    has_convolution_name = type(owner).__name__.lower().endswith("conv1d")
    if (
        is_standard_layer
        or has_convolution_name
        or any(hasattr(owner, name) for name in _CONVOLUTION_ATTRIBUTES)
    ):
        return 0
    # Only a layer that multiplies by its weight can be quantized.
    weight_shape: tuple[int, ...] = getattr(find_child(owner, "weight"), "shape", ())
    is_stack = len(weight_shape) == 3 and _is_quantizable(owner)
    matrix_count = weight_shape[0] if is_stack else getattr(owner, "num_experts", None)
    return 1 if isinstance(matrix_count, int) and leaf.shape[0] == matrix_count else None


def _is_quantizable(module: Any) -> bool:
    return hasattr(type(module), "to_quantized") or "bits" in getattr(module, "__dict__", ())


def _is_embedding_module(module: Any) -> bool:
    """MLX's embeddings and their LoRA wrappers can also serve as a tied head."""
    return hasattr(type(module), "as_linear") or (
        hasattr(module, "embedding_dim") and hasattr(module, "max_norm")
    )


def _infer_role(name: str, leaf: _Leaf, is_in_layer: bool) -> Role:
    if _is_embedding_module(leaf.owner):
        return "embedding"
    role, _ = find_role_glob(name, is_in_layer)
    # Such as `embed_q`, a projection in DeepSeek's attention layers.
    is_projection = is_in_layer and (
        _is_quantizable(leaf.owner) or hasattr(leaf.owner, "in_features")
    )
    return "hidden" if role == "embedding" and is_projection else role


def _find_heads_by_shape(
    leaves: Mapping[str, _Leaf],
    roles: Mapping[str, Role],
    layer_numbers: Mapping[str, int],
    layout: Layout,
) -> list[str]:
    """Return the matrices that have the shape of a token embedding, and their biases."""
    hidden_names = defaultdict[tuple[int, ...], list[str]](list)
    table_shapes, last_layer = set(), max(layer_numbers.values(), default=0)
    for name, leaf in leaves.items():
        if len(leaf.shape) != 2:
            continue
        if roles[name] == "hidden" and layer_numbers.get(name, last_layer) == last_layer:
            hidden_names[leaf.shape[::-1] if layout == "jax" else leaf.shape].append(name)
        elif roles[name] == "embedding" and not any(x in name.lower() for x in _POSITION_NAMES):
            # A quantized table packs several elements of a row into one.
            is_quantized = _is_embedding_module(leaf.owner) and hasattr(leaf.owner, "bits")
            table_shapes.add((leaf.shape[0], leaf.owner.dims) if is_quantized else leaf.shape)
    heads = []
    for shape in table_shapes:
        names = hidden_names[shape]
        outer_names = [name for name in names if name not in layer_numbers]
        # A hidden size may equal the vocabulary's, which gives a block's matrices this shape.
        if len(names := outer_names or list(filter(_is_outside_blocks, names))) == 1:
            prefix, _, key = names[0].rpartition(".")
            has_bias = key in ("weight", "kernel") and f"{prefix}.bias" in leaves
            heads += [names[0], *[f"{prefix}.bias"] * has_bias]
    return heads


def _is_outside_blocks(name: str) -> bool:
    """Return whether the numbered component is the weight or its module, and not a block."""
    return not any(character.isdigit() for part in name.split(".")[:-2] for character in part)

"""Reads names, facts and convolution axes from a PyTorch module."""

from typing import NamedTuple

import torch
from torch import nn

from optdsl.diagnostics.errors import Error
from optdsl.runtime.facts.inference import InferredFacts, infer_facts
from optdsl.trees.tree_spec import flatten_tree

_WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ModuleDescription(NamedTuple):
    """It refers to no module, so an optimizer can be pickled without its model."""

    names: dict[torch.Tensor, str]
    """A tied weight has its first name."""
    facts: InferredFacts
    mlx_axes: dict[str, tuple[int, ...]]
    """For each convolution's weight, the permutation that gives MLX's layout."""


def check_initialized(name: str, parameter: torch.Tensor) -> None:
    if isinstance(parameter, nn.UninitializedParameter):
        raise Error(
            f"parameter `{name}` of a lazy module has no shape yet; run a forward pass before"
            " creating the optimizer"
        )


def describe_module(module: nn.Module) -> ModuleDescription:
    """The names omit DDP, `torch.compile` and activation checkpointing."""
    parameters, owners, mlx_axes = {}, {}, {}
    while isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) or any(
        hasattr(module, attribute) for attribute in _WRAPPER_ATTRIBUTES
    ):
        module = next(module.children())
    for path, parameter in module.named_parameters():
        name = ".".join(key for key in path.split(".") if key not in _WRAPPER_ATTRIBUTES)
        check_initialized(name, parameter)
        owner = module.get_submodule(path.rpartition(".")[0])
        parameters[name], owners[name] = parameter, owner
        spatial_axes = range(2, parameter.ndim)
        if spatial_axes and isinstance(owner, _CONVOLUTIONS):
            mlx_axes[name] = (0, *spatial_axes, 1)
        elif spatial_axes and isinstance(owner, _TRANSPOSED_CONVOLUTIONS):
            mlx_axes[name] = (1, *spatial_axes, 0)
    facts = infer_facts(parameters, *flatten_tree(parameters), "torch", True, owners)
    return ModuleDescription({x: name for name, x in parameters.items()}, facts, mlx_axes)

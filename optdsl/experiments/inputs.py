"""Find the `input` values that an optimizer requires at each update."""

from optdsl.api.optimizer import Optimizer
from optdsl.runtime.parameters import specialize_parameters
from optdsl.runtime.validation import build_parameter_specs
from optdsl.trees.flattened_tree import flatten_parameters
from optdsl.trees.tree_spec import Tree


def find_required_inputs(optimizer: Optimizer, params: Tree) -> dict[str, bool]:
    """Map each input that an update of `params` reads to whether it is a tensor."""
    specs = build_parameter_specs(flatten_parameters(params), optimizer.options)
    parameters = specialize_parameters(specs, optimizer.hyperparameters)
    return {name: is_tensor for p in parameters for name, is_tensor in p.lowered.inputs.items()}

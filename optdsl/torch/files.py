"""Saves and loads the state files that MLX and PyTorch share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from optdsl.api.optimizer import Optimizer
from optdsl.arrays.lookup import load_adapter
from optdsl.compiler import Layout
from optdsl.diagnostics.errors import Error
from optdsl.runtime.state import checkpoint
from optdsl.runtime.state.safetensors_io import FilePath, read_layout
from optdsl.runtime.state.tree import convert_state_tree, unescape_name
from optdsl.torch.binding import Binding
from optdsl.torch.checkpoints import format_header, join_state_dict, permute_states
from optdsl.torch.groups import Group
from optdsl.torch.state_views import ParameterState


def save_state_file(
    binding: Binding, groups: Sequence[Group], path: FilePath, layout: Layout
) -> None:
    header, states = binding.export_state()
    for name, axes in _select_permutations(binding, list(states), layout).items():
        states[name] = permute_states(name, states[name], binding.model[name].shape, axes)
    writer = _create_plain_optimizer(binding, groups, layout)
    writer.load_state_dict(join_state_dict(header, binding.list_names(), states)[0], verify=False)
    writer.save_state(path)


def load_state_file(binding: Binding, groups: Sequence[Group], path: FilePath) -> dict[str, Any]:
    """Load the file into a new `binding`. Returns the arguments that its run assigned, by key."""
    binding.synchronize_groups(groups)
    layout = read_layout(path)
    reader = _create_plain_optimizer(binding, groups, layout)
    old_values = reader.hyperparameters.values
    reader.load_state(path)
    saved = checkpoint.parse_state_dict(reader.hyperparameters.name, reader.state_dict())
    saved.replace_tree(convert_state_tree(saved.tree, load_adapter("torch")))
    states = {
        unescape_name(key): dict(ParameterState(saved, key, slot))
        for key, slot in saved.get_slots().items()
    }
    for name in sorted(states.keys() - binding.model.keys()):
        raise Error(
            f"`{path}` has a state for `{name}`; expected one of this optimizer's parameter names,"
            f" such as `{next(iter(binding.model))}`. Pass the module, or pairs (name, parameter)"
        )
    for name, axes in _select_permutations(binding, list(states), layout).items():
        shape = [binding.model[name].shape[axis] for axis in axes]
        inverse_axes = list(map(axes.index, range(len(axes))))
        states[name] = permute_states(name, states[name], shape, inverse_axes)
    binding.import_state(format_header(saved, binding.list_names()), states)
    return {key: x for key, x in reader.hyperparameters.values.items() if x != old_values.get(key)}


def _create_plain_optimizer(binding: Binding, groups: Sequence[Group], layout: Layout) -> Optimizer:
    """The file records the first group's arguments, and a load warns if they differ."""
    rule = binding.core.rule_hyperparameters
    for key, value in zip(
        binding.schema.keys.values(), binding.schema.read_values(groups[0]), strict=True
    ):
        rule = rule.restore_value(key, value, None)
    return Optimizer(rule, replace(binding.core.options, layout=layout))


def _select_permutations(
    binding: Binding, names: Sequence[str], layout: Layout
) -> dict[str, tuple[int, ...]]:
    """Return the order of the axes in `layout` for each parameter for which that differs."""
    own_layout = binding.core.options.layout
    if layout == own_layout:
        return {}
    if (own_layout, layout) != ("torch", "mlx"):
        raise Error(f'the state file\'s `layout` is {layout!r}; expected "{own_layout}" or "mlx"')
    if binding.module:
        return {name: axes for name in names if (axes := binding.module.mlx_axes.get(name))}
    for name in (name for name in names if binding.model[name].ndim > 2):
        raise Error(
            f"`{name}` may be a convolution's weight, whose axes have another order in MLX; create"
            " the optimizer with the module"
        )
    return {}

"""Translates between PyTorch's parameter groups and a rule's arguments."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optdsl.diagnostics.errors import Error, OptdslWarning
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import GROUP_OPTION_NAMES, validate_option
from optdsl.torch.checkpoints import HEADER_KEY

type Group = dict[str, Any]

_BETAS = ("beta1", "beta2")
_FALLBACK_RATES = ("adam_lr", "adamw_lr")
"""The learning rate that a matrix rule uses for the other parameters."""
_PYTORCH_ARGUMENTS = (
    *("lr", "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "amsgrad"),
    *("centered", "maximize", "decoupled_weight_decay", "differentiable"),
    *("etas", "step_sizes", "ns_coefficients"),
)
"""A group may have any other key, as in PyTorch, but ignoring one of these would be an error."""


class GroupSchema:
    """A group has each argument under its shortest name, except that `betas` holds two."""

    def __init__(self, hyperparameters: Hyperparameters) -> None:
        self._hyperparameters = hyperparameters
        self.keys = {hyperparameters.get_short_name(key): key for key in hyperparameters.signature}
        """The key of each argument, by its name in a group."""
        self._accepts_betas = all(map(self.keys.__contains__, _BETAS)) and "betas" not in self.keys
        # A cyclic scheduler changes `betas` if the defaults have it, and otherwise `momentum`.
        self._shows_betas = self._accepts_betas and "momentum" not in self.keys
        self._aliases = _BETAS if self._shows_betas else ("betas",) * self._accepts_betas
        self._fallback_rates = {
            name: value
            for name in _FALLBACK_RATES
            if isinstance(value := self.create_defaults().get(name), float)
        }

    def create_defaults(self) -> Group:
        """None stands for a default that is an expression."""
        values = self._hyperparameters.values
        defaults: Group = {name: values.get(key) for name, key in self.keys.items()}
        if self._shows_betas:
            defaults["betas"] = tuple(map(defaults.pop, _BETAS))
        return defaults

    def normalize_group(self, group: Group) -> None:
        """Spell the betas of `group` as the defaults do. Raises for an argument of another rule."""
        for name in _PYTORCH_ARGUMENTS:
            is_known = name in self.keys or (name == "betas" and self._accepts_betas)
            if not is_known and group.get(name):
                raise Error(
                    f"a parameter group sets `{name}` = {group[name]!r}, but"
                    f" `{self._hyperparameters.name}` has no such argument; expected one of"
                    f" {', '.join(self.create_defaults())}"
                )
        self._normalize_betas(group)

    def _normalize_betas(self, group: Group) -> None:
        if self._shows_betas:
            pairs = zip(_BETAS, _get_betas(self.create_defaults() | group), strict=True)
            group["betas"] = tuple(group.pop(name, beta) for name, beta in pairs)
        elif self._accepts_betas and "betas" in group:
            group.update(zip(_BETAS, _get_betas(group), strict=True))
            del group["betas"]

    def read_values(self, group: Group) -> list[Any]:
        """Return the value of each of `keys`. A scheduler may write a tensor in place."""
        if not group.keys().isdisjoint(self._aliases):
            # With both spellings in the group, an edit of one of them would be ignored.
            self._normalize_betas(group)
        if self._shows_betas and "betas" in group:
            beta1, beta2 = _get_betas(group)
            group = {**group, "beta1": beta1, "beta2": beta2}
        values = list(map(group.get, self.keys))
        if _PLAIN_TYPES.issuperset(map(type, values)):
            return values
        return list(map(_freeze_value, values))

    def warn_about_unscheduled_rates(self, groups: Sequence[Group]) -> None:
        """PyTorch's schedulers, which add `initial_lr` to a group, change only its `lr`."""
        for name, value in self._fallback_rates.items():
            if any("initial_lr" in group and group.get(name) == value for group in groups):
                warnings.warn(
                    f"a scheduler changes only `lr`, so `{name}` of `{self._hyperparameters.name}`"
                    f" stays {value}; pass a schedule for it, as in {name}=std.cosine({value},"
                    " step_count)",
                    OptdslWarning,
                    stacklevel=1,
                )

    def write_values(self, group: Group, values: Mapping[str, Any]) -> None:
        """Set arguments by key."""
        group.update({name: values[key] for name, key in self.keys.items() if key in values})
        self._normalize_betas(group)

    def export_group(self, group: Group) -> Group:
        """Omit the options and the schedules, which a loaded run takes from its constructor."""
        options = self.read_options(group)
        return {name: x for name, x in group.items() if name not in options and not callable(x)}

    def merge_group(self, group: Group, saved: Group) -> Group:
        """Return `group` with the values of `saved`, but with its own parameters and names."""
        ignored_names = ("params", "param_names", HEADER_KEY)
        values = {name: x for name, x in saved.items() if name not in ignored_names}
        return group | copy.deepcopy(values)

    def read_options(self, group: Group) -> dict[str, Any]:
        names = (name for name in GROUP_OPTION_NAMES if name in group and name not in self.keys)
        return {name: validate_option(name, group[name]) for name in names}


_PLAIN_TYPES = frozenset((float, int, bool, str, tuple, type(None)))


def _freeze_value(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return tuple(value) if isinstance(value, list) else value


def _get_betas(group: Mapping[str, Any]) -> Any:
    if not isinstance(betas := group["betas"], (tuple, list)) or len(betas) != len(_BETAS):
        raise Error(f"`betas` is {betas!r}; expected the pair (beta1, beta2)")
    return betas

"""Names the tensors of PyTorch's parameter groups, and keeps a rule's arguments equal to theirs."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import is_, itemgetter
from typing import Any

from torch import Tensor

from optdsl.compiler.rule_features import reads_names
from optdsl.diagnostics.errors import OptdslWarning
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.torch.checkpoints import States, format_header, join_state_dict
from optdsl.torch.core import CoreOptimizer, NamedGroup
from optdsl.torch.groups import Group, GroupSchema
from optdsl.torch.modules import ModuleDescription, check_initialized
from optdsl.torch.state_views import StateView

_GET_PARAMETERS = itemgetter("params")


class Binding:
    """Groups are plain dicts that any code may change, so each step compares them with copies."""

    def __init__(
        self,
        hyperparameters: Hyperparameters,
        options: Options,
        seed: int | None,
        module: ModuleDescription | None,
        names: Mapping[Tensor, str],
    ) -> None:
        self._arguments, self.module = (hyperparameters, options, seed, module), module
        self.core = CoreOptimizer(hyperparameters, options, seed)
        self.schema = GroupSchema(hyperparameters)
        self.names = dict(names)
        self._removed_names: dict[Tensor, str] = {}
        """Those of the tensors that left the groups with a state, which they resume on return."""
        self.state = StateView(self.core.run_state, self.names, self.core.reset_state)
        self.model: dict[str, Tensor] = {}
        self.parameters: list[Tensor] = []
        """Those of all groups in order. Unlike `model`, it may have one twice."""
        self._group_sizes: list[int] = []
        self._group_values: list[list[Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has neither groups nor a state."""
        return Binding, (*self._arguments, self.names)

    def synchronize_groups(self, groups: Sequence[Group]) -> None:
        members = list(map(_GET_PARAMETERS, groups))
        sizes = list(map(len, members))
        if sizes != self._group_sizes or not all(
            map(is_, chain.from_iterable(members), self.parameters)
        ):
            self._bind_parameters(groups)
            self._group_sizes = sizes
        if (values := list(map(self.schema.read_values, groups))) != self._group_values:
            changes: dict[str, dict[int, Any]] = {}
            for index, pair in enumerate(zip(values, self._group_values, strict=True)):
                for key, new, old in zip(self.schema.keys.values(), *pair, strict=True):
                    if new != old:
                        changes.setdefault(key, {})[index] = new
            self.core.set_group_values(changes)
            self._group_values = values
            self.schema.warn_about_unscheduled_rates(groups)

    def list_names(self) -> list[str]:
        return [self.names[parameter] for parameter in self.parameters]

    def export_state(self, is_evaluating: bool = False) -> tuple[str, dict[str, dict[str, Tensor]]]:
        """Return the header, and the live tensors by parameter name."""
        with self.core.engine.lock:
            states = {self.names[x]: dict(state) for x, state in self.state.items()}
            return format_header(self.core.run_state, self.list_names(), is_evaluating), states

    def import_state(self, header: str, states: States) -> bool:
        """Copy a result of `export_state`, and return its `is_evaluating`."""
        flat, is_evaluating = join_state_dict(header, self.list_names(), states)
        self.core.load_state_dict(flat, verify=False)
        if states:
            # This checks the shapes, and converts the tensors to this optimizer's `state_dtype`.
            names = chain(states, *self.core.options.tied)
            self.core.init({name: self.model[name] for name in names if name in self.model})
        return is_evaluating

    def _bind_parameters(self, groups: Sequence[Group]) -> None:
        parameters = list(chain.from_iterable(map(_GET_PARAMETERS, groups)))
        known_names = (self.module.names if self.module else {}) | self._removed_names | self.names
        replaced = self._find_replaced_parameters(parameters, known_names)
        known_names |= {new: self.names[old] for new, old in replaced.items()}
        stateful_names = self._removed_names | {x: self.names[x] for x in self.state}
        names = self._choose_names(groups, known_names, stateful_names.values())
        model = {name: parameter for parameter, name in names.items()}
        for name, parameter in model.items():
            check_initialized(name, parameter)
        named_groups = [
            NamedGroup(frozenset(map(names.__getitem__, x["params"])), self.schema.read_options(x))
            for x in groups
        ]
        self.core.set_groups(named_groups, model, self.module.facts if self.module else None)
        for old in (old for new, old in replaced.items() if new.shape != old.shape):
            del self.state[old]
        self._removed_names = {x: name for x, name in stateful_names.items() if name not in model}
        self.names.clear()
        self.names.update(names)
        self.model, self.parameters = model, parameters
        self._group_values = [[None] * len(self.schema.keys) for _ in groups]

    def _find_replaced_parameters(
        self, parameters: list[Tensor], known_names: Mapping[Tensor, str]
    ) -> dict[Tensor, Tensor]:
        """Map each new tensor to the one that it has replaced, as when a model is sharded."""
        if len(parameters) != len(self.parameters):
            return {}
        present, pairs = set(parameters), zip(parameters, self.parameters, strict=True)
        return {new: old for new, old in pairs if old not in present and new not in known_names}

    def _choose_names(
        self, groups: Sequence[Group], known_names: Mapping[Tensor, str], reserved: Iterable[str]
    ) -> dict[Tensor, str]:
        """A tensor without a known name gets none of the `reserved` ones, which have a state."""
        names: dict[Tensor, str] = {}
        parameters = chain.from_iterable(map(_GET_PARAMETERS, groups))
        used_names = {*reserved, *(known_names[x] for x in parameters if x in known_names)}
        for group in groups:
            given_names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            if not (given_names or known_names.keys() >= set(group["params"])):
                self._warn_about_missing_names(group)
            for parameter in group["params"]:
                if (name := names.get(parameter) or known_names.get(parameter)) is None:
                    name = str(given_names.get(parameter, len(names)))
                    while name in used_names:
                        name += "'"
                    used_names.add(name)
                names[parameter] = name
        return names

    def _warn_about_missing_names(self, group: Group) -> None:
        engine = self.core.engine
        if "role" in group or engine.options.role:
            return
        if "role" in engine.resolver.read_facts:
            problem = (
                "role, which is `hidden` without a name, even for an embedding; pass the module,"
                " `named_parameters()`, or the option `role`"
            )
        elif reads_names(engine.hyperparameters.definitions.values()):
            problem = "name, but the tensors have none; pass the module or `named_parameters()`"
        else:
            return
        message = f"`{engine.hyperparameters.name}` reads each parameter's {problem}"
        warnings.warn(message, OptdslWarning, stacklevel=1)

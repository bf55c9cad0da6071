"""The mappings behind `Optimizer.hyper` and `Optimizer.param_groups`."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Protocol

from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.runtime.settings.group_keys import GroupKey
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import GROUP_OPTION_NAMES


class HyperparameterOwner(Protocol):
    @property
    def hyperparameters(self) -> Hyperparameters: ...

    def set_hyperparameter(self, name: str, value: object, glob: str | None = None) -> None: ...


class HyperparameterView(MutableMapping[str, Any]):
    """A live view of an optimizer's arguments, or of those that apply to one group."""

    def __init__(self, owner: HyperparameterOwner, glob: str | None = None) -> None:
        self._owner, self._glob = owner, glob

    def __getitem__(self, name: str) -> Any:
        hyperparameters, globs = (
            self._owner.hyperparameters,
            () if self._glob is None else (self._glob,),
        )
        options = (
            hyperparameters.group_options.get(self._glob, {}) if self._glob is not None else {}
        )
        return options[name] if name in options else hyperparameters.get_value(name, globs)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in GROUP_OPTION_NAMES and name not in self._owner.hyperparameters.aliases:
            raise Error(
                f"the option `{name}` cannot be assigned; create an optimizer that has it,"
                " and load the state into that"
            )
        self._owner.set_hyperparameter(name, value, self._glob)

    def __delitem__(self, name: str) -> None:
        raise Error(f"the argument `{name}` can be set, but not removed")

    def __iter__(self) -> Iterator[str]:
        hyperparameters = self._owner.hyperparameters
        return map(hyperparameters.get_short_name, hyperparameters.signature)

    def __len__(self) -> int:
        return len(self._owner.hyperparameters.signature)

    def __repr__(self) -> str:
        return repr(dict(self))


class ParamGroupsView(Mapping[GroupKey, HyperparameterView]):
    """A live view of an optimizer's `param_groups`."""

    def __init__(self, owner: HyperparameterOwner) -> None:
        self._owner = owner

    def __getitem__(self, key: GroupKey) -> HyperparameterView:
        hyperparameters = self._owner.hyperparameters
        if (glob := hyperparameters.find_group(key)) is None:
            message = f"`param_groups` has no group `{key}`"
            raise make_unknown_name_error(message, key, hyperparameters.groups)
        return HyperparameterView(self._owner, glob)

    def __setitem__(self, glob: str, value: object) -> None:
        raise Error(f"the group `{glob}` cannot be added or replaced; set its arguments one by one")

    def __delitem__(self, glob: str) -> None:
        raise Error(f"the group `{glob}` cannot be removed")

    def __iter__(self) -> Iterator[GroupKey]:
        hyperparameters = self._owner.hyperparameters
        functions = {name: p.function for name, p in hyperparameters.predicates.items()}
        return (functions.get(name) or name for name in hyperparameters.groups)

    def __len__(self) -> int:
        return len(self._owner.hyperparameters.groups)

    def __repr__(self) -> str:
        return repr(dict(self))

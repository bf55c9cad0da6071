"""The keys of `param_groups` that are functions of a parameter's name and array."""

from __future__ import annotations

__lazy_modules__ = ["pickle"]

import pickle
from collections.abc import Callable, Mapping
from typing import Any, Self

from optdsl.arrays.protocol import Array, get_dtype_name
from optdsl.diagnostics.errors import Error

type GroupFunction = Callable[[str, Array], object]
type GroupKey = str | GroupFunction
type _Outcomes = dict[tuple[str, tuple[int, ...], str], bool]


class GroupPredicate:
    """Calls its function once for each name, shape and dtype, so that no parameter changes group.

    A function that cannot be pickled, such as a lambda, is pickled as the outcomes so far.
    """

    def __init__(self, function: GroupFunction | None, outcomes: _Outcomes | None = None) -> None:
        self.function, self._outcomes = function, outcomes or {}

    @property
    def key(self) -> object:
        """Equal for two predicates of one function."""
        return self if self.function is None else self.function

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.function)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if not self._outcomes:
                raise Error(
                    f"a function in `param_groups` cannot be pickled ({error}); define it at the"
                    " top level of a module, or pickle the optimizer after `init` or an update"
                ) from None
            return GroupPredicate, (None, self._outcomes)
        return GroupPredicate, (self.function, self._outcomes)

    def match_parameter(self, group_name: str, name: str, parameter: Array) -> bool:
        key = name, tuple(parameter.shape), get_dtype_name(parameter)
        if key not in self._outcomes:
            description = f"the function `{group_name}` of `param_groups`"
            if self.function is None:
                raise Error(
                    f"{description} was not pickled, and has no outcome for `{name}` of shape"
                    f" {key[1]}; create a new optimizer, and load the state into it"
                )
            try:
                self._outcomes[key] = bool(self.function(name, parameter))
            except Exception as error:
                raise Error(
                    f"{description} raised {error!r:.200} for `{name}`;"
                    " expected a function of (name, parameter) that returns a Boolean"
                ) from error
        return self._outcomes[key]


class PredicateTable:
    """Names each function's group for messages and checkpoints, as in `<is_vector>`."""

    def __init__(self, predicates: Mapping[str, GroupPredicate]) -> None:
        self.predicates = dict(predicates)
        self._names = {predicate.key: name for name, predicate in predicates.items()}

    def add_function(self, function: GroupFunction) -> str:
        return self.add_predicate(GroupPredicate(function))

    def add_predicate(self, predicate: GroupPredicate) -> str:
        if (identity := predicate.key) not in self._names:
            function = predicate.function
            stem = str(getattr(function, "__name__", type(function).__name__)).strip("<>")
            is_used = f"<{stem}>" in self.predicates
            name = f"<{stem} {len(self.predicates) + 1}>" if is_used else f"<{stem}>"
            self._names[identity], self.predicates[name] = name, predicate
        return self._names[identity]

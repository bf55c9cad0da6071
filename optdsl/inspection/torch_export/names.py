"""Chooses Python names. A rule's own names change only if Python or a helper needs them."""

import keyword
from collections.abc import Sequence

from optdsl.compiler import Definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.torch_export.prelude_reader import list_global_names

_GENERATED_NAMES = """
    self context group global_state params param_names initial_lr defaults master_param
    check_arguments batch_axes role abs bool dict enumerate float len max min range slice super
    ValueError
"""
_METHOD_NAMES = (
    "tensor",
    "loss",
    "closure",
    "contexts",
    "state",
    "param",
    "grad",
    "step",
    "global_step",
    "schedule",
)
"""A function with one of these names would be hidden by a generated variable."""


class NameTable:
    """The language has separate namespaces for values and functions, and Python has one."""

    def __init__(self, definitions: Sequence[Definition]) -> None:
        self._reserved = {*keyword.kwlist, *_GENERATED_NAMES.split(), *list_global_names()}
        names = dict.fromkeys(name for x in definitions for name in _list_variables(x.declaration))
        self._taken = {*self._reserved, *names}
        self._variables = {
            name: self.create_name(name) for name in names if not self._is_usable(name)
        }
        self._taken.update(_METHOD_NAMES)
        self._functions = {x: self.create_name(x.declaration.name.text) for x in definitions}
        self._temporaries: dict[str, str] = {}

    def get_variable(self, name: str) -> str:
        return self._variables.get(name, name)

    def get_function(self, definition: Definition) -> str:
        return self._functions[definition]

    def get_temporary(self, name: str) -> str:
        """Return a variant of `name` that no variable or function of the rules has."""
        if name not in self._temporaries:
            self._temporaries[name] = self.create_name(name)
        return self._temporaries[name]

    def create_name(self, name: str) -> str:
        name = "x" * name.startswith("__") + name
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _is_usable(self, name: str) -> bool:
        # Python mangles a name with two leading underscores inside a class.
        return name not in self._reserved and not name.startswith("__")


def _list_variables(declaration: syntax.Declaration) -> list[str]:
    names = [parameter.name for parameter in declaration.parameters]
    for node in walk.iter_nodes(declaration):
        names += walk.list_assigned_names(node)
        if isinstance(node, syntax.StateStatement | syntax.Input):
            names.append(node.name)
    return [name.text for name in names]

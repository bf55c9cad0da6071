"""The live mappings behind `Optimizer.state`."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping

import torch
from torch import Tensor

from optdsl.arrays.protocol import get_dtype_name
from optdsl.diagnostics.errors import Error
from optdsl.ir.labels import is_metric_label
from optdsl.ir.nodes import STEP_LABEL
from optdsl.runtime.state.layout import PARAMETERS, SCALARS
from optdsl.runtime.state.storage import STATELESS
from optdsl.runtime.state.tree import OptimizerState, escape_name

SCALAR_PREFIX = "@"
"""Marks a counter or a scalar state other than `step`. A tensor state may have no axes too."""


class ParameterState(MutableMapping[str, Tensor]):
    """One parameter's states by label. A scalar is a view of the vector that holds it."""

    def __init__(self, state: OptimizerState, key: str, slot: int) -> None:
        self._entry: dict[str, Tensor] = state.tree[PARAMETERS][key]
        self._scalars = {
            label if label == STEP_LABEL else SCALAR_PREFIX + label: vector[slot]
            for label, vector in state.tree[SCALARS].items()
            if not is_metric_label(label)
        }

    def __getitem__(self, label: str) -> Tensor:
        return self._scalars[label] if label in self._scalars else self._entry[label]

    def __setitem__(self, label: str, value: Tensor) -> None:
        if label not in self:
            raise Error(f"the rule has no state `{label}`; expected one of {', '.join(self)}")
        expected = _describe_value(self[label])
        if (actual := _describe_value(value)) != expected:
            raise Error(f"the state `{label}` cannot be {actual}; expected {expected}")
        if label in self._scalars:
            self._scalars[label].copy_(value)
        else:
            self._entry[label] = value.detach()

    def __delitem__(self, label: str) -> None:
        raise Error(f"the state `{label}` cannot be removed; use `del optimizer.state[parameter]`")

    def __iter__(self) -> Iterator[str]:
        yield from self._scalars
        yield from (label for label in self._entry if label != STATELESS)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


class StateView(MutableMapping[Tensor, Mapping[str, Tensor]]):
    """The state of each parameter that has been updated. Deleting one resets it."""

    def __init__(
        self, state: OptimizerState, names: Mapping[Tensor, str], reset_state: Callable[[], None]
    ) -> None:
        self._state, self._names, self._reset_state = state, names, reset_state
        self._slots: tuple[object, dict[str, int]] = (None, {})

    def __contains__(self, parameter: object) -> bool:
        return self._get_key(parameter) in self._state.tree.get(PARAMETERS, ())

    def __getitem__(self, parameter: Tensor) -> MutableMapping[str, Tensor]:
        """As in PyTorch, the state is empty before the first update."""
        if parameter not in self:
            return {}
        if self._slots[0] is not self._state.version:
            self._slots = self._state.version, self._state.get_slots()
        key = self._get_key(parameter)
        return ParameterState(self._state, key, self._slots[1][key])

    def __setitem__(self, parameter: Tensor, values: Mapping[str, Tensor]) -> None:
        if not values:
            del self[parameter]
        elif parameter in self:
            self[parameter].update(values)
        else:
            raise Error("the parameter has no state to assign to; use `load_state_dict`")

    def __delitem__(self, parameter: Tensor) -> None:
        if parameter in self:
            self._state.remove_parameters({self._get_key(parameter)}, {})

    def __iter__(self) -> Iterator[Tensor]:
        return filter(self.__contains__, self._names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def clear(self) -> None:
        self._reset_state()

    def _get_key(self, parameter: object) -> str:
        name = self._names.get(parameter) if isinstance(parameter, Tensor) else None
        return "" if name is None else escape_name(name)


def _describe_value(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return f"a {get_dtype_name(value)} tensor of shape {tuple(value.shape)}"

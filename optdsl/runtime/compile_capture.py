"""Keeps an optimizer's hyperparameters changeable after `mx.compile` has traced its step.

A compiled function does not run Python again. It sees a change only through the arrays that it
captures with `inputs=opt.state`. So the state tree has a section, `compiled`, with

    settings<n>/<i>  constant `i` of traced executable `n`, replaced when an argument changes
    trace<i>         empty arrays whose ranks change whenever the function must be traced again

If a trace has not captured the state, it cannot see a change, and the change is rejected.
"""

from collections.abc import Sequence
from typing import Protocol

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.state.tree import COMPILED, OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree


class ConstantSource(Protocol):
    """An `Executable`, or anything else whose arrays depend on the hyperparameters."""

    parameters: Sequence[SpecializedParameter]

    def get_constants(self, hyperparameters: Hyperparameters) -> list[Array]: ...


class CompileCapture:
    def __init__(self) -> None:
        self.executables: list[ConstantSource] = []
        """Those that a compiled step may still run. Their constants are in the state."""
        self._has_inlined_values = False
        """A trace holds hyperparameter values as constants, so a change needs a new trace."""
        self._is_frozen = False
        """A trace that does not capture the state holds the values, so they cannot change."""
        self._traced_step_array: object = object()
        """The `step` that a trace left. `mx.compile` replaces it if it has captured the state."""
        self._retrace_count = 0

    def force_retrace(self, state: OptimizerState) -> None:
        """Make every function that captures `state` trace again at its next call.

        `mx.compile` traces again when an input's rank is new, even with `shapeless=True`. So the
        ranks of a few empty arrays are the octal digits of a counter.
        """
        # A state that has moved to NumPy keeps the marker, or it would match an empty state.
        if (adapter := state.adapter) and (not adapter.is_mutable or self._retrace_count):
            self._retrace_count += 1
            mx = load_adapter("mlx").module
            state.tree[COMPILED] = {
                f"trace{index}": mx.zeros((0,) * (1 + int(digit)), mx.int8)
                for index, digit in enumerate(f"{self._retrace_count:o}")
            }

    def capture_constants(
        self, executable: ConstantSource, hyperparameters: Hyperparameters, state: OptimizerState
    ) -> list[Array]:
        """Return the executable's constants as arrays of the state, which each call reads anew."""
        if executable not in self.executables:
            self.executables.append(executable)
        section, number = state.tree[COMPILED], self.executables.index(executable)
        return [
            section.setdefault(f"settings{number}/{index}", constant)
            for index, constant in enumerate(executable.get_constants(hyperparameters))
        ]

    def check_can_change(self, key: str, state: OptimizerState) -> None:
        """Raise if a compiled step would not see a new value of the argument `key`."""
        adapter, step = state.adapter, state.tree.get("step")
        is_uncaptured = self._is_frozen or step is self._traced_step_array
        if is_uncaptured or (adapter and adapter.is_traced([step])):
            raise Error(
                f"`{key}` cannot be changed, because a traced step has fixed its value. Change it"
                " outside the step, and compile `update` with inputs=opt.state, outputs=opt.state"
            )

    def apply_change(
        self, old: Hyperparameters, new: Hyperparameters, state: OptimizerState, recompiles: bool
    ) -> None:
        """Pass new hyperparameters to the compiled steps."""
        # A trace holds a schedule as operations, so another schedule needs another trace.
        if recompiles or self._has_inlined_values or _list_schedules(new) != _list_schedules(old):
            self.force_retrace(state)
        self._has_inlined_values = False
        if recompiles:
            self.executables = []
        section = state.tree.get(COMPILED, {})
        for number, executable in enumerate(self.executables):
            if f"settings{number}/0" in section:
                for index, constant in enumerate(executable.get_constants(new)):
                    section[f"settings{number}/{index}"] = constant

    def record_inlined_values(self, captures_state: bool = True) -> None:
        """Note that a trace has read hyperparameter values, not their arrays in the state."""
        self._has_inlined_values = True
        self._is_frozen |= not captures_state

    def detect_uncaptured_state(self, state: OptimizerState, flattened: FlattenedTree) -> None:
        """Before a step, freeze the values if the last trace has ended without capturing `step`."""
        if state.tree.get("step") is self._traced_step_array and (adapter := state.adapter):
            arrays = [state.tree, flattened.gradients, flattened.parameters]
            self._is_frozen |= not adapter.is_traced(arrays)

    def record_traced_step(
        self, state: OptimizerState, results: Sequence[Array], is_functional: bool
    ) -> None:
        """After a step inside a transformation, note how a later change can reach it."""
        if (adapter := state.adapter) and adapter.is_compile_trace(results):
            if is_functional:
                self._is_frozen = True
            else:
                self._traced_step_array = state.tree["step"]


def _list_schedules(hyperparameters: Hyperparameters) -> list[int]:
    """Return the identity of each schedule."""
    mappings = (hyperparameters.values, *hyperparameters.groups.values())
    return [id(value) for mapping in mappings for value in mapping.values() if callable(value)]

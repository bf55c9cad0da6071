"""Chooses the storage of each state from how the rule uses it. docs/memory.md lists the reasons."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from optdsl.ir.labels import is_global_label
from optdsl.ir.nodes import Node, Program, make_constant, make_elementwise
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.storage_format import INT4_POSITIVE, INT4_SIGNED, INT4_UNSIGNED, INT8, Storage
from optdsl.ir.types import make_symbolic_shape, multiply_extents
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.passes.storage.copies import find_displacements, find_weight_copies
from optdsl.passes.storage.recurrences import build_decay
from optdsl.passes.storage.signs import find_non_negative_states
from optdsl.passes.storage.usage import StateUsage

# A state with fewer elements, or with a smaller fraction of its parameter's, saves too little.
_MIN_ELEMENTS = 4096
_MIN_FRACTION = 1 / 256
# The rounding errors of a signed average accumulate over 1 / (1 - decay) steps, while its noise
# averages out. Above this decay, the errors of 4 bits would exceed the average itself.
_MAX_SIGNED_DECAY = 0.995


class StorageChoice(NamedTuple):
    storage: Storage | None
    """None for full precision."""
    reason: str = ""
    """What the rule does with the state, if that decides the storage."""


def choose_state_storage(
    program: Program,
    requested: Storage,
    param_values: Collection[Node],
    step_checks: Sequence[Node],
    test_condition: Callable[[Node], bool],
) -> dict[str, StorageChoice]:
    """Return the choice for each state, by label.

    `param_values` are all the values of `param` during the update, and `step_checks` are the
    requirements on scheduled arguments. `test_condition` evaluates a static condition, and the
    result is valid for all arguments and shapes that give those conditions the same outcomes.
    """
    selector = _StorageSelector(program, param_values, step_checks, test_condition)
    return {state.label: selector.choose_storage(state, requested) for state in selector.states}


class _StorageSelector:
    def __init__(
        self,
        program: Program,
        param_values: Collection[Node],
        step_checks: Sequence[Node],
        test_condition: Callable[[Node], bool],
    ) -> None:
        self._step_checks, self._test_condition = step_checks, test_condition
        self._shape = make_symbolic_shape(program.example_shape)
        self._next_values = {
            output.target: output.value
            for output in program.outputs
            if output.target.op is Op.STATE
        }
        live_program = eliminate_dead_code(program)
        self.states = [state for state in live_program.state_nodes if state.op is Op.STATE]
        full_size_values = {
            state: value
            for state, value in self._next_values.items()
            if state.is_tensor
            and self._has_parameter_size(state)
            and not is_global_label(state.label)
        }
        self._copies = find_weight_copies(full_size_values, param_values)
        self._displacements = find_displacements(
            program, full_size_values, self._copies, param_values
        )
        self._usage = StateUsage(live_program, self._next_values, self._copies)

    def choose_storage(self, state: Node, requested: Storage) -> StorageChoice:
        if reason := self._find_full_precision_reason(state):
            return StorageChoice(None, reason)
        if requested != INT4_SIGNED:
            return StorageChoice(requested)
        if reason := self._find_8_bit_reason(state):
            return StorageChoice(INT8, reason)
        if state not in self._non_negative_states:
            return StorageChoice(INT4_SIGNED, "may be negative")
        if state in self._usage.divisors:
            return StorageChoice(INT4_POSITIVE, "is never negative, and is a divisor")
        return StorageChoice(INT4_UNSIGNED, "is never negative")

    def _find_full_precision_reason(self, state: Node) -> str | None:
        if not state.is_tensor:
            return "is a scalar"
        if is_global_label(state.label):
            return "is global"
        if state in self._copies:
            return "is a copy of the weights"
        if state in self._displacements:
            return "is a sum from which the weights are recomputed"
        if not math.isfinite(state.value):
            return "starts at infinity"
        if self._usage.is_integer(state) and not self._usage.is_mask(state):
            return "has integer values"
        return None if state.shape == self._shape else self._find_other_shape_reason(state)

    def _find_other_shape_reason(self, state: Node) -> str | None:
        """Of the states without the parameter's shape, only large moving averages are narrowed."""
        is_full_size = self._has_parameter_size(state)
        if self._usage.is_decomposition_result(state):
            return "is the result of a matrix decomposition"
        if not is_full_size and state in self._usage.decomposed_values:
            return "feeds a matrix decomposition"
        decay = build_decay(state, self._next_values[state])
        if not decay or decay.binding_time is BindingTime.DATA or self._is_at_least(decay, 1):
            return "is not a moving average"
        if self._usage.is_gram_matrix(state):
            return "is a Gram matrix, which rounding could make indefinite"
        if is_full_size:
            return None
        if state in self._copies_of_any_shape:
            return "is computed from the weights"
        size, parameter_size = (
            Node(Op.LENGTH, extent=multiply_extents(shape)) for shape in (state.shape, self._shape)
        )
        relative_size = make_elementwise(Op.DIVIDE, size, parameter_size)
        is_large = make_elementwise(
            Op.AND,
            _build_lower_bound_test(size, _MIN_ELEMENTS),
            _build_lower_bound_test(relative_size, _MIN_FRACTION),
        )
        return None if self._test_condition(is_large) else "is small"

    def _find_8_bit_reason(self, state: Node) -> str | None:
        is_signed = state not in self._non_negative_states
        if self._usage.is_mask(state):
            return "is a mask"
        if state in self._usage.broadcast_values and not self._has_parameter_size(state):
            return "has one value for a whole row or column"
        if decay := build_decay(state, self._next_values[state]):
            if decay.is_tensor:
                return "has a decay that differs between elements"
            if self._is_at_least(decay, 1):
                return "is a running sum or extremum"
            if is_signed and self._is_at_least(decay, _MAX_SIGNED_DECAY):
                return f"is signed, and has a decay of at least {_MAX_SIGNED_DECAY}"
        if state in self._usage.subtracted_states:
            return "is an operand of a difference"
        if state in self._usage.preconditioned_states:
            return "is multiplied by a basis or a preconditioner"
        if state in self._usage.orthogonalized_states:
            return "is orthogonalized or decomposed"
        if is_signed and state in self._usage.divisors:
            return "is a divisor that may be negative"
        return None

    @cached_property
    def _non_negative_states(self) -> set[Node]:
        return find_non_negative_states(self._next_values, self._step_checks, self._test_condition)

    @cached_property
    def _copies_of_any_shape(self) -> set[Node]:
        return find_weight_copies({x: self._next_values[x] for x in self.states}, self._copies)

    def _has_parameter_size(self, state: Node) -> bool:
        return multiply_extents(state.shape) == multiply_extents(self._shape)

    def _is_at_least(self, decay: Node, bound: float) -> bool:
        """A decay that follows a schedule or the data is assumed to be smaller."""
        is_static = decay.binding_time <= BindingTime.ATTRIBUTE
        return is_static and self._test_condition(_build_lower_bound_test(decay, bound))


def _build_lower_bound_test(value: Node, bound: float) -> Node:
    return make_elementwise(Op.GREATER_EQUAL, value, make_constant(bound))

"""Errors that depend on array values, and so may arise in a compiled step where no Python runs."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optdsl.arrays.protocol import Array, ArrayAdapter, TraceKind
from optdsl.backends.registry import load_error_raiser, load_shape_pinner
from optdsl.compiler import MAX_STATUS, CheckedRule
from optdsl.diagnostics.errors import Error
from optdsl.diagnostics.render import escape_unprintable
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.state.tree import OptimizerState
from optdsl.runtime.validation import describe_parameter

_NON_FINITE_REASON = " was skipped, because it would store a NaN or an infinity for "
_INDEX_REASON = " was skipped, because an index is invalid for "


class NonFiniteError(Error):
    """With `check_finite=True`, a step would have stored a NaN or an infinity."""


class MessagePart(NamedTuple):
    phrases: Sequence[str]
    """If empty, the part is the value of `index` itself."""
    index: Array = 0


class StepFailure(NamedTuple):
    """A condition, and a message whose parts are selected by array values."""

    has_failed: Array
    message: Sequence[MessagePart]
    error_type: type[Error] = Error


def report_failures(
    failures: Sequence[StepFailure],
    state: OptimizerState,
    adapter: ArrayAdapter,
    trace_kind: TraceKind,
) -> None:
    """Raise for a failure now, or under a trace when the state's `step` is evaluated."""
    step = state.tree["step"]
    if trace_kind is not TraceKind.EAGER:
        # The caller adds 1, also for a skipped step.
        has_failed = functools.reduce(operator.or_, (f.has_failed for f in failures))
        step = step - has_failed.astype(step.dtype)
    for failure in failures:
        step = check_failure(failure, step, adapter, trace_kind)
    state.tree["step"] = step


def attach_failures(
    result: Array, state: OptimizerState, adapter: ArrayAdapter, trace_kind: TraceKind
) -> Array:
    """Return a `result` whose evaluation raises too, for a loop that evaluates only the weights."""
    pin_shapes = load_shape_pinner() if trace_kind is TraceKind.SHAPELESS else None
    if trace_kind is not TraceKind.COMPILE and not pin_shapes:
        return result
    dependent = adapter.module.depends(result, state.tree["step"])
    if pin_shapes:
        pin_shapes([result, state.tree["step"]], [dependent])
    return dependent


def check_failure(
    failure: StepFailure,
    step: Array,
    adapter: ArrayAdapter,
    trace_kind: TraceKind,
) -> Array:
    """Raise now if `failure` can be read. Otherwise return a `step` whose evaluation raises."""
    xp = adapter.module
    values = [failure.has_failed, *(part.index for part in failure.message)]
    if trace_kind is TraceKind.EAGER or not adapter.is_compile_trace(values):
        if failure.has_failed:
            parts = ((part.phrases, int(part.index)) for part in failure.message)
            message = "".join(phrases[index] if phrases else str(index) for phrases, index in parts)
            raise failure.error_type(message)
        return step
    scalars = [xp.asarray(value).astype(xp.int32) for value in values]
    is_compiled = trace_kind.is_compile
    if is_compiled and (add_raise_node := load_error_raiser()):
        phrases = [list(map(escape_unprintable, part.phrases)) for part in failure.message]
        return add_raise_node(step, scalars, phrases)
    # Among MLX's own operations, inverting a singular matrix is one that raises for a value.
    matrix = xp.stop_gradient(scalars[0] == 0).astype(xp.float32).reshape(1, 1)
    return xp.where(xp.linalg.inv(matrix, stream=xp.cpu).reshape(()) > 0, step, step)


class FiniteCheck:
    """Decodes the status output of `check_finite=True` and of the checks of run-time indices."""

    def __init__(
        self, parameters: Sequence[SpecializedParameter], slots: dict[str, int], check_finite: bool
    ) -> None:
        self._error_type = NonFiniteError if check_finite else Error
        self._reasons = [_NON_FINITE_REASON if check_finite else _INDEX_REASON]
        self._causes = ["the cause is on another rank"]
        self._names = ["a parameter"] * len(slots)
        self._first_cause_indices = np.zeros(len(slots), np.int32)
        indices: dict[CheckedRule, int] = {}
        for parameter in parameters:
            rule = parameter.lowered
            assert isinstance(rule, CheckedRule)
            if rule not in indices:
                indices[rule] = len(self._causes)
                self._causes += rule.causes
                self._reasons += [_INDEX_REASON] * len(rule.index_checks)
                self._reasons += [_NON_FINITE_REASON] * (len(self._causes) - len(self._reasons))
            self._names[slots[parameter.key]] = describe_parameter(parameter.spec.name)
            self._first_cause_indices[slots[parameter.key]] = indices[rule]

    def decode_statuses(self, statuses: Array, step: Array, xp: Any) -> StepFailure:
        """A global reduction spreads a NaN, so the parameter with the earliest cause is named."""
        slot, status = xp.argmax(statuses), xp.array(xp.max(statuses), xp.int32)
        first_cause_index = xp.take(xp.array(self._first_cause_indices), slot)
        cause_index = xp.where(status > 0, first_cause_index + MAX_STATUS - status, 0)
        message = [
            MessagePart(["update "]),
            MessagePart([], step + 1),
            MessagePart(self._reasons, cause_index),
            MessagePart(self._names, slot),
            MessagePart([": "]),
            MessagePart(self._causes, cause_index),
        ]
        return StepFailure(xp.any(statuses != 0), message, self._error_type)

"""Compares the ranks' steps before any of them writes a weight or a state.

An eager step compares them on the host and raises. A cached `mx.compile` trace runs no Python, so a
compiled step compares them in its graph, and the result is a condition for the rest of the step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import Array
from optdsl.diagnostics.errors import Error
from optdsl.runtime.compile_capture import CompileCapture
from optdsl.runtime.distributed.collectives import Communicator
from optdsl.runtime.distributed.partition import Partition
from optdsl.runtime.distributed.signature import (
    Description,
    Field,
    Signature,
    describe_arguments,
    describe_call,
    describe_options,
)
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.schedules import evaluate_schedule, get_step_count
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.tree import OptimizerState
from optdsl.runtime.step_errors import MessagePart
from optdsl.runtime.step_function import accepts_int_step

_SCHEDULE_TOLERANCE = 1e-5
"""Relative. Different machines may round a schedule's operations differently."""
_UPDATE = "the update"


class _ArgumentDigest:
    """A compiled step captures this like an executable's constants, and so sees assignments."""

    parameters: Sequence[SpecializedParameter] = ()

    def __init__(self) -> None:
        self._cached: tuple[Hyperparameters | None, Description] = (None, Description({}))

    def get_description(self, hyperparameters: Hyperparameters) -> Description:
        if self._cached[0] is not hyperparameters:
            self._cached = (hyperparameters, describe_arguments(hyperparameters))
        return self._cached[1]

    def get_constants(self, hyperparameters: Hyperparameters) -> list[Array]:
        return [load_adapter("mlx").module.array(self.get_description(hyperparameters).word)]


class Consensus:
    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._argument_digest = _ArgumentDigest()

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Send an error to the other ranks, if they are waiting for this rank's header."""
        self._communicator.is_header_due = True
        try:
            yield
        except Exception:
            if self._communicator.is_header_due:
                self._communicator.check_ranks_match(None, _UPDATE)
            raise
        finally:
            self._communicator.end_step()

    def compare_steps(
        self,
        partition: Partition,
        state: OptimizerState,
        hyperparameters: Hyperparameters,
        options: Options,
        capture: CompileCapture | None,
    ) -> None:
        """`capture` is None if a compiled step would not see a later change of an argument."""
        communicator, digest = self._communicator, self._argument_digest
        call = "an evaluation" if partition.is_evaluation else "an update"
        call += f" of {state.adapter and state.adapter.name} arrays by `{hyperparameters.name}`"
        signature: Signature = {
            **partition.signature,
            Field.ARGUMENTS: digest.get_description(hyperparameters),
            Field.OPTIONS: describe_options(options),
        }
        values = _evaluate_python_schedules(
            partition, state, hyperparameters, communicator.is_traced
        )
        if communicator.is_traced:
            words = {Field.STEP: state.tree["step"]}
            if capture:
                (words[Field.ARGUMENTS],) = capture.capture_constants(
                    digest, hyperparameters, state
                )
            communicator.compare_in_graph({**signature, Field.CALL: describe_call(call)}, words)
            self._compare_values_in_graph(values)
            return
        step = Description({"`step`": str(int(state.tree["step"]))})
        communicator.check_ranks_match(call, _UPDATE, {**signature, Field.STEP: step})
        self._compare_values_on_host(values)
        communicator.is_header_due = True

    def compare_empty_steps(self) -> None:
        call = "an update without gradients"
        if self._communicator.is_traced:
            self._communicator.compare_in_graph({Field.CALL: describe_call(call)}, {})
        else:
            self._communicator.check_ranks_match(call, _UPDATE)

    def _compare_values_on_host(self, values: dict[str, Any]) -> None:
        if not values:
            return
        rows = self._communicator.all_gather_floats(list(values.values()))
        for rank, index in np.argwhere(~np.isclose(rows, rows[0], _SCHEDULE_TOLERANCE, 0)):
            raise Error(
                f"ranks 0 and {rank} disagree in {_UPDATE}: {list(values)[index]} is"
                f" {rows[0, index]} on rank 0 and {rows[rank, index]} on rank {rank}"
            )

    def _compare_values_in_graph(self, values: dict[str, Any]) -> None:
        if values:
            mx = load_adapter("mlx").module
            vector = mx.stack([mx.array(value, mx.float32) for value in values.values()])
            rows = self._communicator.all_gather(vector)
            are_close = mx.allclose(rows, rows[0], _SCHEDULE_TOLERANCE, 0, equal_nan=True)
            reason = MessagePart(["the ranks disagree in the value of a schedule"])
            self._communicator.add_failure(~are_close, reason)


def _evaluate_python_schedules(
    partition: Partition, state: OptimizerState, hyperparameters: Hyperparameters, is_traced: bool
) -> dict[str, Any]:
    """Return this step's value of each scheduled argument that `describe_arguments` cannot show."""
    values, value_cache = {}, {}
    for globs, key, counter_label in partition.scheduled_arguments:
        schedule = hyperparameters.get_values(globs)[key]
        if callable(schedule) and not accepts_int_step(schedule):
            if (cache_key := (id(schedule), counter_label)) not in value_cache:
                step = get_step_count(state, counter_label)
                value_cache[cache_key] = evaluate_schedule(schedule, key, step, is_traced)
            name = " of ".join([f"the schedule of `{key}`", *map(repr, globs)])
            values[name] = value_cache[cache_key]
    return values

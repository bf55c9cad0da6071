"""`join_schedules`, which switches from one schedule to the next at given steps."""

import operator
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from optdsl.api.initializer import Initializer
from optdsl.api.rules import Rule, std
from optdsl.api.schedule import JoinedSchedule, ScheduleFunction
from optdsl.diagnostics.errors import Error
from optdsl.runtime.settings.values import convert_to_float

_MAX_STEP = 2**31 - 1


def join_schedules(
    schedules: Iterable[ScheduleFunction | float], boundaries: Iterable[int]
) -> JoinedSchedule:
    """Each schedule after the first starts at its boundary, and counts its steps from there.

    A number stands for a constant schedule.
    """
    try:
        items, steps = list(schedules), list(map(operator.index, boundaries))
    except TypeError:
        raise Error(
            "`join_schedules` takes a list of schedules and a list of integers,"
            f" not {schedules!r:.100} and {boundaries!r:.100}"
        ) from None
    if len(steps) != len(items) - 1:
        raise Error(
            "`join_schedules` needs one boundary fewer than schedules,"
            f" not {len(steps)} for {len(items)}"
        )
    if any(later < earlier for earlier, later in pairwise([0, *steps, _MAX_STEP])):
        raise Error(f"`boundaries` must increase, from 0 to below 2^31, but they are {steps}")
    return JoinedSchedule(list(map(_convert_to_schedule, items)), steps)


def _convert_to_schedule(value: Any) -> ScheduleFunction:
    if isinstance(value, Rule):
        raise Error(f"`{value.name}` is a rule; call it, as in {value.name}(...)")
    if isinstance(value, Initializer):
        raise Error(f"`{value}` is an initializer, not a schedule")
    if not callable(value):
        value = std.constant_schedule(convert_to_float(value, "an item of `schedules`"))
    schedule: ScheduleFunction = value
    return schedule

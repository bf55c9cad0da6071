"""Evaluates scheduled arguments at the step counter that each of them follows."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optdsl.arrays.lookup import get_adapter, load_adapter
from optdsl.arrays.protocol import Array, is_real_scalar
from optdsl.backends.registry import create_scalar_function
from optdsl.compiler import ParameterSpec, PassOptions, build_requirement_program, plan_model
from optdsl.diagnostics.errors import Error
from optdsl.ir.nodes import STEP_LABEL, Node, collect_ancestors, make_elementwise
from optdsl.ir.ops import COMPARISON_OPS, BindingTime, Op
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.values import convert_to_float
from optdsl.runtime.state.tree import SCALARS, STEP_COUNTERS, OptimizerState
from optdsl.runtime.step_function import accepts_int_step

_MAX_ROUNDING_ERROR = 2.0**-20


def get_step_count(state: OptimizerState, counter_label: str) -> Array:
    """Return a counter's value. A wrapped optimizer may run less often than its wrapper."""
    if counter_label == STEP_LABEL:
        return state.tree["step"]
    counts = state.tree.get(SCALARS, {}).get(counter_label)
    local_count = state.tree["step"] * 0 if counts is None else counts.max()
    shared_count = state.tree.get(STEP_COUNTERS, {}).get(counter_label)
    if shared_count is None or not state.adapter:
        return local_count
    return state.adapter.module.maximum(local_count, shared_count)


def infer_step_counter(state: OptimizerState, key: str) -> str:
    """Return the counter of an argument from the state alone: `inner.lr` follows `inner/step`."""
    calls = key.split(".")[:-1]
    labels = ("/".join([*calls[:depth], STEP_LABEL]) for depth in range(len(calls), 0, -1))
    known_labels = {*state.tree.get(SCALARS, {}), *state.tree.get(STEP_COUNTERS, {})}
    return next((label for label in labels if label in known_labels), STEP_LABEL)


def evaluate_schedule(
    schedule: Callable[[Any], Any], key: str, step: Array, is_traced: bool
) -> Any:
    """Return the value of the argument `key`: a float, or a scalar array under a trace."""
    description, adapter = f"the schedule of `{key}`", get_adapter(step)
    if not is_traced and (accepts_int_step(schedule) or not adapter or adapter.name != "mlx"):
        step = int(step)
    try:
        value = _call_schedule(schedule, step)
    except Error:
        raise
    except Exception as error:
        advice = "; under mx.compile it must be made of MLX operations" * is_traced
        raise Error(f"{description} failed: {error!r}{advice}") from error
    if is_traced and get_adapter(value) is adapter and is_real_scalar(value):
        return value.reshape(())
    if math.isnan(number := convert_to_float(value, f"the value of {description}")):
        raise Error(f"{description} returned NaN")
    return number


def remove_negative_rounding_error(value: Any) -> Any:
    """Return 0 for a value just below it, which would fail `require lr >= 0`.

    MLX's `linear_schedule(start, 0, steps)` can end there, by the rounding of `start` in float32.
    """
    is_rounding_error = (value < 0) & (value > -_MAX_ROUNDING_ERROR)
    if adapter := get_adapter(value):
        return adapter.module.where(is_rounding_error, 0, value)
    return 0.0 if is_rounding_error else value


def guard_switch_points(
    key: str,
    scheduled: Mapping[str, Array],
    arguments: Mapping[str, float],
    parameters: Sequence[SpecializedParameter],
) -> Array:
    """Return the traced argument `key`, which has no derivative where a comparison changes.

    The branch that `weight_decay != 0` takes at 0 ignores the argument, so its derivative would be
    wrong. That raises, or makes the derivative NaN if the transformation hides the value.
    """
    adapter, value = load_adapter("mlx"), scheduled[key]
    xp = adapter.module
    for node, spec in _find_comparisons(key, parameters).items():
        are_different = make_elementwise(Op.NOT_EQUAL, *node.operands)
        test_program = build_requirement_program(
            are_different, spec.add_layer_values(arguments), spec.shape
        )
        (plan,) = plan_model((test_program,), PassOptions(float32_scalars=True))
        test_equality = create_scalar_function(plan, {}, "mlx")
        constants = {name: xp.stop_gradient(xp.asarray(x)) for name, x in scheduled.items()}
        point = constants[key]
        # `lr * weight_decay` can be 0 for every `lr`.
        is_equal, stays_equal = (
            xp.asarray(test_equality(0, constants | {key: x})) != 0 for x in (point, point + 1)
        )
        is_switch_point = is_equal & ~stays_equal
        if adapter.is_compile_trace([is_switch_point]):
            # The root's derivative is infinite only at 0.
            value = value + 0 * xp.where(is_switch_point, value - point, 1).sqrt()
        elif is_switch_point:
            raise Error(
                f"`{key}` has no derivative at {point.item():g}, where the comparison at"
                f" {node.span} changes its outcome; use a slightly different value"
            )
    return value


def _find_comparisons(
    key: str, parameters: Sequence[SpecializedParameter]
) -> dict[Node, ParameterSpec]:
    """Return the comparisons that read the argument `key` and no counter, outside `require`."""
    specs = {parameter.lowered: parameter.spec for parameter in parameters}
    return {
        node: spec
        for lowered, spec in specs.items()
        for program in filter(None, (lowered.program, lowered.evaluation_program))
        for node in collect_ancestors(program.get_roots())
        if node.op in COMPARISON_OPS and node.span and node.binding_time is BindingTime.SCHEDULED
        if any(x.key == f"{Op.SCHEDULED}:{key}" for x in collect_ancestors([node]))
    }


def _call_schedule(schedule: Callable[[Any], Any], step: Any) -> Any:
    try:
        return schedule(step)
    except (AttributeError, TypeError):
        if type(step) is not int or "mlx.core" not in sys.modules:
            raise
    # A schedule written for MLX's optimizers may need an array, even before there is any state.
    return schedule(load_adapter("mlx").module.array(step))

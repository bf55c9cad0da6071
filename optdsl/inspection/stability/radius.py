"""The spectral radius of a rule over a grid of curvatures and argument values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optdsl.compiler import ParameterSpec, specialize_rule
from optdsl.diagnostics.errors import Error, RuleError
from optdsl.inspection.stability.evaluation import PARAMETER_SHAPE
from optdsl.inspection.stability.linearization import LIMIT_STEP, Linearization
from optdsl.inspection.stability.period import BranchCycle, evaluate_scalars
from optdsl.ir.nodes import collect_ancestors
from optdsl.ir.ops import Op
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.runtime.schedules import evaluate_schedule
from optdsl.runtime.settings.hyperparameters import Hyperparameters

_PARAMETER = ParameterSpec("weight", PARAMETER_SHAPE)
_CHUNK_SIZE = 4096


def compute_spectral_radii(
    hyperparameters: Hyperparameters,
    curvature: ArrayLike,
    overrides: Mapping[str, ArrayLike],
    step: int | None = None,
) -> np.ndarray:
    """Return the radius for each element of the broadcast `curvature` and `overrides`, by key.

    It is NaN where the rule rejects the overrides. `step` defaults to the limit of a long run.
    """
    for key, schedule in hyperparameters.resolve_group().schedules.items():
        if step is None and key not in overrides:
            raise Error(f"`{key}` is a schedule, so the radius changes; expected a `step`")
        value = 0 if key in overrides else evaluate_schedule(schedule, key, step, False)
        hyperparameters = hyperparameters.replace_value(key, value)
    arrays = np.broadcast_arrays(curvature, *overrides.values())
    curvatures, *columns = (np.asarray(array, float).ravel() for array in arrays)
    radii = np.full(curvatures.size, np.nan)
    with np.errstate(all="ignore"):
        for start in range(0, radii.size, _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            values = {key: column[chunk] for key, column in zip(overrides, columns, strict=True)}
            radii[chunk] = _compute_chunk(
                hyperparameters, curvatures[chunk], values, LIMIT_STEP if step is None else step
            )
    return radii.reshape(arrays[0].shape)


def _compute_chunk(
    hyperparameters: Hyperparameters,
    curvatures: np.ndarray,
    overrides: Mapping[str, np.ndarray],
    step: int,
) -> np.ndarray:
    """Lower the rule once for each set of points that share its guards' outcomes and its period."""
    point_count = curvatures.size
    radii, is_pending = np.full(point_count, np.nan), np.ones(point_count, bool)
    outcomes = list(overrides.values())
    while is_pending.any():
        index = int(is_pending.argmax())
        for key, column in overrides.items():
            hyperparameters = hyperparameters.replace_value(key, float(column[index]))
        resolved = hyperparameters.resolve_group()
        try:
            lowered = specialize_rule(resolved.invocation, resolved.numeric_values, _PARAMETER)
        except RuleError:
            if not overrides:
                raise
            # Points at which the latest guards have the same outcomes fail the same `require`.
            is_pending &= ~_match_outcomes(outcomes, index, point_count)
            continue
        values = {**resolved.numeric_values, **overrides}
        leaves: dict[str, Any] = {f"{Op.ARGUMENT}:{key}": x for key, x in values.items()}
        leaves |= _PARAMETER.layer_values
        arguments = {key: np.broadcast_to(x, point_count) for key, x in leaves.items()}
        scalars = evaluate_scalars(collect_ancestors(lowered.guards), arguments)
        outcomes = [scalars[guard] for guard in lowered.guards]
        program = eliminate_dead_code(lowered.program)
        cycle = BranchCycle(program)
        is_selected = is_pending & _match_outcomes(outcomes, index, point_count)
        period, has_period = cycle.find_period(
            {key: x[is_selected] for key, x in arguments.items()}, step
        )
        is_selected[is_selected.nonzero()] = has_period
        linearization = Linearization(
            program,
            {key: x[is_selected] for key, x in arguments.items()},
            curvatures[is_selected],
            period,
            cycle.state_keys,
        )
        radii[is_selected] = linearization.compute_spectral_radius(step)
        is_pending &= ~is_selected
    return radii


def _match_outcomes(columns: Iterable[np.ndarray], index: int, point_count: int) -> np.ndarray:
    """Return the points at which each of `columns` has its value at the point `index`."""
    is_equal = np.ones(point_count, bool)
    for column in columns:
        values = np.broadcast_to(column, point_count)
        is_equal &= np.isclose(values, values[index], rtol=0, atol=0, equal_nan=True)
    return is_equal

"""The spectral radius of a program's step at its fixed point."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from optdsl.diagnostics.errors import Error
from optdsl.inspection.stability.evaluation import (
    PARAMETER_SHAPE,
    Tensor,
    evaluate_step,
    get_shape,
    make_linearization_error,
    wrap_scalar,
)
from optdsl.inspection.stability.expansions import Expansion, make_constant
from optdsl.ir.nodes import Program
from optdsl.ir.ops import SAMPLE_OPS, Op

MAX_VARIABLE_COUNT = 64
LIMIT_STEP = 2**40
"""The step that stands for the limit of a long run. Its successors are exact in float64."""

_EXTRAPOLATION_COUNT = 4
_TOLERANCE = 1e-9
_SUM_TOLERANCE = 1e-14
"""Less than the ratio of one term to the sum of `LIMIT_STEP` terms."""
_MIN_WEIGHT_RATIO = 1e-6


class Linearization:
    """Each element of the parameter and of the states is one variable. The parameter is first."""

    def __init__(
        self,
        program: Program,
        arguments: Mapping[str, np.ndarray],
        curvature: np.ndarray,
        period: int,
        counting_keys: Collection[str],
    ) -> None:
        """`counting_keys` are the states that count steps, which no deviation changes."""
        self._program, self._curvature = program, make_constant(curvature)
        self._point_count = curvature.size
        self._constants = {key: wrap_scalar(make_constant(x)) for key, x in arguments.items()}
        states = [node for node in program.state_nodes if node.op is Op.STATE]
        self._shapes = {str(Op.PARAM): PARAMETER_SHAPE} | {
            node.key: get_shape(node) for node in states
        }
        self._counter_keys = [node.key for node in program.state_nodes if node.op is Op.COUNT]
        initial = [0.0, *(x.value for x in states for _ in range(math.prod(get_shape(x))))]
        if len(initial) > MAX_VARIABLE_COUNT:
            raise Error(
                f"`{program.name}` has {len(initial) - 1} state elements for one weight;"
                f" expected fewer than {MAX_VARIABLE_COUNT}"
            )
        self._initial_values = np.tile(np.array(initial)[:, None], self._point_count)
        self._period = period
        self._is_counting = np.array(
            [
                k in counting_keys
                for k, shape in self._shapes.items()
                for _ in range(math.prod(shape))
            ]
        )

    def compute_spectral_radius(self, step: int) -> np.ndarray:
        """Return the factor by which the weight's distance from 0 shrinks or grows in a step."""
        first_variables = self._run_period(self._initial_values, 0) if step else []
        values = self._find_fixed_point(first_variables, step) if step else self._initial_values
        variables = self._run_period(values, step)
        # A state without a derivative matters only if that carries over to the weight.
        for _ in variables:
            if all(x.order.min() > 1 for x in variables) or variables[0].order.min() <= 1:
                break
            previous, variables = variables, self._run_period(values, step, variables)
            if np.array_equal(self._stack_orders(previous), self._stack_orders(variables)):
                break
        if variables[0].order.min() <= 1:
            self._raise_not_linearizable(variables[0])
        jacobian = self._stack_gradients(variables)
        first_jacobian = self._stack_gradients(first_variables or variables)
        return np.asarray(_compute_radius(jacobian, first_jacobian) ** (1 / self._period))

    def _find_fixed_point(self, first_variables: list[Expansion], step: int) -> np.ndarray:
        """Return each variable's value after `step` updates with the weight at the minimum."""
        start = values = self._stack_values(first_variables)
        for _ in range(_EXTRAPOLATION_COUNT):
            variables = self._run_period(values, step)
            results = self._stack_values(variables)
            # Each variable follows `x = factor * x + offset`, which has a closed form.
            factor = np.diagonal(self._stack_gradients(variables), axis1=1, axis2=2).T
            factor = np.where(self._is_counting[:, None], 1, factor)
            offset, count = results - factor * values, step / self._period
            decay, is_sum = abs(factor) ** count, abs(1 - factor) < _TOLERANCE
            offset[abs(offset) <= np.where(is_sum, _SUM_TOLERANCE, _TOLERANCE) * abs(results)] = 0
            total = np.where(is_sum, count, (1 - decay) / (1 - factor)) * offset
            limit = np.where(is_sum, 1, decay) * start + total
            limit = np.where((results == values) | ~np.isfinite(limit), results, limit)
            if np.array_equal(limit, values):
                break
            values = limit
        return values

    def _run_period(
        self, values: np.ndarray, step: int, previous: list[Expansion] | None = None
    ) -> list[Expansion]:
        """Run from `values`. A variable that has no derivative in `previous` starts without one."""
        basis, variables = np.diag(1.0 - self._is_counting)[:, :, None], []
        for index, value in enumerate(values):
            variable = replace(make_constant(value), gradient=basis[index])
            if previous:
                order = np.where(previous[index].order <= 1, previous[index].order, np.inf)
                variable = replace(variable, order=order, origin=previous[index].origin)
            variables.append(variable)
        remaining = iter(variables)
        leaves: dict[str, Tensor] = {
            key: np.fromiter(remaining, object, math.prod(shape)).reshape(shape)
            for key, shape in self._shapes.items()
        }
        leaves |= self._constants
        leaves |= dict.fromkeys(self._counter_keys, wrap_scalar(make_constant(step)))
        for _ in range(self._period):
            leaves |= evaluate_step(self._program, leaves, self._curvature)
            if (weight := leaves[str(Op.PARAM)].item()).value.any():
                self._raise_not_linearizable(weight)
        return [variable for key in self._shapes for variable in leaves[key].flat]

    def _stack_values(self, variables: list[Expansion]) -> np.ndarray:
        return np.stack([np.broadcast_to(x.value, self._point_count) for x in variables])

    def _stack_orders(self, variables: list[Expansion]) -> np.ndarray:
        """Return the orders that carry over to the next period."""
        orders = np.stack([np.broadcast_to(x.order, self._point_count) for x in variables])
        return np.where(orders <= 1, orders, np.inf)

    def _stack_gradients(self, variables: list[Expansion]) -> np.ndarray:
        """Return a Jacobian matrix for each point."""
        shape = len(variables), self._point_count
        return np.stack([np.broadcast_to(x.gradient, shape) for x in variables]).transpose(2, 0, 1)

    def _raise_not_linearizable(self, weight: Expansion) -> NoReturn:
        program, node = self._program, weight.origin
        if node is None or weight.order.min() > 1:
            node = next(x.value for x in program.outputs if x.target.op is Op.PARAM)
            reason = "moves a weight that is at the minimum"
        elif node.op in SAMPLE_OPS:
            reason = "is random"
        elif node.op is Op.INPUT:
            reason = f"reads the input `{node.label}`, which the quadratic does not define"
            node = next(x for x in program.body if node in x.operands)
        else:
            reason = "has no derivative at the minimum, where `param` and `grad` are 0"
        raise make_linearization_error(program, node, reason)


def _compute_radius(jacobian: np.ndarray, first_jacobian: np.ndarray) -> np.ndarray:
    """Use only the variables that affect the weight, and that the weight affects."""
    paths = (jacobian != 0) | np.eye(jacobian.shape[1], dtype=bool)
    for _ in range(jacobian.shape[1].bit_length()):
        paths = paths @ paths
    is_in_loop = paths[:, 0, :] & paths[:, :, 0]
    # `state start = param` depends on the weight in the first step only.
    is_initialized = (paths @ (first_jacobian[:, :, :1] != 0))[:, :, 0]
    is_relevant = is_in_loop | paths[:, 0, :] & is_initialized
    jacobian = _keep_variables(jacobian, is_relevant)
    is_finite = np.isfinite(jacobian).all((1, 2))
    jacobian[~is_finite] = 0
    radii = abs(np.linalg.eigvals(_keep_variables(jacobian, is_in_loop))).max(1)
    if (is_outside_loop := is_relevant & ~is_in_loop).any():
        # Another state can cancel such a state's effect, as a sum of gradients does.
        eigenvalues, eigenvectors = np.linalg.eig(jacobian)
        outside_components = (abs(eigenvectors) * is_outside_loop[:, :, None]).max(1)
        moves_weight = abs(eigenvectors[:, 0, :]) > _MIN_WEIGHT_RATIO * outside_components
        radii = np.maximum(radii, np.where(moves_weight, abs(eigenvalues), 0).max(1))
    return np.asarray(np.where(is_finite, radii, np.inf))


def _keep_variables(jacobian: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    return np.where(is_kept[:, :, None] & is_kept[:, None, :], jacobian, 0)

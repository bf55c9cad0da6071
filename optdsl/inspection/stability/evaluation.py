"""Evaluates one step of a program on expansions, for the loss `curvature * param^2 / 2`."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np

from optdsl.backends.python.interpreter import compile_program
from optdsl.diagnostics.errors import Error
from optdsl.inspection.stability.expansions import (
    Expansion,
    apply_op,
    make_constant,
    make_undefined,
)
from optdsl.ir.nodes import Node, Program, collect_ancestors
from optdsl.ir.ops import REDUCTION_COMBINERS, VIEW_OPS, Op, OpKind
from optdsl.ir.types import resolve_shape

type Tensor = np.ndarray
"""An array of `Expansion` objects, without axes for a scalar."""

PARAMETER_SHAPE = (1, 1)

_MOVING_OPS = (*VIEW_OPS, Op.CONCATENATE, Op.SLICE, Op.UPDATE_SLICE, Op.TAKE, Op.PUT)
_INDEXING_OPS = (Op.TAKE, Op.PUT)
_CONSTANT_OPS = (Op.LENGTH, Op.ATTRIBUTE, Op.EYE, Op.POSITION)


def get_shape(node: Node) -> tuple[int, ...]:
    return resolve_shape(node.shape, PARAMETER_SHAPE)


def make_linearization_error(program: Program, node: Node, reason: str) -> Error:
    span = next((x.span for x in reversed(collect_ancestors([node])) if x.span), None)
    subject = f"`{' '.join(span.text.split())}` at {span}" if span else "its update"
    return Error(f"`{program.name}` cannot be linearized: {subject} {reason}")


def wrap_scalar(expansion: Expansion) -> Tensor:
    return np.array(expansion, object)


def _map_elements(function: Callable[..., Expansion], *tensors: np.ndarray) -> Tensor:
    return np.asarray(np.frompyfunc(function, len(tensors), 1)(*tensors), object)


def _apply_elementwise(op: Op, node: Node, *operands: Tensor) -> Tensor:
    return _map_elements(partial(apply_op, op, node), *operands)


def _reduce_axis(op: Op, node: Node, tensor: Tensor, axis: int | None) -> Tensor:
    slices = tensor.reshape(-1, 1) if axis is None else np.moveaxis(tensor, axis, 0)
    total = reduce(partial(_apply_elementwise, op, node), slices)
    return np.asarray(total, object).reshape(get_shape(node))


def evaluate_step(
    program: Program, leaves: Mapping[str, Tensor], curvature: Expansion
) -> dict[str, Tensor]:
    """Return the next parameter, states and counters. `leaves` also has the arguments, by key."""
    values: dict[Node, Tensor] = {}
    for node in program.body:
        operands = [values[operand] for operand in node.operands]
        if node.op.kind is OpKind.LEAF and node.key in leaves:
            result = leaves[node.key]
        elif (loss_value := _evaluate_loss_op(node, operands, leaves, curvature)) is not None:
            result = loss_value
        else:
            result = _evaluate_node(program, node, operands)
        values[node] = np.broadcast_to(result, get_shape(node))
    results = {}
    for output in program.outputs:
        target, value = output.target, values[output.value]
        if target.op is Op.COUNT:
            increment = _apply_elementwise(Op.NUMBER, output.value, value)
            value = _apply_elementwise(Op.ADD, output.value, leaves[target.key], increment)
        results[target.key] = np.broadcast_to(value, get_shape(target))
    return results


def _evaluate_loss_op(
    node: Node, operands: list[Tensor], leaves: Mapping[str, Tensor], curvature: Expansion
) -> Tensor | None:
    """Return the quadratic's value or derivative that `node` stands for, if there is one."""
    multiply = partial(_apply_elementwise, Op.MULTIPLY, node)
    point, hessian = operands[0] if operands else leaves[str(Op.PARAM)], wrap_scalar(curvature)
    if node.op in (Op.GRAD, Op.GRADIENT_AT, Op.HESSIAN_PRODUCT):
        return multiply(hessian, point)
    if node.op is Op.LOSS_AT or (node.key == f"{Op.INPUT}:loss" and not node.is_tensor):
        half = wrap_scalar(make_constant(0.5))
        return multiply(multiply(half, hessian), multiply(point, point)).reshape(())
    return hessian if node.key == f"{Op.INPUT}:hessian" else None


def _evaluate_node(program: Program, node: Node, operands: list[Tensor]) -> Tensor:
    op = node.op
    if op is Op.CONSTANT:
        return wrap_scalar(make_constant(node.value))
    if op.kind is OpKind.ELEMENTWISE:
        return _apply_elementwise(op, node, *operands)
    if op in REDUCTION_COMBINERS:
        return _reduce_axis(REDUCTION_COMBINERS[op][0], node, operands[0], node.axis)
    if op in _CONSTANT_OPS:
        value = compile_program(program)[node](PARAMETER_SHAPE, None)
        return _map_elements(make_constant, np.asarray(value))
    if op is Op.MATMUL:
        left, right = operands[0][..., None], operands[1][..., None, :, :]
        return _reduce_axis(Op.ADD, node, _apply_elementwise(Op.MULTIPLY, node, left, right), -2)
    if op in _MOVING_OPS:
        return _move_elements(program, node, operands)
    if operands and operands[0].size == 1:
        if op is Op.SORT or (op is Op.EIGH and node.result_index == 0):
            return operands[0]
        if op is Op.EIGH:
            return wrap_scalar(make_constant(1))
        if op is Op.CHOLESKY:
            return _apply_elementwise(Op.SQRT, node, operands[0])
        if op in (Op.SOLVE_LOWER, Op.SOLVE_UPPER):
            return _apply_elementwise(Op.DIVIDE, node, operands[1], operands[0])
    return wrap_scalar(make_undefined(node))


def _move_elements(program: Program, node: Node, operands: list[Tensor]) -> Tensor:
    """Run an operation that only rearranges elements on their indices in one table."""
    elements, arguments = list[Expansion](), []
    for tensor in operands[:-1] if node.op in _INDEXING_OPS else operands:
        indices = np.arange(len(elements), len(elements) + tensor.size, dtype=float)
        arguments.append(indices.reshape(tensor.shape))
        elements.extend(tensor.flat)
    if node.op in _INDEXING_OPS:
        index = operands[-1]
        if any(np.ptp(x.value) or x.deviation_order.min() < math.inf for x in index.flat):
            return wrap_scalar(make_undefined(node))
        arguments.append(np.reshape([x.value[0] for x in index.flat], index.shape))
    moved = compile_program(program)[node](PARAMETER_SHAPE, None, *arguments)
    return np.asarray(np.array(elements, object)[np.asarray(moved, int)], object)

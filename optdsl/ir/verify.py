"""Checks the invariants of a program. A violation is an internal compiler error."""

import math

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import RESULT_COUNT, SAMPLE_OPS, Op, OpKind
from optdsl.ir.types import resolve_shape

type ConcreteShape = tuple[int, ...] | None
"""None for a scalar, and () for a tensor without axes."""

_WINDOW_OPS = (Op.CONCATENATE, Op.SLICE, Op.UPDATE_SLICE, Op.TAKE, Op.PUT)


def verify_program(program: Program) -> None:
    """Raise AssertionError if `program` has an invalid node order, type, shape or output."""

    def get_shape(node: Node) -> ConcreteShape:
        return resolve_shape(node.shape, program.example_shape) if node.is_tensor else None

    defined: set[Node] = set()
    for node in program.body:
        assert node not in defined, f"{node} is defined twice"
        assert defined.issuperset(node.operands), f"{node} is defined before one of its operands"
        assert _has_valid_types(node), f"{node} has invalid operand types: {node.operands}"
        operand_shapes = [get_shape(operand) for operand in node.operands]
        assert _has_valid_shapes(node, get_shape(node), operand_shapes), (
            f"{node} has invalid operand shapes: {node.operands}"
        )
        if node.op in (Op.STATE, Op.COUNT):
            assert node in program.state_nodes, f"{node} is read but is not in `state_nodes`"
        defined.add(node)
    target_keys = [output.target.key for output in program.outputs]
    assert len(set(target_keys)) == len(target_keys), f"a leaf is stored twice: {target_keys}"
    for output in program.outputs:
        target, value = output.target, output.value
        assert value in defined, f"{target} is assigned {value}, which is not computed"
        # A kernel stores a value of any shape in row-major order; see `passes.reshapes`.
        sizes = [math.prod(get_shape(x) or ()) if x.is_tensor else None for x in (target, value)]
        assert sizes[0] == sizes[1], f"{target} is assigned {value}: wrong shape"
        assert value.type.is_boolean == (target.op is Op.COUNT), (
            f"{target} is assigned {value}: wrong element type"
        )


def _has_valid_types(node: Node) -> bool:
    if len(node.operands) != len(node.operand_types):
        return False
    # `OpInfo.signature` defines these type codes.
    expects_boolean = {"r": False, "c": False, "b": True, "t": node.type.is_boolean}
    type_codes = node.operand_types + node.op.result_type
    return all(
        value.type.is_boolean == expects_boolean[type_code]
        and (type_code != "c" or _is_counter(value, node))
        for type_code, value in zip(type_codes, (*node.operands, node), strict=True)
    )


def _is_counter(value: Node, consumer: Node) -> bool:
    """The `key` of a random sample is a scalar that takes the place of the counter."""
    is_key = consumer.op in SAMPLE_OPS and not value.is_tensor
    return is_key or value.op in (Op.COUNT, Op.INPUT, Op.CONSTANT)


def _can_broadcast(shape: ConcreteShape, full_shape: ConcreteShape) -> bool:
    if not shape or full_shape is None:
        return shape is None or full_shape is not None
    return len(shape) == len(full_shape) and all(
        length in (1, full_length) for length, full_length in zip(shape, full_shape, strict=True)
    )


def _has_valid_shapes(node: Node, result: ConcreteShape, operands: list[ConcreteShape]) -> bool:
    match node.op.kind:
        case OpKind.LEAF:
            return True
        case OpKind.ELEMENTWISE | OpKind.INDEXED:
            if node.is_branch:
                return operands[1] == operands[2] == result
            return all(_can_broadcast(operand, result) for operand in operands)
        case OpKind.GLOBAL:
            return result is None and operands == [None]
        case OpKind.REDUCTION:
            (operand,) = operands
            if operand is None or node.axis is None:
                return operand is not None and result is None
            return result == (*operand[: node.axis], 1, *operand[node.axis + 1 :])
        case OpKind.EXTERN:
            tensors = [operand for operand in operands if operand is not None]
            if result is None or tensors != operands:
                return False
            if node.op in _WINDOW_OPS:
                return _has_valid_window_shapes(node, result, tensors)
            return _has_valid_extern_shapes(node, result, tensors)


def _has_valid_window_shapes(
    node: Node, result: tuple[int, ...], operands: list[tuple[int, ...]]
) -> bool:
    if (axis := node.axis) is None or any(len(shape) != len(result) for shape in operands):
        return False
    lengths = [shape[axis] for shape in operands]
    *parts, last = ((*shape[:axis], result[axis], *shape[axis + 1 :]) for shape in operands)
    has_indices = node.op in (Op.TAKE, Op.PUT)
    if any(shape != result for shape in parts) or not (
        _can_broadcast(last, result) if has_indices else last == result
    ):
        return False
    match node.op:
        case Op.CONCATENATE:
            return sum(lengths) == result[axis]
        case Op.TAKE:
            return lengths[1] == result[axis]
        case Op.PUT:
            return lengths[:2] == [result[axis], 1] and math.prod(operands[2]) == 1
    length = result[axis] if node.op is Op.SLICE else lengths[1]
    bounds = (node.start, node.start + node.stride * (length - 1))
    return all(0 <= index < lengths[0] for index in bounds)


def _has_valid_extern_shapes(
    node: Node, result: tuple[int, ...], operands: list[tuple[int, ...]]
) -> bool:
    match node.op, operands:
        case Op.RESHAPE, [shape]:
            return math.prod(shape) == math.prod(result)
        case ((Op.SORT_RANK | Op.SORT | Op.ARGSORT), [shape]):
            return shape == result
        case Op.TRANSPOSE, [(*batch, rows, columns)]:
            return result == (*batch, columns, rows)
        case Op.SWAP_AXES, [shape] if (axis := node.axis) is not None and axis < len(shape) - 2:
            return result == (*shape[:axis], shape[axis + 1], shape[axis], *shape[axis + 2 :])
        case Op.ADD_MATMUL, [left, right, addend]:
            product = Node(Op.MATMUL)
            return addend == result and _has_valid_extern_shapes(product, result, [left, right])
        case (
            Op.MATMUL | Op.SYMMETRIC_MATMUL | Op.SOLVE_LOWER | Op.SOLVE_UPPER,
            [(*left_batch, rows, inner), (*right_batch, right_rows, columns)],
        ):
            batch = [a if b == 1 else b for a, b in zip(left_batch, right_batch, strict=True)]
            can_broadcast = _can_broadcast(tuple(left_batch), tuple(batch))
            return can_broadcast and inner == right_rows and result == (*batch, rows, columns)
        case Op.CHOLESKY, [(*batch, rows, columns)]:
            return rows == columns and result == (*batch, rows, rows)
        case Op.EYE, []:
            return len(result) == 2
        case _, [(*batch, _, _)] if node.op in RESULT_COUNT:
            return list(result[:-2]) == batch and node.result_index < RESULT_COUNT[node.op]
    return False

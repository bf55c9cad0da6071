"""Lowers matrix operations. They act on the last two axes, and leading axes form a batch."""

from dataclasses import replace

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering.extents import resolve_extent
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.values import CallArgument, LoweringError, Value, describe_value
from optdsl.ir.nodes import Node, transpose_shape
from optdsl.ir.ops import Op
from optdsl.ir.types import ONE, DType, Extent, Shape, Type, broadcast_shapes

FUNCTION_NAMES = ("eye", "qr", "eigh", "svd", "cholesky", "solve_triangular", "matmul")
_PRODUCT_DTYPES = {"float32": None, "float16": DType.FLOAT16, "bfloat16": DType.BFLOAT16}


def lower_matrix_builtin(
    graph: GraphBuilder, name: str, arguments: list[CallArgument], span: Span
) -> Value:
    """Lower one of `FUNCTION_NAMES`."""
    if name == "eye":
        extents = [_resolve_eye_extent(graph, argument) for argument in arguments]
        return graph.add_tensor(Op.EYE, (), (extents[0], extents[-1]), span)
    if name == "matmul":
        return _lower_16_bit_product(graph, arguments, span)
    matrix = graph.require_matrix(arguments[0].value, f"`{name}`", arguments[0].span)
    if name not in ("qr", "svd") and not graph.has_equal_length(*matrix.shape[-2:]):
        actual = graph.format_shape(matrix.shape)
        message = f"`{name}` needs a square matrix, but this has shape {actual}"
        raise LoweringError(Code.SHAPE_MISMATCH, message, span)
    if name == "cholesky":
        return graph.add_tensor(Op.CHOLESKY, (matrix,), matrix.shape, span)
    if name == "solve_triangular":
        return _lower_triangular_solve(graph, matrix, arguments[1:], span)
    return _lower_decomposition(graph, Op[name.upper()], matrix, span)


def transpose_matrices(graph: GraphBuilder, matrix: Node, span: Span) -> Node:
    return graph.add_tensor(Op.TRANSPOSE, (matrix,), transpose_shape(matrix.shape), span)


def multiply_matrices(graph: GraphBuilder, left: Node, right: Node, span: Span) -> Node:
    return _add_product(graph, Op.MATMUL, left, right, "multiply", span)


def _add_product(
    graph: GraphBuilder, op: Op, left: Node, right: Node, verb: str, span: Span
) -> Node:
    """Add `op`, whose result has the shape of `left @ right`. A matrix combines with any batch."""
    rank = max(len(left.shape), len(right.shape))
    operands = tuple(
        graph.expand_rank(node, rank, span) if len(node.shape) == 2 else node
        for node in (left, right)
    )
    batch_shapes: list[Shape | None] = [operand.shape[:-2] for operand in operands]
    if not graph.has_equal_length(left.shape[-1], right.shape[-2]):
        fix = "the left operand needs as many columns as the right has rows; is a `.T` missing?"
    elif not graph.can_broadcast(batch_shapes):
        fix = "two batches need the same number of axes, and only axes of length 1 broadcast"
    else:
        shape = (*(broadcast_shapes(batch_shapes) or ()), left.shape[-2], right.shape[-1])
        return graph.add_tensor(op, operands, shape, span)
    shapes = " and ".join(graph.format_shape(node.shape) for node in (left, right))
    raise LoweringError(Code.SHAPE_MISMATCH, f"cannot {verb} shapes {shapes}", span, fix)


def _lower_16_bit_product(graph: GraphBuilder, arguments: list[CallArgument], span: Span) -> Node:
    name = arguments[2].value if arguments[2:] else "float32"
    if not isinstance(name, str) or name not in _PRODUCT_DTYPES:
        actual = f'"{name}"' if isinstance(name, str) else describe_value(name)
        message = f'`dtype` must be "float32", "float16" or "bfloat16", not {actual}'
        raise LoweringError(Code.WRONG_KIND, message, arguments[2].span)
    left, right = (graph.require_matrix(x.value, "`matmul`", x.span) for x in arguments[:2])
    product = multiply_matrices(graph, left, right, span)
    return graph.add_node(replace(product, product_dtype=_PRODUCT_DTYPES[name]))


def _lower_triangular_solve(
    graph: GraphBuilder, matrix: Node, arguments: list[CallArgument], span: Span
) -> Node:
    right_side = graph.require_matrix(arguments[0].value, "`solve_triangular`", arguments[0].span)
    is_upper = graph.require_static_integer(arguments[1].value, "`upper`", arguments[1].span)
    op = Op.SOLVE_UPPER if is_upper else Op.SOLVE_LOWER
    return _add_product(graph, op, matrix, right_side, "solve a system with", span)


def _resolve_eye_extent(graph: GraphBuilder, argument: CallArgument) -> Extent:
    description = "a dimension of `eye`"
    extent = resolve_extent(graph, argument.value, description, argument.span)
    length = graph.compute_length(extent)
    if not 1 <= length <= limits.MAX_MATRIX_SIDE:
        message = f"{description} must be from 1 to {limits.MAX_MATRIX_SIDE}, not {length:g}"
        raise LoweringError(Code.BAD_COUNT if length < 1 else Code.LIMIT, message, argument.span)
    return extent


def _lower_decomposition(graph: GraphBuilder, op: Op, matrix: Node, span: Span) -> tuple[Node, ...]:
    *batch, rows, columns = matrix.shape
    shapes: list[Shape]
    if op is Op.EIGH:
        shapes = [(ONE, rows), (rows, rows)]
    else:
        is_wide = graph.apply_op(Op.LESS, span, graph.add_length(rows), graph.add_length(columns))
        inner = rows if graph.get_static_value(is_wide) else columns
        shapes = [(rows, inner), *([(ONE, inner)] if op is Op.SVD else []), (inner, columns)]
    return tuple(
        graph.add_node(Node(op, (matrix,), Type((*batch, *shape)), result_index=index, span=span))
        for index, shape in enumerate(shapes)
    )

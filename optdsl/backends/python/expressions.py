"""Formats IR nodes as Python expressions."""

import math
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace

from optdsl.backends.python.dialects import (
    ATOM,
    COMPARISON,
    COMPUTE_DTYPE,
    CONDITIONAL,
    OPERATORS,
    POWER,
    UNARY,
    PythonDialect,
)
from optdsl.ir.nodes import Node, Program, collect_ancestors
from optdsl.ir.ops import LAPACK_OPS, STEP_FUNCTION_OPS, Op, OpKind
from optdsl.ir.storage_format import get_rounding_generator
from optdsl.ir.types import DType, Shape, has_full_shape, make_symbolic_shape


@dataclass(frozen=True)
class SourceExpression:
    code: str
    precedence: int = ATOM

    def parenthesize_below(self, precedence: int) -> str:
        return self.code if self.precedence >= precedence else f"({self.code})"


def format_literal(value: float, is_boolean: bool = False) -> SourceExpression:
    if is_boolean:
        return SourceExpression(str(bool(value)))
    code = repr(value) if math.isfinite(value) else repr(value).replace("inf", "math.inf")
    return SourceExpression(
        code.replace("nan", "math.nan"), UNARY if code.startswith("-") else ATOM
    )


@dataclass(frozen=True)
class ExpressionPrinter:
    dialect: PythonDialect
    program: Program
    scalar_dtype: str
    local_nodes: Container[Node]
    """The nodes that the function computes."""
    has_tensors: bool = False
    """Whether the function processes one parameter, rather than vectors of scalars from many."""
    is_stacked: bool = False
    """Whether tensors have a leading axis that indexes parameters."""
    shareable_nodes: Collection[Node] = ()
    """The nodes that may have the same operands for several parameters; see `share_result`."""

    def format_shape(self, shape: Shape) -> str:
        program = self.program
        is_full_shape = program.is_flattened or shape == make_symbolic_shape(program.example_shape)
        if is_full_shape and not self.is_stacked:
            return "shape"
        extents = ["-1"] * self.is_stacked
        extents += [extent.format_expression("shape[{}]") for extent in shape]
        return f"({', '.join(extents)}{',' * (len(extents) == 1)})"

    def format_scalar(self, code: str, dtype: str | None = None) -> SourceExpression:
        dtype = dtype or self.scalar_dtype
        return SourceExpression(
            f"{dtype}({code})" if self.dialect.is_eager else f"xp.array({code}, {dtype})"
        )

    def format_expression(
        self, node: Node, operand_expressions: Sequence[SourceExpression]
    ) -> SourceExpression:
        expression = self._format_operation(node, operand_expressions)
        if self.dialect.stops_gradients and node.op in STEP_FUNCTION_OPS:
            expression = SourceExpression(f"xp.stop_gradient({expression.code})")
        if self.dialect.stops_gradients and node.op in LAPACK_OPS:
            operands = [SourceExpression("_"), *operand_expressions[1:]]
            call = self._format_operation(node, operands).code
            arguments = f"lambda _: {call}, {operand_expressions[0].code}, {str(node.span)!r}"
            expression = SourceExpression(f"factorize_without_derivative({arguments})")
        if node in self.shareable_nodes:
            return _format_shared_result(node, expression, operand_expressions)
        return expression

    def _format_operation(
        self, node: Node, operand_expressions: Sequence[SourceExpression]
    ) -> SourceExpression:
        if node.op is Op.LENGTH:
            return self.format_scalar(node.extent.format_expression("shape[{}]"))
        if node.op is Op.ATTRIBUTE:
            return self.format_scalar(repr(float(node.value)), self._format_dtype(node))
        if node.product_dtype and not self.dialect.is_eager:
            return self._format_16_bit_product(node, node.product_dtype, operand_expressions)
        operands = self._cast_operands(node, operand_expressions)
        if node.op in OPERATORS:
            return _format_operator(node, operands)
        if node.is_branch and self.has_tensors:
            return self._format_branch(node, *operands)
        templates = self.dialect.call_templates
        if node.op.kind is OpKind.REDUCTION and node.axis is not None:
            templates = self.dialect.axis_reduction_templates
        code = templates[node.op].format(
            *(operand.code for operand in operands),
            dtype=self._format_dtype(node),
            shape=self.format_shape(node.shape),
            axis=None if node.axis is None else node.axis - len(node.shape),
            site=f"0x{node.site_hash:08X}",
            index=node.result_index,
            start=node.start,
            stride=node.stride,
            coefficients=[format_literal(value).code for value in node.coefficients],
            operands=", ".join(operand.code for operand in operands),
            rounding=node.rounding_target
            and self.dialect.get_rounding_function(node.rounding_target),
            generator=node.rounding_target and get_rounding_generator(node.rounding_target),
        )
        return SourceExpression(code)

    def _format_16_bit_product(
        self, node: Node, dtype: DType, operands: Sequence[SourceExpression]
    ) -> SourceExpression:
        """A stage returns the 16-bit result, because the plan may store it in that dtype."""
        casts = [
            SourceExpression(self.dialect.format_encoding(f"({x.code})", dtype)) for x in operands
        ]
        product = self._format_operation(replace(node, product_dtype=None), casts)
        if self.is_stacked:
            return product
        return SourceExpression(f"({product.code}).astype({COMPUTE_DTYPE})")

    def _format_dtype(self, node: Node) -> str:
        return (
            "xp.bool_"
            if node.type.is_boolean
            else COMPUTE_DTYPE
            if node.is_tensor
            else self.scalar_dtype
        )

    def _cast_operands(
        self, node: Node, operand_expressions: Sequence[SourceExpression]
    ) -> list[SourceExpression]:
        """Cast the operands that would otherwise give the result the wrong dtype."""
        cast_operands = []
        for type_code, operand, expression in zip(
            node.operand_types, node.operands, operand_expressions, strict=True
        ):
            is_count = operand.op is Op.COUNT and type_code != "c"
            if self._is_recomputed_by_fusion(operand, node):
                expression = SourceExpression(f"prevent_fusion({expression.code})")
            if type_code == "c" or operand.is_tensor or operand.type.is_boolean:
                cast_operands.append(expression)
            elif (
                self.dialect.is_eager
                and node.is_tensor
                and (is_count or operand in self.local_nodes)
            ):
                # A float64 scalar would promote the tensor, whereas a Python float is weakly typed.
                cast_operands.append(SourceExpression(f"float({expression.code})"))
            else:
                cast_operands.append(
                    self.format_scalar(expression.code) if is_count else expression
                )
        first = int(node.op is Op.SELECT)
        if _is_untyped(node, node.operands[first:]):
            cast_operands[first] = self.format_scalar(
                cast_operands[first].code, COMPUTE_DTYPE if node.is_tensor else None
            )
        return cast_operands

    def _is_recomputed_by_fusion(self, operand: Node, node: Node) -> bool:
        """Return whether `mx.compile` would recompute `operand` for each element of a larger loop.

        It never does so for a value that is an output.
        """
        if self.dialect.is_eager or operand not in self.local_nodes:
            return False
        is_fusable = node.is_pointwise and operand.is_pointwise
        is_broadcast = is_fusable and not has_full_shape(operand.type.shape, node.type.shape)
        if operand.is_tensor:
            return is_broadcast and not any(
                output.value is operand for output in self.program.outputs
            )
        # A scalar computed only from global reductions is shared by all parameters, and not fused.
        ancestors = collect_ancestors(
            [operand], stop=lambda ancestor: ancestor.op.kind is OpKind.GLOBAL or ancestor.is_tensor
        )
        return is_broadcast and any(ancestor.is_tensor for ancestor in ancestors)

    def _format_branch(
        self,
        node: Node,
        condition: SourceExpression,
        then: SourceExpression,
        otherwise: SourceExpression,
    ) -> SourceExpression:
        if not self.dialect.is_eager:
            operands = [
                self.format_scalar(expression.code, self._format_dtype(node))
                if operand.op is Op.CONSTANT
                else expression
                for operand, expression in zip(node.operands[1:], (then, otherwise), strict=True)
            ]
            return SourceExpression(
                f"select_branch({condition.code}, {operands[0].code}, {operands[1].code})"
            )
        test = condition.parenthesize_below(COMPARISON)
        code = f"{then.parenthesize_below(COMPARISON)} if {test} else {otherwise.code}"
        # A scalar is cast to NumPy's type, because dividing by a Python float's zero would raise.
        return (
            SourceExpression(code, CONDITIONAL)
            if node.is_tensor or node.type.is_boolean
            else self.format_scalar(code)
        )


def _format_shared_result(
    node: Node, expression: SourceExpression, operand_expressions: Sequence[SourceExpression]
) -> SourceExpression:
    """Literals are part of the operation's key, and variables are compared by identity."""
    literals, variables = [], []
    for operand, operand_expression in zip(node.operands, operand_expressions, strict=True):
        literals.append(operand_expression.code if operand.op is Op.CONSTANT else "_")
        variables += [operand_expression.code] * (operand.op is not Op.CONSTANT)
    key = " ".join([str(node.op), *literals, *[f"axis={node.axis}"] * (node.axis is not None)])
    if node.op in (Op.SLICE, Op.UPDATE_SLICE):
        key += f" start={node.start} stride={node.stride}"
    if node.product_dtype or node.coefficients:
        key += f" {node.product_dtype} {node.coefficients}"
    return SourceExpression(
        f"share_result({', '.join(['shared', repr(key), expression.code, *variables])})"
    )


def _is_untyped(node: Node, operands: Sequence[Node]) -> bool:
    """Return whether no operand sets the dtype: all are literals, or scalars for a tensor."""
    if (
        node.op.kind is not OpKind.ELEMENTWISE
        or node.op is Op.BROADCAST
        or operands[0].type.is_boolean
    ):
        return False
    return all(
        not operand.is_tensor if node.is_tensor else operand.op is Op.CONSTANT
        for operand in operands
    )


def _format_operator(node: Node, operands: list[SourceExpression]) -> SourceExpression:
    symbol, precedence = OPERATORS[node.op]
    if precedence == UNARY:
        return SourceExpression(symbol + operands[0].parenthesize_below(POWER), UNARY)
    left, right = (_shorten_integer_literal(expression) for expression in operands)
    is_left_associative = precedence not in (COMPARISON, POWER)
    left_code = left.parenthesize_below(precedence if is_left_associative else precedence + 1)
    right_code = right.parenthesize_below(precedence + 1)
    return SourceExpression(f"{left_code} {symbol} {right_code}", precedence)


def _shorten_integer_literal(expression: SourceExpression) -> SourceExpression:
    """Write `1` for `1.0`, which is equivalent and more readable beside an operator."""
    digits = expression.code.removesuffix(".0")
    return SourceExpression(digits) if digits.isdecimal() and len(digits) < 7 else expression

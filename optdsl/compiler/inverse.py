"""Derives the inverse of a rule's `evaluate` expression, as a function of `param`."""

import functools
from dataclasses import replace

from optdsl.diagnostics.errors import Error
from optdsl.ir.nodes import (
    Node,
    Program,
    collect_ancestors,
    make_constant,
    make_elementwise,
)
from optdsl.ir.ops import Op
from optdsl.ir.types import has_full_shape

_ZERO, _ONE = make_constant(0), make_constant(1)
_INVERSE_OPS = {
    Op.NEGATE: Op.NEGATE,
    Op.EXP: Op.LOG,
    Op.LOG: Op.EXP,
    Op.EXPM1: Op.LOG1P,
    Op.LOG1P: Op.EXPM1,
    Op.ERF: Op.ERFINV,
    Op.ERFINV: Op.ERF,
}

type _Affine = tuple[Node, Node]
"""The slope and the intercept of a value, as a function of `param`."""


class _NotInvertibleError(Exception):
    """The argument is the node at which inversion fails."""


@functools.lru_cache(maxsize=64)
def invert_evaluation(program: Program) -> Program:
    """Return the program that reads the evaluation weights as `param`, and returns the weights."""
    (output,) = program.outputs
    try:
        parameter = next(iter(program.get_leaves(Op.PARAM)))
        value = _Inverter(program, parameter).solve(output.value, parameter)
    except _NotInvertibleError as error:
        (node,) = error.args
        reason = "is not invertible in" if _reads_parameter(node) else "does not depend on"
        text = f"`{' '.join(node.span.text.split())}` at {node.span}" if node.span else "it"
        text = f"the state `{node.label}`" if node.op is Op.STATE else text
        raise Error(
            f"the evaluation weights of `{program.name}` do not determine its training weights:"
            f" {text} {reason} `param`; save the model's own weights to resume training"
        ) from None
    body = tuple(collect_ancestors([value]))
    return replace(program, body=body, outputs=(replace(output, value=value),))


def _reads_parameter(root: Node) -> bool:
    return any(node.op is Op.PARAM for node in collect_ancestors([root]))


class _Inverter:
    """Undoes one operation at a time, down to a value that is affine in `param`."""

    def __init__(self, program: Program, parameter: Node) -> None:
        self._dependent = {parameter}
        self._affine_forms: dict[Node, _Affine] = {parameter: (_ONE, _ZERO)}
        self._solutions: dict[tuple[Node, Node], Node] = {}
        self._parameter = parameter
        for node in program.body:
            # The result is finite where `param` is, so the inverse can repeat this test.
            is_mask = node.op is Op.ISFINITE and node.operands[0] is parameter
            if not is_mask and not self._dependent.isdisjoint(node.operands):
                self._dependent.add(node)
                if form := self._build_affine_form(node):
                    self._affine_forms[node] = form

    def solve(self, node: Node, result: Node) -> Node:
        """Return the value of `param` for which `node` equals `result`."""
        if (node, result) not in self._solutions:
            self._solutions[node, result] = self._solve_uncached(node, result)
        return self._solutions[node, result]

    def _solve_uncached(self, node: Node, result: Node) -> Node:
        if node is self._parameter:
            return result
        operands = node.operands
        indices = [index for index, operand in enumerate(operands) if operand in self._dependent]
        if node not in self._dependent:
            raise _NotInvertibleError(node)
        if node.op is Op.SELECT and 0 not in indices:
            sides = (self.solve(side, result) for side in operands[1:])
            return make_elementwise(Op.SELECT, operands[0], *sides)
        if node in self._affine_forms:
            slope, intercept = self._affine_forms[node]
            difference = make_elementwise(Op.SUBTRACT, result, intercept)
            return make_elementwise(Op.DIVIDE, difference, slope)
        if len(indices) == 1 and (operand := _undo_operation(node, indices[0], result)):
            return self.solve(operands[indices[0]], operand)
        raise _NotInvertibleError(node)

    def _build_affine_form(self, node: Node) -> _Affine | None:
        is_dependent = [operand in self._dependent for operand in node.operands]
        if any(x in self._dependent and x not in self._affine_forms for x in node.operands):
            return None
        forms = [self._affine_forms.get(operand, (_ZERO, operand)) for operand in node.operands]
        match node.op, is_dependent:
            case ((Op.ADD | Op.SUBTRACT | Op.NEGATE), _):
                linear_indices = range(len(forms))
            case ((Op.MULTIPLY | Op.DIVIDE), [True, False]):
                linear_indices = range(1)
            case (Op.MULTIPLY, [False, True]) | (Op.SELECT, [False, _, _]):
                linear_indices = range(1, len(forms))
            case _:
                return None

        def build_part(part: int) -> Node:
            operands = [
                forms[index][part] if index in linear_indices else operand
                for index, operand in enumerate(node.operands)
            ]
            if node.op is Op.SELECT:
                operands[1:] = [_broadcast(side, node) for side in operands[1:]]
            return make_elementwise(node.op, *operands, span=node.span)

        return build_part(0), build_part(1)


def _broadcast(value: Node, example: Node) -> Node:
    if has_full_shape(value.type.shape, example.type.shape):
        return value
    return Node(Op.BROADCAST, (value,), example.type)


def _undo_operation(node: Node, index: int, result: Node) -> Node | None:
    """Return the operand at `index` for which `node` equals `result`, if there is only one."""
    other = node.operands[index - 1]
    match node.op, index:
        case op, _ if op in _INVERSE_OPS:
            return make_elementwise(_INVERSE_OPS[op], result)
        case Op.ADD, _:
            return make_elementwise(Op.SUBTRACT, result, other)
        case Op.MULTIPLY, _:
            return make_elementwise(Op.DIVIDE, result, other)
        case Op.SUBTRACT, 0:
            return make_elementwise(Op.ADD, result, other)
        case Op.DIVIDE, 0:
            return make_elementwise(Op.MULTIPLY, result, other)
        case ((Op.SUBTRACT | Op.DIVIDE), 1):
            return make_elementwise(node.op, other, result)
        case Op.SQRT, _:
            return make_elementwise(Op.MULTIPLY, result, result)
        case Op.TANH, _:
            negated = make_elementwise(Op.NEGATE, result)
            logarithms = (make_elementwise(Op.LOG1P, x) for x in (result, negated))
            difference = make_elementwise(Op.SUBTRACT, *logarithms)
            return make_elementwise(Op.MULTIPLY, make_constant(0.5), difference)
        case ((Op.RESHAPE | Op.TRANSPOSE), _):
            return replace(node, operands=(result,), type=node.operands[0].type)
    return None

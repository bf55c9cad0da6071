"""Evaluates every node of a program, one at a time.

Each operation uses the `numpy` backend's expression, but nothing is fused or skipped.
"""

import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.python.dialects import NUMPY
from optdsl.backends.python.expressions import ExpressionPrinter, SourceExpression
from optdsl.backends.python.module import assemble_module, load_module
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op, OpKind


def evaluate_program(
    program: Program,
    shape: tuple[int, ...],
    random_key: Array,
    get_leaf_value: Callable[[Node], Array],
) -> Generator[tuple[Node, list[Array]], Array, dict[Node, Array]]:
    """Yields the operands of each model-wide operation, and must be sent its result."""
    functions, values = compile_program(program), dict[Node, Array]()
    for node in program.body:
        operands = [values[operand] for operand in node.operands]
        if node.op is Op.CONSTANT:
            values[node] = np.bool_(node.value) if node.type.is_boolean else np.float64(node.value)
        elif node.op.kind is OpKind.GLOBAL:
            values[node] = yield node, operands
        elif node not in functions:
            values[node] = get_leaf_value(node)
        else:
            result = functions[node](shape, random_key, *operands)
            values[node] = result[node.result_index] if isinstance(result, list | tuple) else result
    return values


@functools.lru_cache(maxsize=64)
def compile_program(program: Program) -> Mapping[Node, Callable[..., Any]]:
    printer = ExpressionPrinter(NUMPY, program, "xp.float64", set(program.body), has_tensors=True)
    nodes = [
        node
        for node in program.body
        if node.op.kind not in (OpKind.LEAF, OpKind.GLOBAL) or node.op in (Op.LENGTH, Op.ATTRIBUTE)
    ]
    return compile_nodes(printer, nodes, ["shape", "random_key"])


def compile_nodes(
    printer: ExpressionPrinter, nodes: Sequence[Node], implicit_parameters: Sequence[str]
) -> Mapping[Node, Callable[..., Any]]:
    """Return a function for each node, which takes `implicit_parameters` and then its operands."""
    lines = []
    for node in nodes:
        names = [f"x{index}" for index in range(len(node.operands))]
        code = printer.format_expression(node, [SourceExpression(name) for name in names]).code
        lines.append(f"    lambda {', '.join([*implicit_parameters, *names])}: {code},")
    table = "\n".join(["FUNCTIONS = [", *lines, "]"])
    dialect, dtype = printer.dialect, printer.program.compute_dtype
    module = load_module(assemble_module(dialect, dtype, "One function for each node.", [table]))
    return dict(zip(nodes, module["FUNCTIONS"], strict=True))

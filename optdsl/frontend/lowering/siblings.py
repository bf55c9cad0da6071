"""Lowers `sibling` and `has_sibling`. A sibling is a tensor input that the runtime supplies."""

import re

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.diagnostics.suggestions import suggest_name
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.values import CallArgument, LoweringError, describe_value
from optdsl.ir.labels import SIBLING_PREFIX
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.types import Extent, Type


def lower_sibling_builtin(
    context: LoweringContext, function: str, argument: CallArgument, span: Span
) -> Node:
    graph, spec, name = context.graph, context.graph.parameter_spec, argument.value
    if context.kind == "initializer" or context.is_in_evaluate:
        scope = "`evaluate`" if context.is_in_evaluate else "an initializer"
        message = f"`{function}` reads another parameter, but {scope} runs on one at a time"
        raise LoweringError(Code.WRONG_KIND, message, span)
    if not (isinstance(name, str) and re.fullmatch(r"\w+", name)):
        actual = f"{name!r:.100}" if isinstance(name, str) else describe_value(name)
        message = f"`{function}` needs a string of letters, digits and underscores, found {actual}"
        fix = f'pass the last component of the name, as in `{function}("bias")`'
        raise LoweringError(Code.WRONG_KIND, message, argument.span, fix)
    context.add_cost(argument.span, len(name))
    sibling = context.siblings[name] = spec.siblings.get(name)
    if function == "has_sibling":
        boolean = Type(is_boolean=True)
        return graph.add_node(Node(Op.ATTRIBUTE, type=boolean, value=bool(sibling), label=function))
    if sibling is None:
        message = f"there is no floating-point sibling `{name}`"
        fix = suggest_name(name, spec.siblings) or (
            f'pass the whole model, with its frozen parameters, or test `has_sibling("{name}")`'
        )
        raise LoweringError(Code.MISSING_SIBLING, message, span, fix)
    if name not in context.sibling_leaves:
        leaf_type = Type(tuple(map(Extent, sibling.shape)))
        storage = sibling.dtype if sibling.dtype.itemsize == 2 else spec.compute_dtype
        leaf = Node(Op.INPUT, (), leaf_type, 0, SIBLING_PREFIX + name, storage=storage, span=span)
        context.sibling_leaves[name] = graph.add_node(leaf)
    return context.sibling_leaves[name]

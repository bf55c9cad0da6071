"""Maps the names of this package's built-ins to the functions that lower them."""

from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.tensors import constructors, joining, ordering
from optdsl.frontend.lowering.values import CallArgument
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op


def lower_tensor_builtin(
    context: LoweringContext, name: str, arguments: list[CallArgument], site: str, span: Span
) -> Node:
    """Lower one of `builtins.TENSOR_FUNCTIONS`."""
    graph = context.graph
    match name:
        case "uniform" | "normal":
            return constructors.lower_random_sample(context, name, arguments, site, span)
        case "full":
            return constructors.lower_full(graph, arguments, span)
        case "concatenate":
            return joining.lower_concatenate(context, arguments, span)
        case "pad":
            return joining.lower_pad(graph, arguments, span)
        case "take":
            return ordering.lower_take(context, arguments, span)
        case "quantile":
            return ordering.lower_quantile(graph, arguments, span)
    return ordering.lower_sort(graph, Op[name.upper()], arguments, span)

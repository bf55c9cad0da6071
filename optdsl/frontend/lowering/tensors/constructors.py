"""Lowers `full`, `uniform` and `normal`."""

from collections.abc import Sequence

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.extents import check_element_count, resolve_extent
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.tensors.shapes import list_sizes
from optdsl.frontend.lowering.values import CallArgument, LoweringError
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime, Op
from optdsl.ir.types import Shape, Type

# Every integer below it is exact in float32, in which kernels receive scalars.
_KEY_MODULUS = 1 << 24


def _resolve_shape(
    graph: GraphBuilder, name: str, arguments: Sequence[CallArgument], span: Span
) -> Shape:
    shape = tuple(
        resolve_extent(graph, size.value, f"a size of `{name}`", size.span)
        for size in list_sizes(arguments, span)
    )
    check_element_count(graph, shape, span)
    return shape


def lower_full(graph: GraphBuilder, arguments: list[CallArgument], span: Span) -> Node:
    value = graph.convert_to_real(arguments[0].value, arguments[0].span)
    if value.shape:
        message = f"`full` needs a scalar, but this has shape {graph.format_shape(value.shape)}"
        fix = "to broadcast a tensor, add it to `full(0, ...)`"
        raise LoweringError(Code.WRONG_KIND, message, arguments[0].span, fix)
    tensor = graph.broadcast_node(value, _resolve_shape(graph, "full", arguments[1:], span), span)
    graph.fill_values[tensor] = value
    return tensor


def lower_random_sample(
    context: LoweringContext, name: str, arguments: list[CallArgument], site: str, span: Span
) -> Node:
    """Lower `uniform` or `normal`. Without sizes, the sample has the parameter's shape."""
    graph, counter = context.graph, context.update_counter
    sizes = [argument for argument in arguments if argument.keyword != "key"]
    shape = _resolve_shape(graph, name, sizes, span) if sizes else graph.shape
    key = next((_require_key(graph, x) for x in arguments if x.keyword == "key"), None)
    if key:
        # Another call site must be able to regenerate the sample.
        counter, site = _convert_key_to_counter(graph, key, span), f"{name}:key"
    op = Op.NORMAL if name == "normal" else Op.UNIFORM
    sample = graph.add_node(Node(op, (counter,), Type(shape), label=site, span=span))
    if key and key.binding_time is BindingTime.DATA:
        # A key that is not finite gives NaN.
        zero = graph.apply_op(Op.MULTIPLY, span, graph.add_constant(0), key)
        sample = graph.apply_op(Op.ADD, span, sample, zero)
    return sample


def _require_key(graph: GraphBuilder, argument: CallArgument) -> Node:
    key = graph.convert_to_real(argument.value, argument.span)
    if key.is_tensor:
        message = f"`key` must be a scalar, but this has shape {graph.format_shape(key.shape)}"
        raise LoweringError(Code.WRONG_KIND, message, argument.span)
    return key


def _convert_key_to_counter(graph: GraphBuilder, key: Node, span: Span) -> Node:
    """Return an integer that C can convert to an unsigned one, whatever the value of `key`."""
    integer = graph.apply_op(Op.FLOOR, span, key)
    counter = graph.apply_op(Op.MODULO, span, integer, graph.add_constant(_KEY_MODULUS))
    is_finite = graph.apply_op(Op.ISFINITE, span, key)
    return graph.add_select(is_finite, counter, graph.add_constant(0), span)

"""Operations on lists, which exist only during lowering, as tuples of values."""

from collections.abc import Sequence

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits, nested_lists
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.values import (
    CascadingError,
    ErrorValue,
    Index,
    LoweringError,
    SingleIndex,
    SliceIndex,
    Value,
    describe_value,
)
from optdsl.frontend.nested_lists import ListArgument
from optdsl.frontend.syntax import ast as syntax
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime

type ListValue = tuple[Value, ...]


def lower_list_argument(graph: GraphBuilder, argument: ListArgument) -> ListValue:
    def lower_item(item: float | str | ListArgument) -> Value:
        if isinstance(item, tuple):
            return lower_list_argument(graph, item)
        return item if isinstance(item, str) else graph.add_constant(item)

    return tuple(map(lower_item, argument))


def evaluate_list(graph: GraphBuilder, items: ListValue) -> ListArgument | None:
    """Return the values of `items`, or None if any is unknown at the graph's binding time."""
    values: list[float | str | ListArgument] = []
    for item in items:
        if isinstance(item, str):
            values.append(item)
        elif isinstance(item, Node) and item.binding_time <= graph.known_binding_time:
            values.append(graph.evaluate_node(item))
        elif isinstance(item, tuple) and (nested := evaluate_list(graph, item)) is not None:
            values.append(nested)
        else:
            return None
    return tuple(values)


def require_list(value: Value, description: str, span: Span) -> ListValue:
    if isinstance(value, ErrorValue):
        raise CascadingError
    if not isinstance(value, tuple):
        message = f"{description} needs a list, found {describe_value(value)}"
        fix = None
        if isinstance(value, Node) and value.is_tensor:
            fix = "`length(x, axis)` is the length of an axis, and `range(n)` lists its indices"
        elif isinstance(value, Node) and description == "`for`":
            fix = "write `range(n)` for the integers from 0 to n - 1"
        raise LoweringError(Code.WRONG_KIND, message, span, fix)
    return value


def reject_unknown_list_name(graph: GraphBuilder, value: Value, span: Span) -> None:
    """Raise if `value` must be a list, and is a string that the rule has compared with names."""
    if isinstance(value, str) and (
        names := sorted({name for text, name in graph.compared_strings if text == value} - {value})
    ):
        options = ", ".join(f'"{name}"' for name in names)
        message = f'`{span.text}` must be a list or one of {options}, not "{value}"'
        raise LoweringError(Code.WRONG_KIND, message, span)


def check_list_size(context: LoweringContext, items: ListValue, span: Span) -> ListValue:
    """Return the new list `items` if it is within the limits, which bound every traversal."""
    if excess := nested_lists.find_list_excess(items):
        context.raise_fatal_error(Code.LIMIT, f"this list {excess}", span)
    context.add_cost(span, nested_lists.count_list_elements(items) // 64)
    return items


def unpack_list(value: Value, target_count: int, span: Span) -> ListValue:
    items = require_list(value, f"unpacking into {target_count} targets", span)
    if len(items) != target_count:
        message = f"expected {target_count} values to unpack, found {len(items)}"
        fix = "write one target for each value, with `_` for any that you do not need"
        raise LoweringError(Code.BAD_COUNT, message, span, fix)
    return items


def concatenate_lists(
    context: LoweringContext, left: ListValue, chained: syntax.ChainedOperand, right: Value
) -> ListValue:
    if chained.operator != "+" or not isinstance(right, tuple):
        operands = f"a list and {describe_value(right)}"
        message = f"cannot apply `{chained.operator}` to {operands}"
        fix = "index the list, as in `values[0]`; to append, write `values + [x]`"
        raise LoweringError(Code.WRONG_KIND, message, chained.span, fix)
    return check_list_size(context, left + right, chained.span)


def read_list(
    context: LoweringContext, items: ListValue, indices: Sequence[Index], span: Span
) -> Value:
    index = _resolve_index(context, items, indices, span)
    if isinstance(index, slice):
        return check_list_size(context, items[index], span)
    return items[index]


def write_list(
    context: LoweringContext, items: ListValue, indices: Sequence[Index], value: Value, span: Span
) -> ListValue:
    """Return a copy of `items` in which the element at `indices` is `value`."""
    if isinstance(value, ErrorValue):
        raise CascadingError
    index = _resolve_index(context, items, indices, span)
    if isinstance(index, slice):
        fix = "concatenate the parts, as in `values = values[:i] + new_values`"
        raise LoweringError(Code.WRONG_KIND, "a slice of a list cannot be assigned", span, fix)
    return check_list_size(context, (*items[:index], value, *items[index + 1 :]), span)


def lower_len(context: LoweringContext, value: Value, span: Span) -> Node:
    reject_unknown_list_name(context.graph, value, span)
    return context.graph.add_constant(len(require_list(value, "`len`", span)))


def lower_range(context: LoweringContext, bounds: Sequence[Value], span: Span) -> ListValue:
    graph = context.graph
    integers = [
        graph.require_static_integer(bound, "an argument of `range`", span) for bound in bounds
    ]
    if integers[2:] == [0]:
        raise LoweringError(Code.BAD_COUNT, "the stride of `range` must not be 0", span)
    # One excess element is enough to exceed the limit.
    values = range(*integers)[: limits.MAX_LIST_LENGTH + 1]
    return check_list_size(context, tuple(map(graph.add_constant, values)), span)


def _resolve_index(
    context: LoweringContext, items: ListValue, indices: Sequence[Index], span: Span
) -> int | slice:
    """Return a slice, or a non-negative index that is in range."""
    match indices:
        case [SingleIndex(value, index_span)]:
            index = _require_index(context, value, index_span)
            if not -len(items) <= index < len(items):
                message = f"index {index:g} is out of range for a list of length {len(items)}"
                raise LoweringError(Code.BAD_COUNT, message, index_span)
            return index % len(items)
        case [SliceIndex() as bounds]:
            start, stop, step = (
                None if bound is None else _require_index(context, bound, bounds.span)
                for bound in (bounds.start, bounds.stop, bounds.step)
            )
            if step == 0:
                raise LoweringError(
                    Code.BAD_COUNT, "the stride of a slice must not be 0", bounds.span
                )
            return slice(start, stop, step)
    fix = "index a nested list in steps, as in `values[i][j]`"
    raise LoweringError(Code.WRONG_KIND, "a list takes one index or one slice", span, fix)


def _require_index(context: LoweringContext, value: Value, span: Span) -> int:
    if isinstance(value, Node) and value.binding_time > BindingTime.ATTRIBUTE:
        message = "an index into a list must be known before the update"
        fix = "only a tensor takes a run-time index; or choose with `a if condition else b`"
        raise LoweringError(Code.NOT_STATIC, message, span, fix)
    return context.graph.require_static_integer(value, "an index into a list", span)

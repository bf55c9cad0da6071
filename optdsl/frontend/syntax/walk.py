"""Traversals of the syntax tree, in source order and, except `strip_spans`, without recursion."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import assert_never

from optdsl.frontend.syntax import ast as syntax

SyntaxNode = syntax.Declaration | syntax.Statement | syntax.Expression


def get_children(node: SyntaxNode) -> Sequence[SyntaxNode]:
    """Return the child statements and expressions, excluding bound names and function names."""
    match node:
        case syntax.Name() | syntax.Constant():
            return ()
        case syntax.Input():
            return [node.default] if node.default else []
        case syntax.ArgumentAccess():
            return [node.optimizer]
        case syntax.ListLiteral():
            return node.items
        case syntax.Subscript():
            return [node.value, *list_index_expressions(node)]
        case syntax.Arithmetic() | syntax.Comparison():
            return [node.first, *(chained.operand for chained in node.rest)]
        case syntax.Call():
            return [argument.value for argument in node.arguments]
        case syntax.Unary():
            return [node.operand]
        case syntax.Logical():
            return node.operands
        case syntax.Membership():
            return [node.item, node.options]
        case syntax.Conditional():
            return [node.then, node.condition, node.otherwise]
        case syntax.Assign():
            subscripts = (target for target in node.targets if isinstance(target, syntax.Subscript))
            return [*subscripts, node.value]
        case syntax.Metric() | syntax.StateStatement() | syntax.Evaluate() | syntax.Return():
            return [node.value] if node.value else []
        case syntax.Require():
            return [node.condition]
        case syntax.CallStatement():
            return [node.call]
        case syntax.If():
            arms = ((branch.condition, *branch.body) for branch in node.branches)
            return [*(part for arm in arms for part in arm), *node.otherwise]
        case syntax.Repeat():
            return [node.count, *node.body]
        case syntax.For():
            return [node.iterable, *node.body]
        case syntax.Declaration():
            return [
                *(parameter.default for parameter in node.parameters if parameter.default),
                *node.body,
            ]
        case _:
            assert_never(node)


def list_index_expressions(subscript: syntax.Subscript) -> list[syntax.Expression]:
    """List the indices and the slice bounds between the brackets."""
    expressions: list[syntax.Expression] = []
    for index in subscript.indices:
        if isinstance(index, syntax.Slice):
            expressions += filter(None, (index.start, index.stop, index.step))
        elif not isinstance(index, syntax.EllipsisIndex):
            expressions.append(index)
    return expressions


def list_assigned_names(node: SyntaxNode) -> list[syntax.Name]:
    """List the variables that an assignment or a `for` header writes, in whole or in part."""
    names = []
    target: syntax.Expression
    for target in node.targets if isinstance(node, syntax.Assign | syntax.For) else ():
        while isinstance(target, syntax.Subscript):
            target = target.value
        assert isinstance(target, syntax.Name)
        names.append(target)
    return names


def iter_nodes(root: SyntaxNode) -> Iterator[SyntaxNode]:
    """Yield `root` and its descendants in pre-order."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(get_children(node)))


def find_calls(root: SyntaxNode) -> list[syntax.Call]:
    """Return all calls, including those in defaults, sorted by the offset of the function name."""
    calls = [node for node in iter_nodes(root) if isinstance(node, syntax.Call)]
    return sorted(calls, key=lambda call: call.function.span.start)


@functools.lru_cache(maxsize=1024)
def list_callee_names(declaration: syntax.Declaration) -> tuple[str, ...]:
    return tuple(dict.fromkeys(call.function.text for call in find_calls(declaration)))


def label_calls(declaration: syntax.Declaration) -> dict[int, str]:
    """Label each call, by `id`, with its callee and its ordinal among the calls of that callee."""
    counts, labels = Counter[str](), {}
    for call in find_calls(declaration):
        name = call.function.text
        counts[name] += 1
        labels[id(call)] = name if counts[name] == 1 else f"{name}#{counts[name]}"
    return labels


def find_node_deeper_than(root: SyntaxNode, depth: int) -> SyntaxNode | None:
    """Return the first node that is more than `depth` levels below `root`."""
    level = [root]
    for _ in range(depth + 1):
        level = [child for node in level for child in get_children(node)]
        if not level:
            return None
    return level[0]


def strip_spans(node: object) -> object:
    """Return a syntax tree as lists, which comments, layout and docstrings do not affect."""
    if isinstance(node, tuple):
        return [strip_spans(item) for item in node]
    if not dataclasses.is_dataclass(node):
        return node
    children = (value for name, value in vars(node).items() if name not in ("span", "doc"))
    return [type(node).__name__, *map(strip_spans, children)]

"""Lowers a wrapper's access to its inner optimizer's arguments: `inner.lr` and `inner(lr = e)`."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.diagnostics.suggestions import suggest_argument
from optdsl.frontend.lowering.context import CallFrame, LoweringContext
from optdsl.frontend.lowering.values import CallArgument, Closure, LoweringError, Value
from optdsl.frontend.syntax import ast as syntax
from optdsl.ir.labels import format_override_label
from optdsl.ir.nodes import Node

_LEARNING_RATE = "lr"


def override_arguments(
    context: LoweringContext, inner: Closure, overrides: Mapping[str, CallArgument]
) -> Closure:
    """Return `inner` with `overrides`, each in the outermost optimizer that has that argument."""
    for name, argument in overrides.items():
        path, _ = _find_owner(context, inner, name, argument.span)
        inner = _replace_argument(inner, path, name, argument.value)
    return inner


def read_argument(
    context: LoweringContext,
    inner: Closure,
    name: syntax.Name,
    lower_default: Callable[[LoweringContext, syntax.Expression], Value],
) -> Value:
    """Return the value that `inner` would receive for the argument `name`."""
    _, owner = _find_owner(context, inner, name.text, name.span)
    caller = context.frame
    for key in owner.scheduled_keys:
        context.read_schedule_counters.setdefault(key, caller.counter.label)
    if name.text in owner.arguments:
        return owner.arguments[name.text]
    depth = len(context.path_conditions)
    frame = CallFrame(owner.definition, caller.prefix, name.span, depth, caller.counter)
    context.frames.append(frame)
    try:
        for parameter in owner.definition.declaration.parameters:
            if (text := parameter.name.text) in owner.arguments:
                frame.variables[text] = owner.arguments[text]
            elif parameter.default:
                frame.variables[text] = lower_default(context, parameter.default)
            if text == name.text:
                break
        return frame.variables[name.text]
    finally:
        context.frames.pop()


def record_learning_rate(context: LoweringContext, closure: Closure, span: Span) -> None:
    """Store an overridden `lr` when `closure` runs, for `Optimizer.learning_rate` to report."""
    if closure.key_prefix is None or _LEARNING_RATE not in closure.overridden_names:
        return
    value, conditions = closure.arguments[_LEARNING_RATE], context.path_conditions
    if isinstance(value, Node) and not any(
        n.is_tensor for n in (value, *(c.node for c in conditions))
    ):
        label = format_override_label(closure.key_prefix + _LEARNING_RATE)
        rate = context.graph.convert_to_real(value, span)
        leaf = context.state_table.write_report(label, rate, -math.inf, span)
        context.state_table.pinned_keys.add(leaf.key)


def _find_owner(
    context: LoweringContext, inner: Closure, name: str, span: Span
) -> tuple[tuple[str, ...], Closure]:
    """Return the outermost optimizer that has the argument `name`, and the path to it."""
    queue, known_names = deque[tuple[tuple[str, ...], Closure]]([((), inner)]), list[str]()
    while queue:
        path, closure = queue.popleft()
        names = [parameter.name.text for parameter in closure.definition.declaration.parameters]
        if name in names:
            return path, closure
        context.add_cost(span, 1 + len(names) // 16)
        known_names += names
        queue += (
            ((*path, key), value)
            for key, value in closure.arguments.items()
            if isinstance(value, Closure)
        )
    message = f"`{inner.definition.declaration.name.text}` has no argument `{name}`"
    fix = suggest_argument(name, known_names) or f"its arguments are {', '.join(known_names)}"
    raise LoweringError(Code.BAD_ARGUMENTS, message, span, fix if known_names else None)


def _replace_argument(closure: Closure, path: tuple[str, ...], name: str, value: Value) -> Closure:
    if not path:
        arguments, names = {**closure.arguments, name: value}, closure.overridden_names | {name}
        return replace(closure, arguments=arguments, overridden_names=names)
    nested = closure.arguments[path[0]]
    assert isinstance(nested, Closure)
    nested = _replace_argument(nested, path[1:], name, value)
    return replace(closure, arguments={**closure.arguments, path[0]: nested})

"""The values that a variable can have during lowering, and the exceptions that report errors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic, Note
from optdsl.diagnostics.source import Span
from optdsl.frontend.semantic.modules import Definition
from optdsl.frontend.syntax.ast import EllipsisIndex
from optdsl.ir.nodes import Node


@dataclass(frozen=True, eq=False)
class Closure:
    """A declaration with its arguments evaluated, such as an optimizer passed to a wrapper."""

    definition: Definition
    arguments: Mapping[str, Value]
    scheduled_keys: tuple[str, ...] = ()
    """The keys of the scheduled arguments, whose schedules follow this call's step counter."""
    key_prefix: str | None = None
    """The prefix of its arguments' keys, such as `inner.`, if the host has passed them."""
    overridden_names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class PartiallyDefined:
    """A variable that is assigned on only one side of the run-time condition at `span`."""

    span: Span
    conflict: Diagnostic | None = None
    """If both sides assign it, the reason why the two values cannot be merged."""


@dataclass(frozen=True)
class ErrorValue:
    """The result of an expression whose error has already been reported."""


type Value = Node | str | Closure | tuple[Value, ...] | PartiallyDefined | ErrorValue
"""A tuple is a list, or the results of a call that has several."""


class AllAxes(tuple[Node, ...]):
    """The list of all the parameter's axes. A reduction over it gives a scalar."""


@dataclass(frozen=True)
class CallArgument:
    value: Value
    span: Span
    keyword: str | None = None


@dataclass(frozen=True)
class SingleIndex:
    value: Value
    span: Span


@dataclass(frozen=True)
class SliceIndex:
    start: Value | None
    stop: Value | None
    step: Value | None
    span: Span


type Index = SingleIndex | SliceIndex | EllipsisIndex
"""One of the comma-separated indices of a subscript, with its expressions lowered."""


class LoweringError(Exception):
    """Aborts the current statement. Lowering continues with the next, to find other errors."""

    def __init__(
        self, code: Code, message: str, span: Span, fix: str | None = None, *notes: Note
    ) -> None:
        self.diagnostic = Diagnostic(code, message, span, fix, notes)


class CascadingError(Exception):
    """Aborts a statement that uses an `ErrorValue`, without a further diagnostic."""


class FatalLoweringError(Exception):
    """Aborts the rule. Diagnostics after a failed `require` or an exceeded limit are unreliable."""


def iter_leaves(value: Value, path: str = "") -> Iterator[tuple[str, Value]]:
    """Yield `value` itself or, for a list, each innermost element with a path such as `.0.2`."""
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from iter_leaves(item, f"{path}.{index}")
    else:
        yield path, value


def list_nodes(value: Value) -> list[Node]:
    return [leaf for _, leaf in iter_leaves(value) if isinstance(leaf, Node)]


def describe_value(value: Value) -> str:
    match value:
        case str():
            return "a string"
        case Closure():
            return "an optimizer"
        case Node():
            return "a tensor" if value.is_tensor else "a scalar"
    return "a list"

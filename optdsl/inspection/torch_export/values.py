"""What is known about a value for all arguments and shapes. It selects the Python to print."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Flag, IntEnum, auto
from functools import cached_property, reduce

from optdsl.compiler import Definition
from optdsl.inspection.torch_export.intervals import UNBOUNDED, UNIT, Interval, join_intervals

_MAX_TRACKED_LENGTH = 6
_MAX_TRACKED_DEPTH = 4


class Kind(Flag):
    """The Python types that a value can have."""

    INTEGER = auto()
    FLOAT = auto()
    BOOLEAN = auto()
    TENSOR = auto()
    """In the dtype of the arithmetic. A scalar that depends on data is a tensor without axes."""
    MASK = auto()
    """A Boolean tensor."""
    STRING = auto()
    LIST = auto()
    OPTIMIZER = auto()
    NUMBER = INTEGER | FLOAT | BOOLEAN
    ARRAY = TENSOR | MASK
    TRUTH = BOOLEAN | MASK


class Shape(IntEnum):
    """A value's shape in the language. Two shapes broadcast to the larger member."""

    SCALAR = auto()
    REDUCED = auto()
    """It broadcasts to the parameter's."""
    PARAMETER = auto()
    OTHER = auto()


SCALAR_SHAPES = frozenset([Shape.SCALAR])
PARAMETER_SHAPES = frozenset([Shape.PARAMETER])


@dataclass(frozen=True)
class Value:
    kind: Kind
    shapes: frozenset[Shape] = SCALAR_SHAPES
    """The alternatives among which compile-time conditions and call sites choose."""
    is_runtime: bool = False
    is_unexpanded: bool = False
    """Whether Python may hold fewer axes or elements than the shape, as in a state's first step."""
    bounds: Interval = UNBOUNDED
    items: tuple[Value, ...] = ()
    """A list's elements, or without `has_length` one value that describes all of them."""
    has_length: bool = False
    optimizers: frozenset[Definition] = frozenset()
    argument: str | None = None
    """The constructor's argument of which this is an unmodified copy."""

    def is_always(self, kind: Kind) -> bool:
        return self.kind in kind

    def can_be(self, kind: Kind) -> bool:
        return bool(self.kind & kind)

    @property
    def is_scalar(self) -> bool:
        return self.shapes == SCALAR_SHAPES

    @property
    def has_parameter_shape(self) -> bool:
        return self.shapes == PARAMETER_SHAPES and not self.is_unexpanded

    @cached_property
    def item(self) -> Value:
        """Describes any element of a list."""
        return reduce(join_values, self.items) if self.items else INTEGER

    @cached_property
    def depth(self) -> int:
        return max((item.depth + 1 for item in self.items), default=0)


INTEGER = Value(Kind.INTEGER)
NUMBER = Value(Kind.INTEGER | Kind.FLOAT)
BOOLEAN = Value(Kind.BOOLEAN, bounds=UNIT)
STRING = Value(Kind.STRING)
_UNKNOWN = Value(~Kind.OPTIMIZER, frozenset(Shape), is_runtime=True)


def make_tensor(*shapes: Shape) -> Value:
    return Value(Kind.TENSOR, frozenset(shapes), is_runtime=True)


def make_list(items: Sequence[Value], has_length: bool = True) -> Value:
    items = [_UNKNOWN if item.depth >= _MAX_TRACKED_DEPTH else item for item in items]
    if items and (not has_length or len(items) > _MAX_TRACKED_LENGTH):
        items, has_length = [reduce(join_values, items)], False
    is_runtime = any(item.is_runtime for item in items)
    return Value(Kind.LIST, is_runtime=is_runtime, items=tuple(items), has_length=has_length)


def describe_literal(literal: object) -> Value:
    """Describe an argument that has this default. A caller can pass any other of its type."""
    if isinstance(literal, tuple):
        return make_list([*map(describe_literal, literal)] or [NUMBER], has_length=False)
    return STRING if isinstance(literal, str) else BOOLEAN if isinstance(literal, bool) else NUMBER


def generalize_value(value: Value) -> Value:
    """Describe an argument whose default is computed, and has the value `value`."""
    if value.can_be(Kind.LIST):
        items = make_list([generalize_value(value.item)], has_length=False)
        return replace(items, kind=value.kind | Kind.STRING)
    return value if value.is_always(Kind.BOOLEAN | Kind.STRING) else join_values(value, NUMBER)


def broadcast_values(kind: Kind, operands: Iterable[Value], bounds: Interval = UNBOUNDED) -> Value:
    """Describe the result of an elementwise operation."""
    operands = list(operands)
    shapes = reduce(_broadcast_shapes, (operand.shapes for operand in operands))
    # An operand that has all its elements, and can have the largest shape, expands the others.
    largest_shape = min(max(shapes), Shape.PARAMETER)
    is_unexpanded = any(x.is_unexpanded for x in operands) and not any(
        not x.is_unexpanded and not x.is_scalar and max(x.shapes) >= largest_shape for x in operands
    )
    return Value(kind, shapes, any(x.is_runtime for x in operands), is_unexpanded, bounds)


def join_values(first: Value, second: Value, is_runtime_choice: bool = False) -> Value:
    """Describe a value that is either. A run-time choice has the broadcast of their shapes."""
    if first is second:
        return first
    lists = [value for value in (first, second) if value.can_be(Kind.LIST)]
    has_length = all(x.has_length and len(x.items) == len(lists[0].items) for x in lists)
    columns = zip(*(x.items for x in lists), strict=True) if has_length else []
    if not has_length and any(x.items for x in lists):
        columns = [tuple(x.item for x in lists if x.items)]
    shapes, is_unexpanded = first.shapes | second.shapes, first.is_unexpanded | second.is_unexpanded
    if is_runtime_choice:
        shapes = _broadcast_shapes(first.shapes, second.shapes)
        is_unexpanded |= max(first.shapes) != max(second.shapes) and (
            shapes == PARAMETER_SHAPES or first.is_scalar or second.is_scalar
        )
    return Value(
        first.kind | second.kind,
        shapes,
        first.is_runtime or second.is_runtime or is_runtime_choice,
        is_unexpanded,
        join_intervals(first.bounds, second.bounds),
        tuple(join_values(column[0], column[-1], is_runtime_choice) for column in columns),
        has_length and bool(lists),
        first.optimizers | second.optimizers,
        first.argument if first.argument == second.argument else None,
    )


def _broadcast_shapes(first: frozenset[Shape], second: frozenset[Shape]) -> frozenset[Shape]:
    return frozenset(max(a, b) for a in first for b in second)

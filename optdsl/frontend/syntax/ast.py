"""The abstract syntax tree. Pipes are desugared to calls, and `x += y` to `x = x + y`.

Operator chains and `elif` chains are flat, so a sum of hundreds of terms is not a deep tree.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from optdsl.diagnostics.source import Span

DeclarationKind = Literal["optimizer", "transform", "def", "initializer", "schedule"]
DECLARATION_KINDS: tuple[str, ...] = get_args(DeclarationKind)


@dataclass(frozen=True)
class Name:
    text: str
    span: Span


@dataclass(frozen=True)
class Constant:
    value: float | bool | str
    span: Span


@dataclass(frozen=True)
class Unary:
    operator: Literal["-", "+", "not", ".T"]
    operand: Expression
    span: Span


@dataclass(frozen=True)
class ChainedOperand:
    """An operator and its right operand. The span is the operator's."""

    operator: str
    operand: Expression
    span: Span


@dataclass(frozen=True)
class Arithmetic:
    """Operators among `+ - * / % @ ^`, applied from left to right."""

    first: Expression
    rest: tuple[ChainedOperand, ...]
    span: Span


@dataclass(frozen=True)
class Comparison:
    """A chain of `< <= > >= == !=`."""

    first: Expression
    rest: tuple[ChainedOperand, ...]
    span: Span


@dataclass(frozen=True)
class Logical:
    operator: Literal["and", "or"]
    operands: tuple[Expression, ...]
    span: Span


@dataclass(frozen=True)
class Membership:
    item: Expression
    options: Expression
    """Evaluates to a list."""
    negated: bool
    span: Span


@dataclass(frozen=True)
class Conditional:
    condition: Expression
    then: Expression
    otherwise: Expression
    span: Span


@dataclass(frozen=True)
class Argument:
    keyword: Name | None
    value: Expression


@dataclass(frozen=True)
class Call:
    function: Name
    arguments: tuple[Argument, ...]
    span: Span


@dataclass(frozen=True)
class ListLiteral:
    items: tuple[Expression, ...]
    has_brackets: bool
    """False for the values of `return q, r` and of `a, b = b, a`."""
    span: Span


@dataclass(frozen=True)
class Slice:
    start: Expression | None
    stop: Expression | None
    step: Expression | None
    span: Span


@dataclass(frozen=True)
class EllipsisIndex:
    span: Span


@dataclass(frozen=True)
class Subscript:
    value: Expression
    indices: tuple[Expression | Slice | EllipsisIndex, ...]
    span: Span


@dataclass(frozen=True)
class ArgumentAccess:
    """An argument of an inner optimizer, as in `inner.lr`."""

    optimizer: Name
    name: Name
    span: Span


Expression = (
    Name
    | Constant
    | Unary
    | Arithmetic
    | Comparison
    | Logical
    | Membership
    | Conditional
    | Call
    | ListLiteral
    | Subscript
    | ArgumentAccess
)
Target = Name | Subscript
"""The left side of an assignment: a name with any number of subscripts."""


@dataclass(frozen=True)
class Assign:
    targets: tuple[Target, ...]
    value: Expression
    span: Span


@dataclass(frozen=True)
class StateStatement:
    name: Name
    value: Expression
    is_global: bool
    span: Span


@dataclass(frozen=True)
class Metric:
    """Reports a value. `name` is not a variable."""

    name: Name
    value: Expression
    span: Span


@dataclass(frozen=True)
class Require:
    condition: Expression
    message: str | None
    span: Span


@dataclass(frozen=True)
class Input:
    name: Name
    like_param: bool
    default: Expression | None
    span: Span


@dataclass(frozen=True)
class Evaluate:
    value: Expression
    span: Span


@dataclass(frozen=True)
class Branch:
    condition: Expression
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If:
    branches: tuple[Branch, ...]
    otherwise: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True)
class Repeat:
    count: Expression
    body: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True)
class For:
    targets: tuple[Name, ...]
    iterable: Expression
    body: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True)
class Return:
    value: Expression | None
    span: Span


@dataclass(frozen=True)
class CallStatement:
    """A call of an optimizer, used as a statement."""

    call: Call
    span: Span


Statement = (
    Assign
    | StateStatement
    | Require
    | Input
    | Evaluate
    | Metric
    | If
    | Repeat
    | For
    | Return
    | CallStatement
)


@dataclass(frozen=True)
class Parameter:
    name: Name
    default: Expression | None


@dataclass(frozen=True, eq=False)
class Declaration:
    kind: DeclarationKind
    name: Name
    parameters: tuple[Parameter, ...]
    doc: str | None
    body: tuple[Statement, ...]
    span: Span


@dataclass(frozen=True)
class Use:
    path: str
    span: Span


@dataclass(frozen=True)
class File:
    uses: tuple[Use, ...]
    declarations: tuple[Declaration, ...]

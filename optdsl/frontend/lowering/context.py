"""The mutable state of one lowering attempt: call stack, path conditions and diagnostics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NoReturn

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic, Note
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering.graph import GraphBuilder
from optdsl.frontend.lowering.request import InlinedCall, SiblingSpec, TracedAssignment
from optdsl.frontend.lowering.state_table import StateTable
from optdsl.frontend.lowering.values import (
    CascadingError,
    Closure,
    FatalLoweringError,
    LoweringError,
    Value,
)
from optdsl.frontend.semantic.modules import Definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.nodes import STEP_LABEL, Node
from optdsl.ir.types import Shape

_MAX_CALL_NOTES = 8


@dataclass(frozen=True)
class Condition:
    """A run-time condition and its source location."""

    node: Node
    span: Span


@dataclass(frozen=True)
class ReturnPoint:
    """A `return` statement: its path conditions, its value, and the state values at that point."""

    conditions: tuple[Condition, ...]
    value: Value | None
    state_values: dict[str, Node]
    span: Span


@dataclass
class CallFrame:
    """One inlined call."""

    definition: Definition
    prefix: str
    """The call path that makes its state labels unique. Independent of line numbers and locals."""
    call_span: Span | None
    condition_depth: int
    """The number of path conditions that enclose the call."""
    counter: Node
    """The number of times that the call has run before this update."""
    variables: dict[str, Value] = field(default_factory=dict)
    state_labels: dict[str, str] = field(default_factory=dict)
    """Maps the local name of each state to its label."""
    return_points: list[ReturnPoint] = field(default_factory=list)
    iteration_suffix: str = ""
    """The iteration index of each enclosing `repeat`, as in `[0][2]`."""
    static_conditions: list[Condition] = field(default_factory=list)
    """The compile-time conditions that have selected the current statement."""
    declaration_conditions: dict[str, frozenset[Condition]] = field(default_factory=dict)
    """For each global state, the `static_conditions` of its declaration."""
    global_counter: Node | None = None
    """Like `counter`, but for the whole model. Created when it is first read."""
    global_condition: Node | None = None
    """Whether any parameter reaches the call. Created when it is first read."""


class LoweringContext:
    """`inline_call` is injected because the expression and statement modules recurse mutually."""

    def __init__(
        self,
        graph: GraphBuilder,
        kind: syntax.DeclarationKind,
        state_shapes: Mapping[str, Shape | None],
        inline_call: Callable[[LoweringContext, Closure, str, Span | None], Value | None],
    ) -> None:
        self.graph = graph
        self.kind = kind
        self.state_table = StateTable(graph, state_shapes)
        self.inline_call = inline_call
        self.frames: list[CallFrame] = []
        self.path_conditions: list[Condition] = []
        """The run-time conditions under which the current statement runs, outermost first."""
        self.diagnostics: list[Diagnostic] = []
        self.glob_matches: dict[str, bool] = {}
        self.siblings: dict[str, SiblingSpec | None] = {}
        self.sibling_leaves: dict[str, Node] = {}
        self.step_checks: list[Node] = []
        self.assignments: list[TracedAssignment] = []
        self.step_counters: dict[str, str] = {}
        self.read_schedule_counters: dict[str, str] = {}
        """The counters of the schedules that a wrapper reads, in case it never calls their rule."""
        self.calls: list[InlinedCall] = []
        self.model_wide_nodes: set[Node] = set()
        """The nodes that are already verified to be equal for all parameters."""
        self.inputs: dict[str, Node] = {}
        self.evaluation_value: Node | None = None
        self.is_in_evaluate = False
        self.persistent_nodes: set[Node] = set()
        """The nodes that are already verified to be readable by an `evaluate` statement."""
        self.observe_expression: Callable[[syntax.Expression, Value], None] | None = None
        """Receives each expression, and each name that is assigned, with its value."""
        self._cost = 0
        self._depth = 0
        self._reported: set[tuple[Code, Span]] = set()
        self._call_labels: dict[syntax.Declaration, dict[int, str]] = {}
        self.update_counter = graph.add_constant(0)
        if kind in ("optimizer", "transform"):
            always = graph.add_constant(True, is_boolean=True)
            self.update_counter = self.state_table.add_counter(STEP_LABEL, always)

    @property
    def frame(self) -> CallFrame:
        return self.frames[-1]

    @property
    def inlined_size(self) -> int:
        """The work done so far, in expressions. One branch or built-in may add many nodes."""
        return max(self._cost, len(self.graph.nodes))

    def get_call_site_label(self, call: syntax.Call) -> str:
        """Label `call` with the path of calls to it, and the iterations of the enclosing loops."""
        declaration = self.frame.definition.declaration
        if declaration not in self._call_labels:
            self._call_labels[declaration] = walk.label_calls(declaration)
        self.add_cost(call.span, len(self.frame.prefix) // 256)
        label = self._call_labels[declaration][id(call)]
        return self.frame.prefix + label + self.frame.iteration_suffix

    @contextmanager
    def enter_nested(self, span: Span) -> Iterator[None]:
        """Count one expression and one nesting level against the inlining limits."""
        self.add_cost(span)
        if self._depth >= limits.MAX_INLINED_DEPTH:
            message = f"after inlining, this nests more than {limits.MAX_INLINED_DEPTH} levels deep"
            self.raise_fatal_error(Code.LIMIT, message, span)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def add_cost(self, span: Span, amount: int = 1) -> None:
        """Count `amount` expressions against the size limit.

        Every operation whose time is not proportional to its source text must call this.
        """
        self._cost += amount
        if self.inlined_size > limits.MAX_INLINED_SIZE:
            message = (
                f"after inlining, the rule has more than {limits.MAX_INLINED_SIZE:,} expressions"
            )
            self.raise_fatal_error(Code.LIMIT, message, span)

    @contextmanager
    def recover_from_errors(self) -> Iterator[None]:
        """Report a `LoweringError` and suppress a `CascadingError`, then continue."""
        try:
            yield
        except LoweringError as error:
            self.report_diagnostic(error.diagnostic)
        except CascadingError:
            pass

    def report_diagnostic(self, diagnostic: Diagnostic) -> None:
        if (diagnostic.code, diagnostic.span) in self._reported:
            return
        self._reported.add((diagnostic.code, diagnostic.span))
        call_notes = [
            Note(f"in `{frame.definition.declaration.name.text}`, called here", frame.call_span)
            for frame in reversed(self.frames)
            if frame.call_span
        ]
        notes = (*diagnostic.notes, *call_notes[:_MAX_CALL_NOTES])
        self.diagnostics.append(replace(diagnostic, notes=notes))
        if len(self.diagnostics) >= limits.MAX_DIAGNOSTICS:
            raise FatalLoweringError

    def truncate_diagnostics(self, count: int) -> None:
        """Keep the first `count` diagnostics. The others concern code that proved to be dead."""
        self._reported -= {(removed.code, removed.span) for removed in self.diagnostics[count:]}
        del self.diagnostics[count:]

    def raise_fatal_error(self, code: Code, message: str, span: Span) -> NoReturn:
        self.report_diagnostic(Diagnostic(code, message, span))
        raise FatalLoweringError

    def require_parameter(self, name: str, span: Span) -> None:
        """Raise if the built-in `name` needs a parameter, or a model, that is unavailable here."""
        if self.kind == "schedule":
            message = f"`{name}` depends on a parameter, but a schedule has none"
            raise LoweringError(Code.WRONG_KIND, message, span, "pass the value as an argument")
        if name.startswith("global_") and (self.kind == "initializer" or self.is_in_evaluate):
            scope = "`evaluate`" if self.is_in_evaluate else "an initializer"
            message = f"`{name}` reduces over all parameters, but {scope} runs on one at a time"
            raise LoweringError(Code.WRONG_KIND, message, span)

    def reject_tensor_conditions(self, description: str, span: Span) -> None:
        """Raise if the current call is under a tensor condition.

        A call that runs for only some elements has no step count, and so no first step at which to
        initialize a state.
        """
        self.add_cost(span, self.frame.condition_depth // 32)
        for condition in self.path_conditions[: self.frame.condition_depth]:
            if condition.node.is_tensor:
                raise LoweringError(
                    Code.STATE_UNDER_TENSOR_CONDITION,
                    f"a call that uses {description} cannot run for some elements only",
                    span,
                    "make the call before the condition, and select from its result",
                    Note("this condition is a tensor", condition.span),
                )

"""The mutable state of a translation: what is known of each function, and of the current one."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import cached_property

from optdsl.compiler import Definition, list_rule_arguments
from optdsl.diagnostics.errors import UnavailableError
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.semantic import builtins
from optdsl.frontend.semantic.modules import collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.inspection.torch_export.code import Code, format_literal, format_tuple
from optdsl.inspection.torch_export.comments import assign_comments
from optdsl.inspection.torch_export.names import NameTable
from optdsl.inspection.torch_export.values import Shape, Value, describe_literal, make_tensor

PARAMETER = make_tensor(Shape.PARAMETER)
MODEL_WIDE_FUNCTIONS = builtins.GLOBAL_REDUCTIONS | builtins.MODEL_EVALUATIONS
_MAX_COST = 8 * limits.MAX_INLINED_SIZE

type Line = tuple[int, str]
"""A statement, a block's header or a comment, after its indentation depth."""


class Need(Flag):
    """What a function requires of its callers."""

    PARAM = auto()
    GRAD = auto()
    CONTEXT = auto()
    LABEL = auto()
    """Each call has a dictionary of states, or a context, of its own."""
    SITE = auto()
    """Its calls must be ordered among those of other parameters."""
    YIELD = auto()


@dataclass(eq=False)
class Function:
    """What is known of a declaration over all of its calls, and its latest translation."""

    definition: Definition
    arguments: dict[str, Value] = field(default_factory=dict)
    omitted: set[str] = field(default_factory=set)
    """The arguments that take their default in some call."""
    overridable: set[str] = field(default_factory=set)
    """The arguments with a computed default that the constructor can replace."""
    is_unconditional: bool = False
    """Whether it runs for every parameter."""
    needs: Need = field(default_factory=lambda: Need(0))
    result: Value = PARAMETER
    lines: list[Line] = field(default_factory=list)
    checks: list[tuple[Line, ...]] = field(default_factory=list)
    """The requirements that read only the constructor's arguments."""
    errors: list[UnavailableError] = field(default_factory=list)
    is_stale: bool = True
    is_in_progress: bool = False

    @cached_property
    def comments(self) -> dict[int, list[str]]:
        return assign_comments(self.definition.declaration)

    @cached_property
    def literal_defaults(self) -> dict[str, Value]:
        defaults = {x.name: x.literal_default for x in list_rule_arguments(self.definition)}
        return {name: describe_literal(x) for name, x in defaults.items() if x is not None}

    @cached_property
    def call_labels(self) -> dict[int, str]:
        return walk.label_calls(self.definition.declaration)

    @cached_property
    def nodes(self) -> list[walk.SyntaxNode]:
        return list(walk.iter_nodes(self.definition.declaration))

    @cached_property
    def local_state_names(self) -> set[str]:
        """The names that are a state on some paths, and can be a plain variable on others."""
        names = set()
        for node in self.nodes:
            bodies = [x.body for x in node.branches] if isinstance(node, syntax.If) else []
            bodies.append(getattr(node, "otherwise" if bodies else "body", ()))
            for body in bodies:
                end = max((x.span.end for root in body for x in walk.iter_nodes(root)), default=0)
                names |= {
                    state.name.text
                    for state in body
                    if isinstance(state, syntax.StateStatement)
                    for offset in self.assignment_offsets.get(state.name.text, ())
                    if not state.span.end <= offset < end
                }
        return names

    @cached_property
    def assignment_offsets(self) -> dict[str, list[int]]:
        offsets: dict[str, list[int]] = {}
        for name in (name for node in self.nodes for name in walk.list_assigned_names(node)):
            offsets.setdefault(name.text, []).append(name.span.start)
        return offsets

    @cached_property
    def last_reads(self) -> dict[str, int]:
        """The offset of each name's last read."""
        return {x.text: x.span.start for x in self.nodes if isinstance(x, syntax.Name)}


class Program:
    """The functions of one module. The two callbacks recurse mutually with most modules."""

    def __init__(
        self,
        roots: Sequence[Definition],
        unexpanded_spans: Container[Span],
        translate_expression: Callable[[Scope, syntax.Expression], Code],
        translate_function: Callable[[Program, Function], None],
    ) -> None:
        self.root, self.unexpanded_spans = roots[0], unexpanded_spans
        self.names = NameTable(collect_reachable_definitions(roots))
        self.translate_expression, self.translate_function = (
            translate_expression,
            translate_function,
        )
        self.functions: dict[Definition, Function] = {}
        self.state_values: dict[tuple[Definition, str], Value] = {}
        """The value of each state at the end of its call, according to the previous attempt."""
        self.next_state_values: dict[tuple[Definition, str], Value] = {}
        self.features: set[str] = set()
        """The built-ins and statements that the optimizer's class must support."""
        self.inputs: dict[str, bool] = {}
        """For each input, whether it is a tensor."""
        self.checked_arguments: dict[str, None] = {}
        self.uses_context = False
        self.cost = 0
        self._has_effects: dict[Definition, bool] = {}

    def get_function(self, definition: Definition) -> Function:
        return self.functions.get(definition) or self.functions.setdefault(
            definition, Function(definition)
        )

    def has_effects(self, definition: Definition, nodes: Iterable[walk.SyntaxNode]) -> bool:
        """Return whether skipping `nodes`, of `definition`, could change a state or a reduction."""
        for node in nodes:
            self.cost += 1
            match node:
                case syntax.StateStatement() | syntax.Metric():
                    return True
                case syntax.Call(function=syntax.Name(text=name)):
                    if callee := definition.module.resolve_name(name):
                        if self._has_call_effects(callee):
                            return True
                    elif name in MODEL_WIDE_FUNCTIONS or name not in builtins.FUNCTIONS:
                        return True
        return False

    def _has_call_effects(self, callee: Definition) -> bool:
        if callee not in self._has_effects:
            # An inner optimizer can have the name of the declaration that calls it.
            self._has_effects[callee] = True
            nodes = list(walk.iter_nodes(callee.declaration))
            self._has_effects[callee] = self.has_effects(callee, nodes) or any(
                isinstance(x, syntax.Name) and x.text in ("step", "global_step") for x in nodes
            )
        return self._has_effects[callee]


@dataclass
class Loop:
    index_name: str
    is_indexed: bool = False
    site: int | None = None


class Scope:
    """One translation of one function."""

    def __init__(self, program: Program, function: Function) -> None:
        self.program, self.function, self.names = program, function, program.names
        self.definition = function.definition
        self.variables: dict[str, Code] = {}
        self.state_targets: dict[str, str] = {}
        """The Python variable or dictionary item of each state."""
        self.write_backs: list[Line] = []
        """The statements that store the states which are kept in variables."""
        self.errors: list[UnavailableError] = []
        """They count only in the last translation, which knows the states' shapes."""
        self.lines: list[Line] = []
        self.checks: list[tuple[Line, ...]] = []
        self.prologue: set[str] = set()
        """Which of `state`, `step`, `global_state` and `global_step` the body reads."""
        self.needs = Need(0)
        self.exits: list[tuple[Code, dict[str, Code], bool]] = []
        """The result, the variables, and whether a run-time condition selects each `return`."""
        self.loops: list[Loop] = []
        self.depth = 1
        self.site_count = 0
        self.mask_depth = 0
        self.conditions: list[bool] = []
        """For each enclosing condition or loop, whether it is decided at run time."""
        self.first_lines: list[Line] = []
        self.masked_names: dict[str, str] = {}
        """Under a tensor condition, the temporary that receives each assignment."""

    def translate(self, expression: syntax.Expression) -> Code:
        self.add_cost(1, expression.span)
        code = self.program.translate_expression(self, expression)
        # Unlike the IR, an export expands a state that has the parameter's shape from the start.
        is_expanded = isinstance(expression, syntax.Name) and code.value.has_parameter_shape
        if expression.span in self.program.unexpanded_spans and not is_expanded:
            return replace(code, value=replace(code.value, is_unexpanded=True))
        return code

    def add_cost(self, amount: int, span: Span) -> None:
        """Count `amount` expressions against the limit on the work of one export."""
        self.program.cost += amount
        if self.program.cost > _MAX_COST:
            raise make_export_error(f"it takes more than {_MAX_COST:,} expressions", span)

    def add_line(self, text: str, extra_depth: int = 0) -> None:
        self.lines.append((self.depth + extra_depth, text))

    def has_effects(self, *roots: walk.SyntaxNode) -> bool:
        nodes = (node for root in roots for node in walk.iter_nodes(root))
        return self.program.has_effects(self.definition, nodes)

    @contextmanager
    def enter_condition(self, is_runtime: bool, extra_depth: int = 0) -> Iterator[None]:
        self.conditions.append(is_runtime)
        self.depth += extra_depth
        yield
        self.depth -= extra_depth
        self.conditions.pop()

    @property
    def is_runtime_conditional(self) -> bool:
        return any(self.conditions)

    @property
    def is_unconditional(self) -> bool:
        """Whether every parameter reaches the current expression."""
        return self.function.is_unconditional and not (self.conditions or self.exits)

    def use_context(self, needs: Need = Need.CONTEXT) -> str:
        self.needs |= needs | Need.CONTEXT
        self.program.uses_context = True
        return "context"

    def use_template(self) -> str:
        """Return a tensor with the parameter's shape and device, and the arithmetic's dtype."""
        if Need.CONTEXT in self.function.needs and self.definition.declaration.kind != "optimizer":
            return f"{self.use_context()}.param"
        self.needs |= Need.PARAM
        return "param"

    def format_label(self, name: str, suffix: str = "") -> str:
        """Return a string that differs between the iterations of the enclosing loops."""
        for loop in self.loops:
            loop.is_indexed = True
        indices = "".join(f"[{{{loop.index_name}}}]" for loop in self.loops)
        return "f" * bool(indices) + format_literal(name + indices + suffix)

    def format_site(self) -> str:
        """Return a tuple that increases with each site that one call reaches."""
        self.needs |= Need.SITE
        parts: list[object] = []
        for loop in self.loops:
            loop.is_indexed = True
            loop.site = loop.site or self._create_site()
            parts += [loop.site, loop.index_name]
        return "site=" + format_tuple([*parts, self._create_site()])

    def _create_site(self) -> int:
        self.site_count += 1
        return self.site_count


def make_export_error(reason: str, span: Span) -> UnavailableError:
    return UnavailableError(f"cannot export `{span.text[:60]}` at {span} to PyTorch: {reason}")

"""Lowers a rule along one path through its compile-time conditions, by forcing their outcomes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from optdsl.compiler.fingerprint import collect_argument_keys, compute_fingerprint
from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import Invocation, LoweredRule, ParameterSpec
from optdsl.frontend.lowering.statements import inline_call
from optdsl.frontend.lowering.values import Closure, Value
from optdsl.frontend.semantic.modules import Definition
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk
from optdsl.ir.evaluate import Evaluator
from optdsl.ir.nodes import Node, collect_ancestors
from optdsl.ir.ops import Op

_PLACEHOLDER_PARAMETER = ParameterSpec("weight", (4, 3))

type ConditionId = tuple[Span | None, int]
"""A condition's source location and fingerprint, which are the same on every path."""


class Condition(NamedTuple):
    outcome: bool
    argument_keys: frozenset[str]
    call_inputs: frozenset[str] | None
    """The argument keys and strings that reach the enclosing optimizer or transform call.

    It is None in the outermost rule, which all of them reach.
    """


@dataclass
class LoweredPath:
    lowered: LoweredRule | None = None
    """None if lowering has failed."""
    has_unexpected_error: bool = False
    """Lowering has failed other than by a `require`."""
    conditions: dict[ConditionId, Condition] = field(default_factory=dict)
    """The conditions that could have another outcome, in the order of evaluation."""
    count_keys: set[str] = field(default_factory=set)
    """The arguments of `repeat` counts, axes and sizes."""
    bound_names: dict[str, set[str]] = field(default_factory=dict)
    """For each argument key, the names of the callees' optional arguments that it is passed as."""
    compared_strings: set[tuple[str, str]] = field(default_factory=set)
    glob_matches: Mapping[str, bool] = field(default_factory=dict)
    depends_on_lengths: bool = False


@functools.lru_cache(maxsize=64)
def lower_path(
    invocation: Invocation,
    argument_values: tuple[tuple[str, float], ...],
    parameter: ParameterSpec | None,
    outcomes: frozenset[tuple[ConditionId, bool]],
) -> LoweredPath:
    """Force `outcomes`. Without a `parameter`, conditions on its attributes can be forced too."""
    path, values = LoweredPath(), dict(argument_values)
    variable_ops = (Op.ARGUMENT,) if parameter else (Op.ARGUMENT, Op.ATTRIBUTE, Op.LENGTH, Op.LAYER)

    def prepare_context(context: LoweringContext) -> None:
        recorder = _PathRecorder(context, path, values, dict(outcomes), variable_ops)
        context.graph.evaluate_node, context.inline_call = recorder, recorder.record_call
        path.glob_matches = context.glob_matches
        path.compared_strings = context.graph.compared_strings

    try:
        spec = parameter or _PLACEHOLDER_PARAMETER
        path.lowered = lower_rule(invocation, values, spec, prepare_context=prepare_context)
    except RuleError as error:
        path.has_unexpected_error = any(d.code != Code.REQUIRE_FAILED for d in error.diagnostics)
    return path


class _PathRecorder(Evaluator):
    """Forces and records the outcomes of the conditions that depend on `variable_ops`."""

    def __init__(
        self,
        context: LoweringContext,
        path: LoweredPath,
        argument_values: Mapping[str, float],
        outcomes: Mapping[ConditionId, bool],
        variable_ops: tuple[Op, ...],
    ) -> None:
        spec = context.graph.parameter_spec
        super().__init__(spec.add_layer_values(argument_values), spec.shape)
        self._context, self._path = context, path
        self._outcomes, self._variable_ops = outcomes, variable_ops
        self._call_inputs: frozenset[str] | None = None

    def __call__(self, root: Node) -> float:
        value, path = super().__call__(root), self._path
        # A `require` that holds hides no code, and its other outcome has no program.
        is_satisfied = bool(value) and self._is_in_requirement(root.span)
        path.depends_on_lengths |= any(node.op is Op.LENGTH for node in collect_ancestors([root]))
        if is_satisfied or self._is_fixed(root):
            return value
        nodes = collect_ancestors([root], stop=self._is_fixed)
        keys = frozenset(node.label for node in nodes if node.op is Op.ARGUMENT)
        if not root.type.is_boolean:
            path.count_keys |= keys
            if value:  # Only a count of 0 hides code.
                return value
        condition_id = (root.span, compute_fingerprint([root]))
        outcome = self._outcomes.get(condition_id, bool(value))
        previous = path.conditions.get(condition_id)
        is_shared = previous and previous.call_inputs != self._call_inputs
        call_inputs = None if is_shared else self._call_inputs
        path.conditions[condition_id] = Condition(outcome, keys, call_inputs)
        return float(outcome)

    def record_call(
        self, context: LoweringContext, closure: Closure, prefix: str, call_span: Span | None
    ) -> Value | None:
        declaration, outer_inputs = closure.definition.declaration, self._call_inputs
        for parameter in declaration.parameters:
            value = closure.arguments.get(parameter.name.text)
            if parameter.default and isinstance(value, Node) and not value.operands:
                for key in collect_argument_keys([value]):
                    self._path.bound_names.setdefault(key, set()).add(parameter.name.text)
        if declaration.kind in ("optimizer", "transform"):
            values = list(_flatten_closures([closure, context.frame.variables.get("grad")]))
            keys = collect_argument_keys(value for value in values if isinstance(value, Node))
            self._call_inputs = keys | {value for value in values if isinstance(value, str)}
        try:
            return inline_call(context, closure, prefix, call_span)
        finally:
            self._call_inputs = outer_inputs

    def _is_in_requirement(self, span: Span | None) -> bool:
        # Indices are analyzed after the outermost call has returned.
        return (
            bool(self._context.frames)
            and span is not None
            and any(
                outer.start <= span.start < outer.end and outer.source == span.source
                for outer in _list_requirement_spans(self._context.frame.definition)
            )
        )

    def _is_fixed(self, node: Node) -> bool:
        """Return whether `node` has one value on all paths, as `ndim > 1 and flag` for a vector."""
        if node.op is Op.NOT:
            return self._is_fixed(node.operands[0])
        if node.op in (Op.AND, Op.OR):
            values = [Evaluator.__call__(self, x) for x in node.operands if self._is_fixed(x)]
            return len(values) == len(node.operands) or (node.op is Op.OR) in values
        return all(ancestor.op not in self._variable_ops for ancestor in collect_ancestors([node]))


def _flatten_closures(values: Iterable[Value | None]) -> Iterator[Value | None]:
    for value in values:
        if isinstance(value, Closure):
            yield from _flatten_closures(value.arguments.values())
        elif isinstance(value, tuple):
            yield from _flatten_closures(value)
        else:
            yield value


@functools.lru_cache(maxsize=256)
def _list_requirement_spans(definition: Definition) -> list[Span]:
    nodes = walk.iter_nodes(definition.declaration)
    return [node.condition.span for node in nodes if isinstance(node, syntax.Require)]

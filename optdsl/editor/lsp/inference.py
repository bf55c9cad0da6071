"""The analyses that lower a rule. They are slow, so the server runs them on worker threads."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from optdsl.compiler.specialize import list_state_nodes, list_unread_states, omit_states
from optdsl.compiler.validate import find_probable_errors, generate_sample_invocations
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.errors import RuleError
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import Invocation, LoweredRule, ParameterSpec
from optdsl.frontend.lowering.values import ErrorValue, PartiallyDefined, Value, describe_value
from optdsl.frontend.semantic.modules import Definition, Module, collect_reachable_definitions
from optdsl.frontend.syntax import ast as syntax
from optdsl.ir.nodes import Node
from optdsl.ir.types import resolve_shape

type Shape = tuple[int, ...]

_SAMPLE_SHAPES = ((768, 512), (768,), (768, 768), (64, 3, 3, 32))


@dataclass(frozen=True)
class RuleKey:
    """Identifies a rule across edits: it is equal while the rule and its callees are unchanged."""

    declarations: tuple[syntax.Declaration, ...]
    definition: Definition = field(compare=False)

    @classmethod
    def from_definition(cls, definition: Definition) -> Self:
        reachable = collect_reachable_definitions([definition])
        return cls(tuple(callee.declaration for callee in reachable), definition)


@dataclass
class RuleProfile:
    """What lowering shows about a rule, for the first sample shape that reaches each part."""

    values: dict[Span, str] = field(default_factory=dict)
    """A description of the value of each name that is read or assigned."""
    state_size: str | None = None


def find_lowering_errors(key: RuleKey) -> list[Diagnostic]:
    declaration, module = key.definition.declaration, key.definition.module
    try:
        return find_probable_errors(
            Module(module.source, [declaration], module.definitions.values())
        )
    except RuleError as error:
        return list(error.diagnostics)


def profile_rule(key: RuleKey, is_exhaustive: bool) -> RuleProfile:
    """Lower the rule with its defaults. `is_exhaustive` tries to reach the other branches too."""
    profile = RuleProfile()
    for index, (invocation, values) in enumerate(generate_sample_invocations(key.definition)):
        for shape in _SAMPLE_SHAPES:
            descriptions: dict[Span, str] = {}
            with suppress(RuleError):
                lowered = _lower_with_descriptions(invocation, values, shape, descriptions)
                if index == 0 and profile.state_size is None:
                    profile.state_size = _describe_state_size(lowered, values, shape)
            profile.values = descriptions | profile.values
            if profile.state_size and not is_exhaustive:
                return profile
    return profile


def _lower_with_descriptions(
    invocation: Invocation,
    argument_values: Mapping[str, float],
    shape: Shape,
    descriptions: dict[Span, str],
) -> LoweredRule:
    def prepare_context(context: LoweringContext) -> None:
        def observe_name(name: syntax.Expression, value: Value) -> None:
            if not isinstance(name, syntax.Name):
                return
            if name.span in descriptions or isinstance(value, ErrorValue | PartiallyDefined):
                return
            label = context.frame.state_labels.get(name.text, name.text * (name.text == "param"))
            value = context.state_table.leaves.get(label, value)
            descriptions[name.span] = _describe_shape(value, shape)

        # Only the last attempt has the final shapes of the states.
        descriptions.clear()
        context.observe_expression = observe_name

    parameter = ParameterSpec("weight", shape)
    return lower_rule(invocation, argument_values, parameter, prepare_context=prepare_context)


def _describe_shape(value: Value, shape: Shape) -> str:
    if isinstance(value, Node) and value.is_tensor:
        value_shape = resolve_shape(value.shape, shape)
        return f"a tensor of shape `{value_shape}`, for a parameter of shape `{shape}`"
    return describe_value(value) + (f" of length {len(value)}" if isinstance(value, tuple) else "")


def _describe_state_size(lowered: LoweredRule, values: Mapping[str, float], shape: Shape) -> str:
    lowered = omit_states(lowered, list_unread_states(lowered, values))
    byte_count = sum(
        node.storage.count_bytes(resolve_shape(node.shape, shape) if node.is_tensor else ())
        for node in list_state_nodes(lowered)
        if node.storage
    )
    return (
        f"State: {round(byte_count / math.prod(shape), 2):g} bytes per weight"
        f" ({byte_count:,} bytes for a float32 parameter of shape `{shape}`, with the defaults)"
    )

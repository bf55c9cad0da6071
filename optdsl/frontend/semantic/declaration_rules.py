"""What each kind of declaration may read, assign, call and contain."""

from dataclasses import dataclass

from optdsl.frontend.semantic.builtins import GLOBAL_STEP, PARAMETER_ATTRIBUTES, RESERVED
from optdsl.frontend.syntax.ast import DeclarationKind

OPTION_NAMES = (
    *("backend", "param_groups", "tied", "state_dtype", "rounding"),
    *("seed", "layout", "shard", "check_finite", "metrics", "learning_rate"),
)
"""Keyword arguments that Python callers pass in addition to a rule's arguments."""

PURE_KINDS: tuple[DeclarationKind, ...] = ("def", "schedule")


@dataclass(frozen=True)
class DeclarationRules:
    description: str
    visible_names: tuple[str, ...] = ()
    assignable_names: tuple[str, ...] = ()
    callable_kinds: tuple[DeclarationKind, ...] = PURE_KINDS
    is_stateful: bool = False
    """Whether it may contain `state`, `input` and `evaluate`."""
    has_parameter: bool = True
    takes_options: bool = False
    returns_value: bool = True
    first_argument: str | None = None
    """A description of the required first argument, or None if none is required."""


DECLARATION_RULES: dict[DeclarationKind, DeclarationRules] = {
    "optimizer": DeclarationRules(
        "an optimizer",
        visible_names=(*RESERVED, GLOBAL_STEP, *PARAMETER_ATTRIBUTES),
        assignable_names=("param", "grad"),
        callable_kinds=(*PURE_KINDS, "transform", "optimizer"),
        is_stateful=True,
        takes_options=True,
        returns_value=False,
    ),
    "transform": DeclarationRules(
        "a transform",
        visible_names=(*RESERVED, GLOBAL_STEP, *PARAMETER_ATTRIBUTES),
        callable_kinds=(*PURE_KINDS, "transform"),
        is_stateful=True,
        takes_options=True,
        first_argument="the value to transform",
    ),
    "def": DeclarationRules("a `def`", visible_names=PARAMETER_ATTRIBUTES),
    "initializer": DeclarationRules(
        "an initializer",
        visible_names=("param", *PARAMETER_ATTRIBUTES),
        callable_kinds=(*PURE_KINDS, "initializer"),
        takes_options=True,
    ),
    "schedule": DeclarationRules(
        "a schedule", has_parameter=False, first_argument="the number of updates already made"
    ),
}

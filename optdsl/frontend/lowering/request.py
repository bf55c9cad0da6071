"""The inputs and the result of lowering."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, get_args

from optdsl.diagnostics.source import Span
from optdsl.frontend.nested_lists import ListArgument
from optdsl.frontend.semantic.modules import Definition
from optdsl.ir.evaluate import Evaluator
from optdsl.ir.nodes import Node, Program, collect_ancestors
from optdsl.ir.ops import Op
from optdsl.ir.storage_format import Storage
from optdsl.ir.types import DType

Layout = Literal["mlx", "torch", "jax"]
Role = Literal["embedding", "head", "hidden"]
ROLES: tuple[Role, ...] = get_args(Role)
_LAYER_INDEX_KEY, _LAYER_COUNT_KEY = f"{Op.LAYER}:layer_index", f"{Op.LAYER}:layer_count"


@dataclass(frozen=True)
class NumericArgument:
    """An argument whose value is not compiled into the code, but looked up by `key` at run time."""

    key: str
    is_scheduled: bool = False
    is_step_invariant: bool = False
    """The schedule is a constant whose value is unknown until the step, such as a traced array."""


@dataclass(frozen=True)
class Invocation:
    """A declaration with the arguments that the host passes. The others take their defaults."""

    definition: Definition
    arguments: tuple[tuple[str, NumericArgument | str | ListArgument | Invocation], ...]


class SiblingSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class ParameterSpec:
    """The name, shape and dtypes of the parameter that a rule is applied to."""

    name: str
    shape: tuple[int, ...]
    dtype: DType = DType.FLOAT32
    grad_dtype: DType = DType.FLOAT32
    layout: Layout = "mlx"
    scalar_dtype: DType = DType.FLOAT32
    """The dtype of scalar states, which are stored in vectors that the whole model shares."""
    state_dtype: Storage | None = None
    """The storage format of the states that tolerate low precision."""
    input_dtype: DType | None = None
    """The dtype of tensor inputs, if it differs from `compute_dtype`."""
    given_inputs: frozenset[str] = frozenset()
    """The inputs that have a default and that the update receives."""
    has_metrics: bool = False
    batch_axes: int | None = 0
    """The number of leading axes that index separate matrices, or None if that is unknown."""
    ignores_layout: bool = False
    """Whether `layout` applies only to the fans and channel axes that a user's rule reads."""
    role: Role = "hidden"
    layer_index: int = 0
    layer_count: int = 1
    predicate_groups: frozenset[str] = frozenset()
    """The groups whose key is a function that accepts the parameter. Lowering ignores them."""
    siblings: Mapping[str, SiblingSpec] = field(default_factory=dict, hash=False)
    """By the last component of their names. Empty unless the rule can read a sibling."""

    @property
    def compute_dtype(self) -> DType:
        return DType.FLOAT64 if self.dtype is DType.FLOAT64 else DType.FLOAT32

    @property
    def layer_values(self) -> dict[str, float]:
        """The values of the `Op.LAYER` leaves, by key."""
        return {_LAYER_INDEX_KEY: self.layer_index, _LAYER_COUNT_KEY: self.layer_count}

    def add_layer_values(self, argument_values: Mapping[str, float]) -> dict[str, float]:
        return {**argument_values, **self.layer_values}


@dataclass(frozen=True)
class TracedAssignment:
    """An assignment to a variable, recorded for `optdsl.trace`."""

    name: str
    """Qualified by the call path, like a state's label, and by the iteration of each `repeat`."""
    value: Node
    conditions: tuple[Node, ...]
    span: Span


@dataclass(frozen=True)
class InlinedCall:
    """A call of an optimizer or a transform, recorded to migrate its saved states."""

    name: str
    prefix: str
    """The prefix of its states' labels."""
    counter_label: str


@dataclass(frozen=True)
class IndexCheck:
    """A run-time index that is not provably valid."""

    has_failed: Node
    span: Span


@dataclass(frozen=True, eq=False)
class LoweredRule:
    """A lowered program, and the conditions under which it is valid."""

    program: Program
    evaluation_program: Program | None
    """Computes the evaluation weights, if the rule has an `evaluate` statement."""
    guards: Mapping[Node, float]
    """The static values that the program is specialized on.

    The program is valid for all arguments and sizes that give these nodes the same values.
    """
    glob_matches: Mapping[str, bool]
    """For each pattern passed to `matches`, whether the parameter's name matched it."""
    siblings: Mapping[str, SiblingSpec | None]
    """For each name passed to `sibling` or `has_sibling`, that sibling if it exists."""
    step_checks: tuple[Node, ...]
    """The `require` conditions on scheduled arguments, which are tested at every step."""
    index_checks: tuple[IndexCheck, ...]
    step_counters: Mapping[str, str]
    """For each scheduled argument, the label of the counter that drives its schedule."""
    inputs: Mapping[str, bool]
    """For each input, whether it is a tensor."""
    param_values: frozenset[Node]
    """Every value that `param` has during the update."""
    assignments: tuple[TracedAssignment, ...]
    calls: tuple[InlinedCall, ...]
    unchecked_program: Program | None = field(default=None, kw_only=True)
    """If run-time checks have been added to `program`, what it was before."""
    storage_reasons: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Under a `state_dtype`, what decided the storage of each state, by label."""

    def can_reuse(
        self, argument_values: Mapping[str, float], parameter_spec: ParameterSpec
    ) -> bool:
        """Return whether all guards, glob matches and siblings hold for these arguments."""
        if self.siblings and any(
            parameter_spec.siblings.get(name) != x for name, x in self.siblings.items()
        ):
            return False
        if self.has_layer_guards:
            argument_values = parameter_spec.add_layer_values(argument_values)
        # The cache key uses `repr`, because -0.0 equals 0.0 but a rule can distinguish them.
        value_reprs = map(repr, map(float, argument_values.values()))
        argument_reprs = tuple(zip(argument_values, value_reprs, strict=True))
        shape = parameter_spec.shape if self._has_length_guards else ()
        return _check_all_guards(self, argument_reprs, shape) and all(
            fnmatchcase(parameter_spec.name, pattern) == expected
            for pattern, expected in self.glob_matches.items()
        )

    def check_guards(
        self, nodes: Iterable[Node], argument_values: Mapping[str, float], shape: Sequence[int]
    ) -> bool:
        """Return whether each of `nodes` has its value in `guards`, or is true if it has none."""
        evaluate_node = Evaluator(argument_values, shape)
        return all(evaluate_node(node) == self.guards.get(node, True) for node in nodes)

    @cached_property
    def has_layer_guards(self) -> bool:
        return any(node.op is Op.LAYER for node in collect_ancestors(self.guards))

    @cached_property
    def _has_length_guards(self) -> bool:
        return any(node.op is Op.LENGTH for node in collect_ancestors(self.guards))

    @cached_property
    def guards_by_argument(self) -> Mapping[str, list[Node]]:
        """For each argument key, the guards that depend on that argument."""
        guards_by_argument: dict[str, list[Node]] = {}
        dependencies: dict[Node, frozenset[str]] = {}
        for node in collect_ancestors(self.guards):
            keys = frozenset([node.label] if node.op is Op.ARGUMENT else [])
            dependencies[node] = keys.union(*(dependencies[operand] for operand in node.operands))
        for guard in self.guards:
            for key in dependencies[guard]:
                guards_by_argument.setdefault(key, []).append(guard)
        return guards_by_argument


# Cached because most parameters of a model have the same arguments and one of a few shapes.
@lru_cache(maxsize=1024)
def _check_all_guards(
    lowered: LoweredRule, argument_reprs: tuple[tuple[str, str], ...], shape: tuple[int, ...]
) -> bool:
    argument_values = {key: float(text) for key, text in argument_reprs}
    return lowered.check_guards(lowered.guards, argument_values, shape)

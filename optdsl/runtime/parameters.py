"""Lowers a rule for each parameter, and groups the parameters that share a plan."""

import functools
import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from optdsl.backends.base import ParameterGroup
from optdsl.compiler import (
    LoweredRule,
    ParameterSpec,
    PassOptions,
    list_state_nodes,
    make_skippable,
    plan_model,
    specialize_rule,
)
from optdsl.ir.nodes import Program, collect_ancestors
from optdsl.ir.ops import Op
from optdsl.ir.plan import Plan
from optdsl.ir.types import resolve_shape
from optdsl.runtime.settings.hyperparameters import Globs, Hyperparameters
from optdsl.runtime.state.layout import PACKS, PARAMETERS, Location, StateLayout, parse_pack_key
from optdsl.runtime.state.packing import StateRequest
from optdsl.runtime.state.registers import Registers
from optdsl.runtime.state.storage import StateSpec
from optdsl.runtime.state.tree import escape_name


@dataclass(frozen=True, eq=False)
class ProgramOverride:
    """Programs that run in place of the lowered ones: a substep, or the inverse of `evaluate`."""

    programs: Mapping[str, Program]
    """By parameter name."""
    registers: Registers | None = None
    is_final: bool = False
    """Whether they store the update. Otherwise they change no state."""


@dataclass(frozen=True)
class SpecializedParameter:
    """One parameter with the rule as lowered for it. This does not depend on the backend."""

    index: int
    """Its index among the leaves of the step."""
    spec: ParameterSpec
    globs: Globs
    lowered: LoweredRule
    omitted_labels: frozenset[str] = frozenset()
    """The states that `lowered` lacks because the present arguments multiply them by 0."""
    complete_rule: LoweredRule | None = None
    """If there are any, the rule that has them."""

    @functools.cached_property
    def key(self) -> str:
        """Its key in the state tree."""
        return escape_name(self.spec.name)

    def get_program(self, is_evaluation: bool, override: ProgramOverride | None = None) -> Program:
        if override:
            return override.programs[self.spec.name]
        return (is_evaluation and self.lowered.evaluation_program) or self.lowered.program

    def uses_op(self, *ops: Op) -> bool:
        return not _collect_ops(self.lowered.program).isdisjoint(ops)

    def list_state_specs(self) -> Sequence[StateSpec]:
        return _list_state_specs(self.lowered, self.spec.shape)


def specialize_parameters(
    specs: Sequence[ParameterSpec],
    hyperparameters: Hyperparameters,
    check_finite: bool = False,
    check_indices: bool = False,
    is_checked: bool = False,
) -> list[SpecializedParameter]:
    """Lower the rule for each parameter. One without elements has no update, and is omitted."""
    matched_globs = [
        hyperparameters.match_globs(spec.name, spec.predicate_groups) for spec in specs
    ]
    resolved = {globs: hyperparameters.resolve_group(globs) for globs in set(matched_globs)}

    def specialize_all(has_checks: bool) -> list[SpecializedParameter]:
        parameters = []
        for index, (spec, globs) in enumerate(zip(specs, matched_globs, strict=True)):
            if math.prod(spec.shape):
                invocation, values = resolved[globs].invocation, resolved[globs].numeric_values
                lowered = specialize_rule(invocation, values, spec, check_finite, has_checks)
                parameters.append(SpecializedParameter(index, spec, globs, lowered))
        return parameters

    parameters = specialize_all(has_checks=False)
    # One invalid index skips the step for every parameter. An initializer has no step to skip.
    rules = {parameter.lowered for parameter in parameters}
    needs_checks = any(rule.index_checks and rule.program.state_nodes for rule in rules)
    is_missing_checks = (is_checked or (check_indices and needs_checks)) and not check_finite
    return specialize_all(has_checks=True) if is_missing_checks else parameters


def collect_state_specs(
    parameters: Sequence[SpecializedParameter],
) -> dict[str, Sequence[StateSpec]]:
    return {parameter.key: parameter.list_state_specs() for parameter in parameters}


def build_state_requests(
    parameters: Sequence[SpecializedParameter], segments: Sequence[int] = ()
) -> dict[str, StateRequest]:
    """Leaves in different `segments` do not share a pack."""
    return {
        parameter.key: StateRequest(
            parameter.list_state_specs(),
            math.prod(parameter.spec.shape),
            (parameter.lowered, parameter.globs, segments and segments[parameter.index]),
        )
        for parameter in parameters
    }


def derive_random_key(seed: int, name: str) -> tuple[int, int]:
    """Return the two 32-bit words that key the random numbers of the parameter `name`."""
    digest = hashlib.blake2s(f"{seed}:{name}".encode(errors="surrogatepass"), digest_size=8)
    low_word, high_word = struct.unpack("<II", digest.digest())
    return low_word, high_word


def build_groups(
    parameters: Sequence[SpecializedParameter],
    is_evaluation: bool,
    pass_options: PassOptions,
    layout: StateLayout,
    seed: int,
    model_programs: Sequence[Program] = (),
    is_skippable: bool = False,
    override: ProgramOverride | None = None,
) -> list[ParameterGroup]:
    """Plan the parameters' programs, and group those with the same plan and argument values.

    The order depends only on names and shapes, and it fixes the order of every sum. If these
    parameters are one rank's shard, `model_programs` are the programs of all ranks.
    """
    parameters = sorted(parameters, key=_get_sort_key)
    programs = [parameter.get_program(is_evaluation, override) for parameter in parameters]
    if is_skippable:
        programs, model_programs = (
            list(map(make_skippable, p)) for p in (programs, model_programs)
        )
    distinct_programs = tuple(dict.fromkeys([*model_programs, *programs]))
    plans = dict(zip(distinct_programs, plan_model(distinct_programs, pass_options), strict=True))
    groups: dict[tuple[Plan, Globs], list[SpecializedParameter]] = {}
    for parameter, program in zip(parameters, programs, strict=True):
        groups.setdefault((plans[program], parameter.globs), []).append(parameter)
    slots = layout.get_slots()

    def build_group(plan: Plan, globs: Globs, rows: list[SpecializedParameter]) -> ParameterGroup:
        locations = tuple(layout.locations.get(row.key, (PARAMETERS, row.key)) for row in rows)
        return ParameterGroup(
            plan,
            globs,
            names=tuple(row.spec.name for row in rows),
            shapes=tuple(row.spec.shape for row in rows),
            slots=tuple(slots.get(row.key, 0) for row in rows),
            random_keys=tuple(derive_random_key(seed, row.spec.name) for row in rows),
            indices=tuple(row.index for row in rows),
            state_locations=locations,
            layer_values=tuple(row.spec.layer_values for row in rows)
            if plan.program.get_leaves(Op.LAYER)
            else (),
            packs=_list_packs(rows, locations),
        )

    return [build_group(plan, globs, rows) for (plan, globs), rows in groups.items()]


def _list_packs(
    parameters: Sequence[SpecializedParameter], locations: Sequence[Location]
) -> tuple[tuple[int, ...], ...]:
    rows = {parameter.key: row for row, parameter in enumerate(parameters)}
    return tuple(
        tuple(rows[key] for key in parse_pack_key(pack_key))
        for section, pack_key in dict.fromkeys(locations)
        if section == PACKS
    )


def _get_sort_key(parameter: SpecializedParameter) -> tuple[int, tuple[int, ...], str]:
    return math.prod(parameter.spec.shape), parameter.spec.shape, parameter.spec.name


@functools.lru_cache(maxsize=1024)
def _list_state_specs(lowered: LoweredRule, shape: tuple[int, ...]) -> Sequence[StateSpec]:
    return tuple(
        StateSpec(
            node.label,
            resolve_shape(node.shape, shape) if node.is_tensor else None,
            node.storage,
            node.value,
        )
        for node in list_state_nodes(lowered)
        if node.storage
    )


@functools.lru_cache(maxsize=256)
def _collect_ops(program: Program) -> set[Op]:
    return {node.op for node in collect_ancestors(program.get_roots())}

"""Lowers a rule for a parameter and plans a model's programs, reusing earlier results."""

# Only a `state_dtype` needs these.
__lazy_modules__ = ["optdsl.passes.storage.rewrite", "optdsl.passes.storage.selection"]

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from optdsl.compiler.fingerprint import collect_argument_keys
from optdsl.compiler.finite_check import STATUS_LABEL, add_step_checks
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import Invocation, LoweredRule, ParameterSpec
from optdsl.ir.evaluate import Evaluator
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import BindingTime
from optdsl.ir.plan import Plan
from optdsl.ir.printer import format_program
from optdsl.ir.storage_format import INT8, Storage, StorageFormat
from optdsl.ir.types import Extent, get_row_extent
from optdsl.ir.verify import verify_program
from optdsl.lru import LruList
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.passes.pipeline import PassOptions, run_passes
from optdsl.passes.step_guard import add_enable_input
from optdsl.passes.storage.rewrite import set_state_storage
from optdsl.passes.storage.selection import choose_state_storage
from optdsl.passes.unread_states import Coefficients, find_state_coefficients, remove_states
from optdsl.planner.fusion import plan_programs

_VARIANT_CACHE_SIZE = 32


def specialize_rule(
    invocation: Invocation,
    argument_values: Mapping[str, float],
    parameter: ParameterSpec,
    check_finite: bool = False,
    check_indices: bool = False,
) -> LoweredRule:
    """Return the rule as lowered for `parameter`, reusing a lowering whose guards hold."""
    # Lowering distinguishes lengths 0 and 1 from the rest. Anything finer is a guard.
    shape_class = tuple(min(length, 2) for length in parameter.shape)
    parameter_class = replace(
        parameter,
        name="",
        shape=shape_class,
        layer_index=0,
        layer_count=0,
        predicate_groups=frozenset(),
        siblings={},
    )
    variants = _get_variant_cache(invocation, parameter_class, check_finite, check_indices)
    for lowered in variants:
        if lowered.can_reuse(argument_values, parameter):
            return _specialize_alignment(lowered, parameter)
    lowered = lower_rule(invocation, argument_values, parameter)
    unchecked = lowered
    if check_finite or check_indices:
        lowered = add_step_checks(lowered, parameter.scalar_dtype, check_finite)
        lowered = replace(lowered, unchecked_program=unchecked.program)
    if parameter.state_dtype:
        evaluate_node = Evaluator(parameter.add_layer_values(argument_values), parameter.shape)
        lowered = _apply_state_storage(lowered, parameter.state_dtype, evaluate_node)
    return _specialize_alignment(variants.mark_used(lowered), parameter)


def report_failed_requirement(
    invocation: Invocation, argument_values: Mapping[str, float], parameter: ParameterSpec
) -> None:
    """Raise the `RuleError` of a `require` that this step's scheduled values have failed."""
    # Lowering again with the values known gives the message and its source location.
    lower_rule(invocation, argument_values, parameter, BindingTime.SCHEDULED)


@functools.lru_cache(maxsize=512)
def list_state_nodes(lowered: LoweredRule) -> tuple[Node, ...]:
    """Return the states and counters that a parameter needs. They are the same on every backend."""
    nodes = eliminate_dead_code(lowered.program).state_nodes
    return tuple(node for node in nodes if node.label != STATUS_LABEL)


def list_unread_states(
    lowered: LoweredRule, argument_values: Mapping[str, float]
) -> frozenset[str]:
    """Return the labels of the states that these arguments multiply by 0."""
    evaluate_node = Evaluator(argument_values, ())
    return frozenset(
        label
        for label, coefficients in _find_state_coefficients(lowered).items()
        if all(evaluate_node(node) == value for node, value in coefficients)
    )


@functools.lru_cache(maxsize=512)
def list_coefficient_keys(lowered: LoweredRule) -> frozenset[str]:
    """Return the arguments that the result of `list_unread_states` depends on."""
    coefficients = _find_state_coefficients(lowered).values()
    return collect_argument_keys(node for pairs in coefficients for node, _ in pairs)


@functools.lru_cache(maxsize=256)
def omit_states(lowered: LoweredRule, labels: frozenset[str]) -> LoweredRule:
    """Return `lowered` without some of the states that `list_unread_states` gives."""
    return replace(lowered, program=remove_states(lowered.program, labels))


@functools.lru_cache(maxsize=512)
def _find_state_coefficients(lowered: LoweredRule) -> Mapping[str, Coefficients]:
    return find_state_coefficients(lowered.unchecked_program or lowered.program)


@functools.lru_cache(maxsize=256)
def make_skippable(program: Program) -> Program:
    """Return `program` with the input `STEP_ENABLED`, which is 0 to store nothing."""
    return add_enable_input(program)


@functools.lru_cache(maxsize=256)
def plan_model(programs: tuple[Program, ...], options: PassOptions) -> Sequence[Plan]:
    """Return a plan for each program. Programs that are equal after the passes share one."""
    optimized_programs = [run_passes(program, options) for program in programs]
    listings = list(map(format_program, optimized_programs))
    distinct_programs = dict(zip(listings, optimized_programs, strict=True))
    for program in distinct_programs.values():
        verify_program(program)
    plans = plan_programs(list(distinct_programs.values()))
    plans_by_listing = dict(zip(distinct_programs, plans, strict=True))
    return [plans_by_listing[listing] for listing in listings]


def _apply_state_storage(
    lowered: LoweredRule, requested: Storage, evaluate_node: Evaluator
) -> LoweredRule:
    """Return `lowered` with each state's storage, and with guards on what that choice assumes."""
    guards = dict(lowered.guards)

    def test_condition(condition: Node) -> bool:
        outcome = evaluate_node(condition)
        if condition.binding_time > BindingTime.CONSTANT:
            guards[condition] = outcome
        return bool(outcome)

    choices = choose_state_storage(
        lowered.unchecked_program or lowered.program,
        requested,
        lowered.param_values,
        lowered.step_checks,
        test_condition,
    )
    storages = {label: choice.storage for label, choice in choices.items() if choice.storage}
    evaluation = lowered.evaluation_program
    return replace(
        lowered,
        program=set_state_storage(lowered.program, storages),
        evaluation_program=evaluation and set_state_storage(evaluation, storages),
        guards=guards,
        storage_reasons={label: choice.reason for label, choice in choices.items()},
    )


def _specialize_alignment(lowered: LoweredRule, parameter: ParameterSpec) -> LoweredRule:
    """Record which quantized states have whole blocks in each row.

    This changes only the kernels, so it adds no guard, which a saved Python module would enforce.
    """
    extents = tuple(
        extent
        for extent in (_list_row_extents(lowered.program) if parameter.state_dtype else ())
        if extent.compute_length(parameter.shape) % INT8.block_size == 0
    )
    return _set_aligned_extents(lowered, extents) if extents else lowered


@functools.lru_cache(maxsize=512)
def _list_row_extents(program: Program) -> tuple[Extent, ...]:
    """A program without operations along an axis has no rows, so all shapes share its kernels."""
    if all(node.axis is None for node in program.body):
        return ()
    states = (leaf for leaf in program.state_nodes if isinstance(leaf.storage, StorageFormat))
    return tuple(dict.fromkeys(get_row_extent(state.shape) for state in states))


@functools.lru_cache(maxsize=512)
def _set_aligned_extents(lowered: LoweredRule, extents: tuple[Extent, ...]) -> LoweredRule:
    return replace(lowered, program=replace(lowered.program, aligned_extents=extents))


@functools.lru_cache(maxsize=512)
def _get_variant_cache(
    invocation: Invocation, parameter: ParameterSpec, check_finite: bool, check_indices: bool
) -> LruList[LoweredRule]:
    return LruList(_VARIANT_CACHE_SIZE)

"""Generates the IR listing or a backend's source for a rule and one parameter."""

__lazy_modules__ = ["glob", "optdsl.compiler.substeps.split"]

import glob
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from optdsl.backends import registry
from optdsl.compiler.specialize import plan_model, specialize_rule
from optdsl.compiler.substeps.split import ProgramVariant, split_programs
from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.errors import RuleError, UnavailableError, make_unknown_name_error
from optdsl.frontend.lowering.request import Invocation, LoweredRule, ParameterSpec
from optdsl.ir.nodes import Node, collect_ancestors, rewrite_program
from optdsl.ir.ops import MODEL_EVALUATION_OPS, Op
from optdsl.ir.preconditions import Preconditions
from optdsl.ir.printer import format_plan, format_program
from optdsl.passes.pipeline import PassOptions, run_passes

TARGETS = ("ir", *registry.TARGETS)
_PROBE_SHAPE = (2, 3, 5)


def emit_source(
    target: str,
    invocation: Invocation,
    arguments: Mapping[str, float],
    parameter: ParameterSpec,
    stochastic: bool = True,
    group_globs: Sequence[str] = (),
) -> str:
    """`group_globs` are the keys of `param_groups`, which chose `arguments` by parameter name."""
    if target not in TARGETS:
        raise make_unknown_name_error(f"there is no target `{target}`", target, TARGETS)
    if invocation.definition.declaration.kind == "schedule" and target in ("c", "metal", "cuda"):
        raise UnavailableError(f"a schedule has no kernel; emit `numpy` or `mlx`, not `{target}`")
    backend = registry.TARGETS.get(target, registry.BACKENDS["native"])
    options = backend.create_pass_options(stochastic, is_out_of_place=False)
    lowered = _specialize_without_siblings(invocation, arguments, parameter)
    if calls := lowered.program.get_leaves(*MODEL_EVALUATION_OPS):
        if target == "ir":
            return _format_substeps(lowered, parameter, options)
        raise UnavailableError(
            f"`{lowered.program.name}` has no standalone `{target}` source, because `{calls[0].op}`"
            f" at {calls[0].span} calls the closure between its kernels; emit `ir` to see them"
        )
    program = lowered.program
    if target in ("numpy", "mlx"):
        program = rewrite_program(program, _convert_layer_to_keyword)
    (plan,) = plan_model((program,), options)
    if target == "ir":
        return format_program(plan.program) + "\n" + format_plan(plan)
    accepts_any_rank = plan.program.is_flattened and _is_rank_independent(
        lowered, invocation, arguments, parameter
    )
    group_matches = {pattern: fnmatchcase(parameter.name, pattern) for pattern in group_globs}
    guards = dict.fromkeys(lowered.step_checks, 1.0) | dict(lowered.guards)
    if any(node.op is Op.LAYER for node in collect_ancestors(guards)):
        group_matches[glob.escape(parameter.name)] = True
    preconditions = Preconditions(
        parameter.add_layer_values(arguments),
        guards,
        glob_matches={**lowered.glob_matches, **group_matches},
        dtype=parameter.dtype,
        shape=None if accepts_any_rank else parameter.shape,
    )
    return backend.emit_source(plan, preconditions)


def _specialize_without_siblings(
    invocation: Invocation, arguments: Mapping[str, float], parameter: ParameterSpec
) -> LoweredRule:
    try:
        if not (lowered := specialize_rule(invocation, arguments, parameter)).siblings:
            return lowered
    except RuleError as error:
        if all(diagnostic.code is not Code.MISSING_SIBLING for diagnostic in error.diagnostics):
            raise
    raise UnavailableError(
        f"`{invocation.definition.declaration.name.text}` has no standalone source for"
        f" `{parameter.name}`, because it depends on that parameter's siblings;"
        " `Optimizer.explain` shows its stages for a whole model"
    )


def _convert_layer_to_keyword(node: Node) -> Node:
    """A saved module sees no model, so its caller must pass `layer_index` and `layer_count`."""
    return Node(Op.ARGUMENT, label=f"parameter_{node.label}") if node.op is Op.LAYER else node


def _format_substeps(lowered: LoweredRule, parameter: ParameterSpec, options: PassOptions) -> str:
    sections = []
    variant = ProgramVariant(lowered.program, parameter.dtype, parameter.scalar_dtype)
    for substep in split_programs((variant,)):
        (plan,) = plan_model(substep.programs, options)
        sections += [format_program(plan.program), format_plan(plan)]
        sections += [f"{key} = {op}(result)\n" for op, key in substep.result_keys.items()]
    return "\n".join(sections)


def _is_rank_independent(
    lowered: LoweredRule,
    invocation: Invocation,
    arguments: Mapping[str, float],
    parameter: ParameterSpec,
) -> bool:
    """Return whether the rule reads nothing of a shape except, in arithmetic, its size.

    Lowering for a second shape exposes what the first hides: `fan_in` is `size` for one row.
    """
    try:
        probe = specialize_rule(invocation, arguments, replace(parameter, shape=_PROBE_SHAPE))
    except RuleError:
        return False
    listings = set()
    for variant in (lowered, probe):
        if any(node.op is Op.LENGTH for node in collect_ancestors(variant.guards)) or any(
            node.op is Op.ATTRIBUTE and not node.type.is_boolean
            for node in collect_ancestors([*variant.guards, *variant.program.get_roots()])
        ):
            return False
        listings.add(format_program(run_passes(variant.program, PassOptions())))
    return len(listings) == 1

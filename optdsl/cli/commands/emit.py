"""`optdsl emit`."""

__lazy_modules__ = ["optdsl.inspection.torch_export.module"]

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from optdsl.api.rules import Rule
from optdsl.api.schedule import Schedule
from optdsl.cli import output, output_files
from optdsl.cli.options import (
    DtypeChoice,
    DtypeOption,
    NamedShape,
    OptionAssignment,
    RuleArgument,
    SetOption,
    parse_shape,
)
from optdsl.cli.rule_reference import find_rule, instantiate_rule
from optdsl.compiler.emit import emit_source
from optdsl.diagnostics.errors import Error
from optdsl.frontend.lowering.request import ParameterSpec
from optdsl.inspection.equations import render_algorithm_boxes
from optdsl.inspection.latex.algorithm import render_document
from optdsl.inspection.torch_export.module import emit_torch_module
from optdsl.ir.types import DType
from optdsl.runtime.facts.names import list_deciding_globs
from optdsl.runtime.facts.resolver import FactResolver
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.trees.flattened_tree import flatten_parameters


class TargetChoice(StrEnum):
    IR = "ir"
    NUMPY = "numpy"
    MLX = "mlx"
    TORCH = "torch"
    C = "c"
    METAL = "metal"
    CUDA = "cuda"
    LATEX = "latex"


_LEXER_NAMES = {
    TargetChoice.NUMPY: "python",
    TargetChoice.MLX: "python",
    TargetChoice.TORCH: "python",
    TargetChoice.C: "c",
    TargetChoice.METAL: "cpp",
    TargetChoice.CUDA: "cuda",
    TargetChoice.LATEX: "latex",
}
_KERNEL_TARGETS = (TargetChoice.C, TargetChoice.METAL, TargetChoice.CUDA)
_CODEGEN_OPTIONS = {"state_dtype", "layout", "rounding", "batch_axes", "role"}


def run_emit(
    reference: RuleArgument,
    target: Annotated[TargetChoice, typer.Option("--target", "-t", help="The language to print.")],
    named_shape: Annotated[
        NamedShape | None,
        typer.Option(
            "--shape",
            parser=parse_shape,
            metavar="[NAME=]SHAPE",
            help="The parameter: 768x768 by default. Its name matters to `matches` and groups.",
        ),
    ] = None,
    dtype: DtypeOption = DtypeChoice.FLOAT32,
    assignments: SetOption = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", readable=False, help="Write to this file."),
    ] = None,
) -> None:
    """Print the code that is generated for a rule, or its equations."""
    rule = find_rule(reference)
    if target not in (TargetChoice.LATEX, TargetChoice.TORCH):
        named_shape = named_shape or NamedShape((768, 768))
        text = _generate_code(rule, target, named_shape, DType(dtype), assignments)
    elif named_shape or dtype is not DtypeChoice.FLOAT32:
        subject = "equations are" if target is TargetChoice.LATEX else "exported module is"
        raise Error(f"the {subject} the same for every parameter; omit --shape and --dtype")
    elif target is TargetChoice.TORCH:
        defaults = {} if rule.kind == "schedule" else {"layout": "torch"}
        text = emit_torch_module(*_configure_rule(rule, assignments, **defaults))
    else:
        text = _render_equations(rule, assignments)
    if output_path is None:
        output.write_text(text, _LEXER_NAMES.get(target))
    else:
        output_files.check_output_path(output_path, [Path(rule.definition.module.source.name)])
        output_files.write_file(output_path, text.encode())


def _render_equations(rule: Rule, assignments: list[OptionAssignment] | None) -> str:
    if not assignments:
        # The rule is not instantiated, so its required arguments may be omitted.
        return render_document(render_algorithm_boxes(rule.definition))
    hyperparameters, options = _configure_rule(rule, assignments)
    for name in [*options.get_overrides(), *["param_groups"] * bool(hyperparameters.groups)]:
        raise Error(f"`{name}` is a runtime option and does not affect the equations")
    return render_document(render_algorithm_boxes(hyperparameters))


def _generate_code(
    rule: Rule,
    target: TargetChoice,
    named_shape: NamedShape,
    dtype: DType,
    assignments: list[OptionAssignment] | None,
) -> str:
    hyperparameters, options = _configure_rule(rule, assignments)
    for name in options.get_overrides().keys() - _CODEGEN_OPTIONS:
        raise Error(f"`{name}` is a runtime option and does not affect the generated code")
    if rule.kind == "schedule" and target in _KERNEL_TARGETS:
        raise Error(f"`{rule.name}` is a schedule, so it has no kernel; try --target numpy or mlx")
    spec = ParameterSpec(
        name=named_shape.name or "weight",
        shape=() if rule.kind == "schedule" else named_shape.shape,
        dtype=dtype,
        grad_dtype=dtype,
        layout=options.layout,
        state_dtype=options.state_storage,
        scalar_dtype=dtype if dtype is DType.FLOAT64 else DType.FLOAT32,
    )
    resolver, template = FactResolver(hyperparameters, options), np.broadcast_to(0.0, spec.shape)
    (spec,) = resolver.describe_parameters(
        resolver.assign_groups([spec], [template], hyperparameters),
        hyperparameters,
        flatten_parameters({spec.name: template}),
        state=None,
        state_keys=(),
    )
    name_globs = list(hyperparameters.groups)
    has_role_option = options.role or hyperparameters.get_group_options(spec.name).get("role")
    if "role" in resolver.read_facts and not has_role_option:
        name_globs += list_deciding_globs(spec.name)
    resolved = hyperparameters.resolve_group(hyperparameters.match_globs(spec.name))
    is_stochastic = options.rounding == "stochastic"
    return emit_source(
        target.value,
        resolved.invocation,
        resolved.numeric_values,
        spec,
        is_stochastic,
        name_globs,
    )


def _configure_rule(
    rule: Rule, assignments: list[OptionAssignment] | None, **defaults: str
) -> tuple[Hyperparameters, Options]:
    instance = instantiate_rule(rule, assignments, **defaults)
    options = Options() if isinstance(instance, Schedule) else instance.options
    return instance.hyperparameters, options

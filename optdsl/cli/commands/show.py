"""`optdsl show`."""

# This imports matplotlib, which is slow to load.
__lazy_modules__ = ["optdsl.experiments.plots.single_rule"]

import os
from pathlib import Path
from typing import Annotated

import typer

from optdsl.cli import output, output_files
from optdsl.cli.options import PlotOption, RuleArgument, SetOption, make_count_option
from optdsl.cli.rule_call import RuleCall, parse_rule_call
from optdsl.cli.rule_reference import find_rule
from optdsl.diagnostics.errors import Error
from optdsl.editor.pygments_lexer import OptdslLexer
from optdsl.experiments.plots.single_rule import render_initializer, render_schedule
from optdsl.experiments.sampling import MAX_STEP_COUNT, propagate_variance, sample_schedule
from optdsl.inspection.rule_source import extract_rule_source

_DEFAULT_WIDTH, _DEFAULT_DEPTH = 256, 20


def run_show(
    reference: RuleArgument,
    plot: PlotOption = None,
    assignments: SetOption = None,
    steps: Annotated[
        int | None, make_count_option("The last step of a schedule's plot.", 1, MAX_STEP_COUNT)
    ] = None,
    width: Annotated[
        int | None,
        make_count_option(f"Layer width for an initializer: {_DEFAULT_WIDTH} by default.", 1, 8192),
    ] = None,
    depth: Annotated[
        int | None,
        make_count_option(f"Layer count for an initializer: {_DEFAULT_DEPTH} by default.", 1, 1000),
    ] = None,
) -> None:
    """Print a rule's source, or plot a schedule or an initializer."""
    if plot is None:
        is_call = reference.endswith(")") and not os.path.isfile(reference)  # noqa: PTH113
        if is_call or assignments or steps or width or depth:
            raise typer.BadParameter("a rule's arguments, --steps, --width and --depth need --plot")
        output.write_text(extract_rule_source(find_rule(reference).definition), OptdslLexer())
        return
    call = parse_rule_call(reference, assignments)
    output_files.check_plot_path(plot)
    kind, name = call.rule.kind, call.rule.name
    if kind == "schedule" and not (width or depth):
        _plot_schedule(call, steps, plot)
    elif kind == "initializer" and not steps:
        _plot_initializer(call, width or _DEFAULT_WIDTH, depth or _DEFAULT_DEPTH, plot)
    elif kind in ("schedule", "initializer"):
        raise typer.BadParameter(
            "--steps is for a schedule, --width and --depth for an initializer"
        )
    else:
        hint = "; `optdsl race` plots an optimizer" * (kind == "optimizer")
        raise Error(f"--plot needs a schedule or an initializer, not the {kind} `{name}`{hint}")


def _plot_schedule(call: RuleCall, step_count: int | None, path: Path) -> None:
    steps, values = sample_schedule(call.build_instance(), step_count)
    image = render_schedule(call.title, steps, values, output_files.get_image_format(path))
    output_files.write_file(path, image)


def _plot_initializer(call: RuleCall, width: int, depth: int, path: Path) -> None:
    weights, variances = propagate_variance(call.build_instance(seed=0), width, depth)
    image = render_initializer(call.title, weights, variances, output_files.get_image_format(path))
    output_files.write_file(path, image)
    layers = output.format_count(depth, "layer")
    output.print_line(f"variance after {layers} of width {width}, from 1")
    output.print_columns((name, f"{values[-1]:.3g}") for name, values in variances.items())

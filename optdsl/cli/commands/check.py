"""`optdsl check`."""

import sys
from typing import Annotated

import typer

from optdsl.cli import output
from optdsl.cli.options import NamedShape, parse_shape
from optdsl.diagnostics.errors import Error
from optdsl.inspection.file_check import collect_diagnostics


def run_check(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Rule files.")],
    named_shapes: Annotated[
        list[NamedShape] | None,
        typer.Option(
            "--shape",
            parser=parse_shape,
            metavar="SHAPE",
            help="A shape that every rule must work on, such as 768x768. May be repeated."
            " Without it, a rule must work on one of a few shapes.",
        ),
    ] = None,
) -> None:
    """Report the errors and warnings in rule files."""
    if any(named_shape.name for named_shape in named_shapes or ()):
        raise typer.BadParameter("`check` takes shapes without names", param_hint="--shape")
    shapes, has_failed = [named_shape.shape for named_shape in named_shapes or ()], False
    for path in files:
        try:
            diagnostics = collect_diagnostics(path, shapes)
        except Error as error:
            output.print_error(error)
            has_failed = True
            continue
        output.print_diagnostics(diagnostics, sys.stdout)
        error_count = sum(diagnostic.is_error for diagnostic in diagnostics)
        output.print_line(f"{path}: ", _format_summary(error_count, len(diagnostics) - error_count))
        has_failed |= error_count > 0
    raise typer.Exit(int(has_failed))


def _format_summary(error_count: int, warning_count: int) -> tuple[str, str]:
    """Return the text and its style."""
    counts = {"error": error_count, "warning": warning_count}
    text = ", ".join(output.format_count(count, noun) for noun, count in counts.items() if count)
    color = "red" if error_count else "yellow" if warning_count else "green"
    return text or "ok", f"bold {color}"

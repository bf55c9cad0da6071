"""Register the commands, and map exceptions to messages and exit statuses."""

import io
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from optdsl.cli import output
from optdsl.cli.commands import (
    bench,
    check,
    doctor,
    emit,
    explain,
    format,
    listing,
    lora,
    lsp,
    race,
    show,
    stability,
    trace,
    train,
    tune,
)
from optdsl.cli.repeated_options import SingleValueCommand
from optdsl.diagnostics.errors import Error

_EXIT_INTERNAL_ERROR = 70


class _CommandGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            # Typer validates options with pydantic, which prefixes each `ValueError` message.
            error.message = error.message.removeprefix("Value error, ")
            raise


# Typer's rich help would parse brackets as markup, and emit color into a pipe when it detects CI.
app = typer.Typer(
    cls=_CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("check", cls=SingleValueCommand)(check.run_check)
app.command("format", cls=SingleValueCommand)(format.run_format)
app.command("train", cls=SingleValueCommand)(train.run_train)
app.command("lora", cls=SingleValueCommand, context_settings=lora.CONTEXT_SETTINGS)(lora.run_lora)
app.command("race", cls=SingleValueCommand)(race.run_race)
app.command("tune", cls=SingleValueCommand)(tune.run_tune)
app.command("stability", cls=SingleValueCommand)(stability.run_stability)
app.command("bench", cls=SingleValueCommand)(bench.run_bench)
app.command("emit", cls=SingleValueCommand)(emit.run_emit)
app.command("explain", cls=SingleValueCommand)(explain.run_explain)
app.command("list", cls=SingleValueCommand)(listing.run_list)
app.command("show", cls=SingleValueCommand)(show.run_show)
app.command("trace", cls=SingleValueCommand)(trace.run_trace)
app.command("lsp", cls=SingleValueCommand)(lsp.run_lsp)
app.command("doctor", cls=SingleValueCommand)(doctor.run_doctor)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        output.write_text(f"optdsl {version('optdsl')}\n")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile optimizer rules to fused MLX, NumPy and PyTorch updates.

    To start, try `optdsl show lion > my.opt`, edit the file, and run `optdsl train my.opt`.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and raise `SystemExit`. Typer handles usage errors, Ctrl-C and broken pipes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.print_warning(str(message))
            app(arguments, prog_name="optdsl")
    except Error as error:
        _exit_with_error(error)
    except MemoryError:
        _exit_with_error(Error("there is not enough memory"))
    except OSError as error:
        # After a write to a full disk the output is still buffered, and would fail again at exit.
        with suppress(OSError):
            sys.stdout.close()
        _exit_with_error(Error(str(error)))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        hint = "run `python -X dev -m optdsl ...` for a traceback"
        _exit_with_error(Error(f"internal error: {error!r}; {hint}"), _EXIT_INTERNAL_ERROR)


def _exit_with_error(error: Error, status: int = 1) -> NoReturn:
    output.print_error(error)
    sys.exit(status)

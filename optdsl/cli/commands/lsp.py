"""`optdsl lsp`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from optdsl.diagnostics.errors import Error


def run_lsp(
    _: Annotated[
        bool, typer.Option("--stdio", hidden=True, help="Ignored. Some clients always pass it.")
    ] = False,
) -> None:
    """Run the language server on standard input and output."""
    if not find_spec("pygls"):
        raise Error('`lsp` needs pygls; install it with `pip install "optdsl[editor]"`')
    raise typer.Exit(import_module("optdsl.editor.lsp.features").serve_stdio())

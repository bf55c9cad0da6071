"""`optdsl lora`."""

from importlib import import_module

import typer

# The options are those of mlx-lm's parser, which also prints the help.
CONTEXT_SETTINGS = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def run_lora(context: typer.Context) -> None:
    """Fine-tune a language model as mlx_lm.lora does, with any rule."""
    # mlx-lm is optional, and takes seconds to import.
    import_module("optdsl.cli.lora.run").run_command(context.args)

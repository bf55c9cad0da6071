"""Rejects a repeated option, of which the parser would otherwise keep only the last value."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption


class SingleValueCommand(TyperCommand):
    """A command that accepts an option with a value once, unless the option takes a list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        remaining_arguments = super().parse_args(ctx, args)
        for option, count in Counter(occurrences).items():
            if (
                count > 1
                and isinstance(option, TyperOption)
                and not (option.is_flag or option.multiple)
            ):
                raise typer.BadParameter(f"expected it once, got it {count} times", ctx, option)
        return remaining_arguments

"""Arguments, options and option parsers that the commands share."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from optdsl.runtime.validation import MAX_ELEMENT_COUNT

_SHAPE_PATTERN = re.compile(
    r"(?:(.+)=)?(scalar|[1-9]\d{0,18}(?:[x,][1-9]\d{0,18}){0,31})", re.ASCII
)


class DtypeChoice(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT64 = "float64"


@dataclass(frozen=True)
class NamedShape:
    """A `--shape [NAME=]SHAPE` value."""

    shape: tuple[int, ...]
    name: str | None = None


@dataclass(frozen=True)
class OptionAssignment:
    """A `NAME=VALUE` option value, with VALUE not yet parsed."""

    name: str
    text: str


def parse_shape(text: str) -> NamedShape:
    if not (match := _SHAPE_PATTERN.fullmatch(text)):
        raise typer.BadParameter(
            f"{text!r} is not a shape; write 768, 768x768, scalar or embed.weight=50257x384"
        )
    shape = tuple(map(int, re.findall(r"\d+", match[2])))
    if math.prod(shape) > MAX_ELEMENT_COUNT:
        raise typer.BadParameter(f"{text!r} has 2^31 elements or more")
    return NamedShape(shape, match[1])


def build_shape_dict(named_shapes: Sequence[NamedShape]) -> dict[str, tuple[int, ...]]:
    """Map parameter names to shapes. An unnamed shape is called `weight<index>`."""
    shapes = {}
    for index, named_shape in enumerate(named_shapes):
        name = named_shape.name or f"weight{index}"
        if name in shapes:
            message = f"two parameters have the same name, `{name}`"
            raise typer.BadParameter(message, param_hint="--shape")
        shapes[name] = named_shape.shape
    return shapes


def parse_assignment(text: str) -> OptionAssignment:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise typer.BadParameter(f"{text!r} is not NAME=VALUE, as in lr=0.01")
    return OptionAssignment(name, value)


def format_title(reference: str, assignments: Sequence[OptionAssignment] | None) -> str:
    parts = (f"{assignment.name}={assignment.text}" for assignment in assignments or ())
    return ", ".join([reference, *parts])


def make_count_option(help: str, minimum: int = 1, maximum: int | None = None) -> object:
    return typer.Option(min=minimum, max=maximum, metavar="N", help=help)


RuleArgument = Annotated[
    str,
    typer.Argument(
        metavar="RULE", help="FILE (its last optimizer), FILE:NAME, or a name from `optdsl list`."
    ),
]
SetOption = Annotated[
    list[OptionAssignment] | None,
    typer.Option(
        "--set",
        parser=parse_assignment,
        metavar="NAME=VALUE",
        help="Set an argument or an option: lr=0.01, backend=mlx, 'lr=cosine(1e-3, 500)'."
        " May be repeated.",
    ),
]
DtypeOption = Annotated[DtypeChoice, typer.Option(help="The dtype of parameters and gradients.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")]
PlotOption = Annotated[
    Path | None,
    typer.Option("--plot", metavar="FILE", readable=False, help="Save a plot as .png or .svg."),
]

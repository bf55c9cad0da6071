"""The options that select a problem, rules and ranges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from optdsl.cli.options import OptionAssignment, make_count_option
from optdsl.diagnostics.errors import Error
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.problems.loading import PROBLEM_NAMES, get_problem_path, load_problem
from optdsl.experiments.problems.surfaces import SURFACES
from optdsl.experiments.search.arguments import normalize_dotted_name
from optdsl.experiments.search.race import Sweep, build_log_sweep
from optdsl.experiments.search.ranges import SCALES
from optdsl.experiments.search.trials import RangeRequest


@dataclass(frozen=True)
class ProblemOptions:
    reference: str
    text_path: Path | None
    noise: float

    @property
    def input_paths(self) -> list[Path]:
        return [path for path in (get_problem_path(self.reference), self.text_path) if path]

    def load_problem(self, step_count: int | None) -> Problem:
        return load_problem(self.reference, step_count, self.noise, self.text_path)

    def list_arguments(self) -> list[str]:
        """Return the command-line arguments that give these options."""
        flag, value = (
            ("--text", self.text_path) if self.text_path else ("--problem", self.reference)
        )
        return [flag, str(value), *["--noise", repr(self.noise)] * bool(self.noise)]


def check_problem_options(
    reference: str | None, text_path: Path | None, noise: float = 0, default: str = "rosenbrock"
) -> ProblemOptions:
    reference = reference or ("text" if text_path else default)
    if (reference == "text") != (text_path is not None):
        raise typer.BadParameter("--problem text and --text FILE require each other")
    if not math.isfinite(noise):
        raise typer.BadParameter(f"expected a finite number, got {noise}", param_hint="--noise")
    if noise and reference not in SURFACES:
        message = f"it applies only to surfaces, not to `{reference}`"
        raise typer.BadParameter(message, param_hint="--noise")
    return ProblemOptions(reference, text_path, noise)


def check_unassigned(
    requests: Sequence[RangeRequest], assignments: Sequence[OptionAssignment] | None, flag: str
) -> None:
    """Raise if `--set` gives a varied argument a value other than a schedule."""
    names = {normalize_dotted_name(x.name) for x in assignments or () if "(" not in x.text}
    if request := next((request for request in requests if request.name in names), None):
        raise typer.BadParameter(f"`{request.name}` is also set by --set", param_hint=flag)


def _parse_problem(text: str) -> str:
    if text not in PROBLEM_NAMES and not get_problem_path(text):
        names = ", ".join(map(repr, PROBLEM_NAMES))
        raise typer.BadParameter(f"{text!r} is not one of {names} or FILE.py:NAME")
    return text


def _split_range(text: str) -> tuple[str, float, float, str | None]:
    """Split `NAME=LOW:HIGH[:SUFFIX]`, or raise `ValueError`."""
    name, _, bounds = (part.strip() for part in text.partition("="))
    low_text, high_text, *suffix = bounds.split(":", 2)
    if not name:
        raise ValueError(text)
    return normalize_dotted_name(name), float(low_text), float(high_text), next(iter(suffix), None)


def parse_sweep(text: str) -> Sweep:
    try:
        name, low, high, count = _split_range(text)
        return build_log_sweep(name, low, high, None if count is None else int(count))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not NAME=LOW:HIGH[:COUNT], as in lr=1e-4:1"
        ) from None
    except Error as error:
        raise typer.BadParameter(str(error)) from None


def parse_param(text: str) -> RangeRequest:
    if "=" not in text and text.strip():
        return RangeRequest(normalize_dotted_name(text.strip()))
    try:
        name, low, high, scale_name = _split_range(text)
        scale = None if scale_name is None else SCALES[SCALES.index(scale_name)]
        return RangeRequest(name, (low, high), scale)
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not NAME[=LOW:HIGH[:SCALE]], as in lr=1e-4:1;"
            f" SCALE is one of {', '.join(SCALES)}"
        ) from None
    except Error as error:
        raise typer.BadParameter(str(error)) from None


def make_file_option(flag: str, help: str) -> object:
    return typer.Option(flag, metavar="FILE", readable=False, help=help)


def make_problem_option(default: str) -> object:
    return typer.Option(
        "--problem",
        parser=_parse_problem,
        metavar="PROBLEM",
        help=f"FILE.py:NAME, or one of {', '.join(PROBLEM_NAMES)}. The default is {default}.",
    )


RulesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="RULE...",
        help="FILE, FILE:NAME or a standard name, each with optional arguments, as in"
        " 'sgd(lr=0.01, momentum=0.9)'.",
    ),
]
ProblemOption = Annotated[str | None, make_problem_option("rosenbrock")]
TextOption = Annotated[
    Path | None, make_file_option("--text", "Train a character-level transformer on this text.")
]
StepsOption = Annotated[
    int | None, make_count_option("Updates per run. Each problem has a default.")
]
NoiseOption = Annotated[
    float, typer.Option(min=0, metavar="STD", help="Add normal noise to a surface's gradient.")
]
SeedOption = Annotated[int, make_count_option("The first seed.", 0, 2**32 - 1)]
JsonPathOption = Annotated[Path | None, make_file_option("--json", "Save the results.")]

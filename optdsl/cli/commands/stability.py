"""`optdsl stability`."""

__lazy_modules__ = ["optdsl.experiments.plots.stability", "optdsl.experiments.stability"]

import json
import math
from dataclasses import asdict
from typing import Annotated

import typer

from optdsl.api.optimizer import Optimizer
from optdsl.cli import output, output_files
from optdsl.cli.experiments.options import parse_param
from optdsl.cli.options import JsonOption, PlotOption, RuleArgument, SetOption, make_count_option
from optdsl.cli.rule_call import parse_rule_call
from optdsl.diagnostics.errors import Error
from optdsl.experiments.plots.stability import render_stability
from optdsl.experiments.search.ranges import ArgumentRange
from optdsl.experiments.search.trials import RangeRequest
from optdsl.experiments.stability import MAX_STABLE_RADIUS, StabilityStudy

_ROW_COUNT = 6
_EPSILON_NOTE = (
    "\nThese results depend on `eps`, and hold only while the terms beside it are much smaller."
    "\nAbove the largest rate, the weight may oscillate near the minimum without diverging."
)
_LIMIT_NOTE = "\nThis is the limit of a long run. For an earlier update, pass --step."

_ParamOption = Annotated[
    RangeRequest | None,
    typer.Option(
        "--param",
        parser=parse_param,
        metavar="NAME[=LOW:HIGH[:SCALE]]",
        help="The second argument to vary. The default is momentum, beta1 or beta.",
    ),
]


def run_stability(
    reference: RuleArgument,
    assignments: SetOption = None,
    request: _ParamOption = None,
    curvature: Annotated[
        float, typer.Option(metavar="NUMBER", help="The loss is curvature * param^2 / 2.")
    ] = 1,
    rate_name: Annotated[
        str, typer.Option("--rate", metavar="NAME", help="The argument that is the rate.")
    ] = "lr",
    step: Annotated[
        int | None, make_count_option("Earlier updates. The default is the limit.", 0, 2**31 - 1)
    ] = None,
    plot_path: PlotOption = None,
    is_json: JsonOption = False,
) -> None:
    """Show where a rule converges on a quadratic, and how fast."""
    if not 1e-12 <= curvature <= 1e12:
        message = f"expected a number from 1e-12 to 1e12, got {curvature}"
        raise typer.BadParameter(message, param_hint="--curvature")
    if plot_path:
        output_files.check_plot_path(plot_path)
    call = parse_rule_call(reference, assignments)
    if not isinstance(optimizer := call.build_instance(), Optimizer):
        raise Error(f"`{call.rule.name}` is a {call.rule.kind}; expected an optimizer")
    study = StabilityStudy(optimizer.hyperparameters, rate_name, curvature, step)
    request = request or RangeRequest("")
    study = study.select_argument(request.name, request.bounds, request.scale)
    rate = study.get_value(rate_name)
    radius = math.nan if rate is None else float(study.compute_radii(rate))
    summaries = study.summarize_rates()
    if study.value_range:
        summaries += study.summarize_rates(_list_round_values(study.value_range))
    if is_json:
        result = {"curvature": curvature, "radius": radius, "argument": study.name}
        document = json.dumps({**result, "rates": list(map(asdict, summaries))})
        # JSON has no infinity and no NaN.
        output.write_text(json.dumps(json.loads(document, parse_constant=lambda _: None)) + "\n")
    else:
        output.print_line((f"{call.title}, at curvature {curvature:g}", "bold"))
        if rate is not None:
            output.print_line(f"{rate_name} = {rate:g}: {_describe_radius(radius)}\n")
        header = [study.name or "", f"largest {rate_name}", f"best {rate_name}", "its radius"]
        rows = [
            ["given" if x.value is None else f"{x.value:g}"]
            + [_format_number(number) for number in (x.max_rate, x.best_rate, x.best_radius)]
            for x in summaries
        ]
        output.print_table([header, *rows], right_aligned=(1, 2, 3))
        if rate is not None and study.depends_on_epsilon(rate):
            output.print_line(_EPSILON_NOTE)
        if step is None and abs(radius - 1) <= MAX_STABLE_RADIUS - 1:
            output.print_line(_LIMIT_NOTE)
    if plot_path:
        image_format = output_files.get_image_format(plot_path)
        image = render_stability(study, summaries, call.title, image_format)
        output_files.write_file(plot_path, image)


def _list_round_values(value_range: ArgumentRange) -> list[float]:
    """Return evenly spaced values, with one significant digit if that keeps them apart."""
    low, *interior, high = value_range.list_values(_ROW_COUNT)
    rounded = sorted({float(f"{x:.1g}") for x in interior})
    is_distinct = len(rounded) == len(interior) and all(low < x < high for x in rounded)
    return [low, *(rounded if is_distinct else interior), high]


def _format_number(number: float) -> str:
    return "-" if math.isnan(number) else f"{number:.4g}" if number >= 1e-3 else f"{number:.3g}"


def _describe_radius(radius: float) -> str:
    if radius > MAX_STABLE_RADIUS:
        outcome = "a weight near the minimum moves away from it"
    elif radius >= 1 - 1e-9:
        outcome = "the error does not shrink exponentially"
    else:
        step_count = math.ceil(-1 / math.log10(max(radius, 0.1)))
        outcome = f"the error is 10 times smaller after {output.format_count(step_count, 'step')}"
    return f"the spectral radius is {radius:.6g}, so {outcome}"

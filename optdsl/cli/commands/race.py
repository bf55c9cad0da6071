"""`optdsl race`."""

from pathlib import Path
from typing import Annotated

import typer

from optdsl.cli import output, output_files
from optdsl.cli.experiments import options
from optdsl.cli.experiments.comparison import OutputPaths, build_entries, print_report
from optdsl.cli.options import SetOption, make_count_option
from optdsl.cli.rule_call import parse_rule_call
from optdsl.diagnostics.errors import Error
from optdsl.experiments.progress import show_progress
from optdsl.experiments.report import Report
from optdsl.experiments.search.race import SEARCH_SEED_COUNT, Sweep, race_entries

_SweepOption = Annotated[
    Sweep | None,
    typer.Option(
        parser=options.parse_sweep,
        metavar="NAME=LOW:HIGH[:COUNT]",
        help="Rank each rule at its best value in this range, as in lr=1e-4:1.",
    ),
]
_SeedsOption = Annotated[
    int | None, make_count_option("Runs per configuration: 1, or 3 in a sweep.", 1, 1000)
]
_PlotOption = Annotated[
    Path | None, options.make_file_option("--plot", "Save a plot as .png, .svg or animated .gif.")
]


def run_race(
    references: options.RulesArgument,
    problem_reference: options.ProblemOption = None,
    text_path: options.TextOption = None,
    steps: options.StepsOption = None,
    noise: options.NoiseOption = 0,
    sweep: _SweepOption = None,
    seeds: _SeedsOption = None,
    seed: options.SeedOption = 0,
    assignments: SetOption = None,
    plot_path: _PlotOption = None,
    json_path: options.JsonPathOption = None,
) -> None:
    """Run optimizers on one problem, and rank them."""
    problem_options = options.check_problem_options(problem_reference, text_path, noise)
    requests = [sweep.request] if sweep else []
    options.check_unassigned(requests, assignments, "--sweep")
    calls = [parse_rule_call(reference, assignments) for reference in references]
    paths = OutputPaths(plot_path, json_path)
    suffixes = (*output_files.IMAGE_SUFFIXES, output_files.ANIMATION_SUFFIX)
    paths.check_paths(suffixes, calls, problem_options.input_paths)
    entries, problem = build_entries(calls, requests), problem_options.load_problem(steps)
    seed_range = range(seed, seed + (seeds or (SEARCH_SEED_COUNT if sweep else 1)))
    with show_progress(output.create_console()) as on_trial:
        report = Report(race_entries(problem, entries, seed_range, sweep, on_trial))
    print_report(report)
    paths.save_report(report, problem_options)
    if report.best.status != "finished":
        raise Error("no rule finished the race")

"""`optdsl tune`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from optdsl.cli import output, output_files
from optdsl.cli.experiments import options
from optdsl.cli.experiments.comparison import OutputPaths, build_entries, print_report
from optdsl.cli.options import PlotOption, SetOption, make_count_option
from optdsl.cli.rule_call import parse_rule_call
from optdsl.diagnostics.errors import Error
from optdsl.experiments.progress import show_progress
from optdsl.experiments.report import Report
from optdsl.experiments.search.race import SEARCH_SEED_COUNT
from optdsl.experiments.search.trials import RangeRequest
from optdsl.experiments.search.tuning import DEFAULT_STORAGE, DEFAULT_TRIAL_COUNT, tune_entries

_ParamOption = Annotated[
    list[RangeRequest] | None,
    typer.Option(
        "--param",
        parser=options.parse_param,
        metavar="NAME[=LOW:HIGH[:SCALE]]",
        help="An argument to search, as in lr=1e-4:1, inner.beta1 or lr.warmup. May be repeated."
        " SCALE is log, linear or complement. The default is lr.",
    ),
]
_StorageOption = Annotated[
    str,
    typer.Option(metavar="URL", help="The database that resumes studies and that workers share."),
]


def run_tune(
    references: options.RulesArgument,
    requests: _ParamOption = None,
    trials: Annotated[int, make_count_option("The budget of each rule.")] = DEFAULT_TRIAL_COUNT,
    problem_reference: options.ProblemOption = None,
    text_path: options.TextOption = None,
    steps: options.StepsOption = None,
    noise: options.NoiseOption = 0,
    seeds: Annotated[int, make_count_option("Runs per trial.", 1, 1000)] = SEARCH_SEED_COUNT,
    seed: options.SeedOption = 0,
    assignments: SetOption = None,
    storage: _StorageOption = DEFAULT_STORAGE,
    plot_path: PlotOption = None,
    json_path: options.JsonPathOption = None,
) -> None:
    """Search the arguments of optimizers, and rank each at its best."""
    problem_options = options.check_problem_options(problem_reference, text_path, noise)
    requests = requests or [RangeRequest("lr")]
    options.check_unassigned(requests, assignments, "--param")
    calls = [parse_rule_call(reference, assignments) for reference in references]
    paths = OutputPaths(plot_path, json_path)
    paths.check_paths(output_files.IMAGE_SUFFIXES, calls, problem_options.input_paths)
    _check_database_is_no_output(storage, paths)
    entries, problem = build_entries(calls, requests), problem_options.load_problem(steps)
    seed_range = range(seed, seed + seeds)
    with show_progress(output.create_console()) as on_trial:
        ranking = tune_entries(problem, entries, seed_range, requests, trials, storage, on_trial)
    print_report(report := Report(ranking))
    if best_calls := [result.call for result in report if result.status == "finished"]:
        run_options = f"--steps {problem.step_count} --seeds {seeds} --seed {seed}".split()
        command = ["optdsl", "race", *best_calls, *problem_options.list_arguments(), *run_options]
        output.print_line(("\nTo repeat the best trials:\n", "bold"), shlex.join(command))
    paths.save_report(report, problem_options)
    if not best_calls:
        raise Error("no trial of any rule finished")


def _check_database_is_no_output(storage: str, paths: OutputPaths) -> None:
    scheme, _, location = storage.partition(":///")
    if scheme.startswith("sqlite"):
        database_path = Path(location.partition("?")[0]).resolve()
        for path in filter(None, (paths.plot_path, paths.json_path)):
            if path.resolve() == database_path:
                raise Error(f"`{path}` is the storage of this command; choose another file")

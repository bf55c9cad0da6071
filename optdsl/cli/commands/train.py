"""`optdsl train`."""

# This imports matplotlib, which is slow to load.
__lazy_modules__ = ["optdsl.experiments.plots.single_rule"]

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from optdsl.api.optimizer import Optimizer
from optdsl.cli import output, output_files
from optdsl.cli.experiments.options import TextOption, check_problem_options, make_problem_option
from optdsl.cli.options import PlotOption, RuleArgument, SetOption, format_title, make_count_option
from optdsl.cli.rule_reference import build_optimizer
from optdsl.diagnostics.errors import Error
from optdsl.experiments.plots.single_rule import render_training
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.smoothing import compute_trailing_mean
from optdsl.experiments.training import (
    TrainingResult,
    create_model,
    list_parameter_sizes,
    train_model,
)
from optdsl.trees.tree_spec import Tree

_DEFAULT_STEP_COUNT = 1000
_PROGRESS_LINE_COUNT = 5


def run_train(
    reference: RuleArgument,
    problem_reference: Annotated[str | None, make_problem_option("digits")] = None,
    steps: Annotated[
        int | None, make_count_option("The number of updates: the problem's, or else 1000.")
    ] = None,
    text_path: TextOption = None,
    seed: Annotated[
        int, make_count_option("For weights, batches and the rule's noise.", 0, 2**32 - 1)
    ] = 0,
    assignments: SetOption = None,
    plot: PlotOption = None,
) -> None:
    """Train a small network, or your own model, with an optimizer."""
    problem_options = check_problem_options(problem_reference, text_path, default="digits")
    defaults = {"seed": seed, "check_finite": True, "metrics": bool(plot)}
    optimizer = build_optimizer(reference, assignments, **defaults)
    if plot:
        output_files.check_plot_path(plot)
    problem = problem_options.load_problem(steps)
    step_count = steps or problem.checked.step_count or _DEFAULT_STEP_COUNT
    definition = problem.select_definition(optimizer)
    model = create_model(definition, seed)
    _print_setup(problem, model, optimizer)
    with _report_progress(step_count) as on_step:
        result = train_model(definition, model, optimizer, step_count, seed, on_step)
    # The plot is saved first, because `_print_result` raises for a diverged run.
    if plot:
        title = f"{problem.title}, trained with\n{format_title(reference, assignments)}"
        image_format = output_files.get_image_format(plot)
        image = render_training(title, result, problem.metric_name, image_format)
        output_files.write_file(plot, image)
    _print_result(result, problem)
    if text_path:
        output.print_line(("\nsample\n", "bold"), definition.generate_text(result.model, seed))


def _print_setup(problem: Problem, model: Tree, optimizer: Optimizer) -> None:
    definition, sizes = problem.checked.definition, list_parameter_sizes(model)
    problem.checked.find_model_adapter(model)
    counts = output.format_count(sum(sizes), "weight"), output.format_count(len(sizes), "tensor")
    name = getattr(definition, "architecture", problem.title)
    rows = [("rule", repr(optimizer)), ("model", f"{name}, {' in '.join(counts)}")]
    if description := getattr(definition, "description", None):
        rows.append(("data", str(description)))
    for name in problem.checked.list_inputs(optimizer):
        source = "the batch's loss" if name == "loss" else f"from `compute_{name}`"
        rows.append((f"input {name}", getattr(definition, f"{name}_description", source)))
    output.print_columns(rows)
    output.print_line()


@contextmanager
def _report_progress(step_count: int) -> Iterator[Callable[[Sequence[float]], None]]:
    """Yield a step callback that updates a bar on a terminal, and prints a few lines otherwise."""
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=output.create_console(),
        # A refresh thread would compete for the GIL while the optimizer is timed.
        auto_refresh=False,
        disable=not sys.stdout.isatty(),
    )
    task_id = progress.add_task("compiling", total=step_count)

    def report_step(losses: Sequence[float]) -> None:
        step, loss = len(losses), f"loss {compute_trailing_mean(losses):.4g}"
        if not progress.disable:
            refresh = step % 5 == 1
            progress.update(task_id, completed=step, description=f"{loss:11}", refresh=refresh)
        elif step * _PROGRESS_LINE_COUNT % step_count < _PROGRESS_LINE_COUNT:
            output.print_line(f"step {step:>{len(str(step_count))}}/{step_count}  {loss}")

    with progress:
        yield report_step


def _print_result(result: TrainingResult, problem: Problem) -> None:
    if result.error:
        raise Error(f"training diverged: {result.error}")
    if result.diverged:
        raise Error(
            f"training diverged: the loss is not finite after"
            f" {output.format_count(len(result.durations), 'update')}."
            " Try a smaller learning rate, or look for a division by zero in the rule"
        )
    initial_loss, final_loss = result.losses[0], compute_trailing_mean(result.losses)
    seconds = result.seconds_per_step
    timing = "needs two steps or more" if seconds is None else f"{seconds * 1e3:.3f} ms per step"
    accuracy = result.held_out_accuracy
    output.print_line()
    output.print_columns(
        [
            ("training loss", f"{final_loss:.4g}, from {initial_loss:.4g}"),
            (problem.metric_name, f"{result.held_out_loss:.4g}"),
            *([] if accuracy is None else [("held-out accuracy", f"{accuracy:.1%}")]),
            ("backend", str(result.backend)),
            ("optimizer time", timing),
        ]
    )
    if final_loss > initial_loss + abs(initial_loss):
        output.print_warning(
            "training is diverging: the loss has more than doubled. Try a smaller learning rate"
        )

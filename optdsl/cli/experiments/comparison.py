"""Build the entries of `race` and `tune`, and print and save their results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from optdsl.cli import output, output_files
from optdsl.cli.experiments.options import ProblemOptions
from optdsl.cli.rule_call import RuleCall
from optdsl.diagnostics.errors import Error
from optdsl.experiments.report import Report
from optdsl.experiments.search.trials import Entry, RangeRequest, instantiate_with_placeholders


def build_entries(calls: Sequence[RuleCall], requests: Sequence[RangeRequest]) -> list[Entry]:
    entries = []
    for call in calls:
        optimizer = instantiate_with_placeholders(call.rule, call.build_instance, requests)
        options = {x.name for x in call.assignments if hasattr(optimizer.options, x.name)}
        entries.append(Entry(call.text, optimizer, call.reference, call.explicit_names | options))
    return entries


@dataclass(frozen=True)
class OutputPaths:
    plot_path: Path | None
    json_path: Path | None

    def check_paths(
        self, plot_suffixes: tuple[str, ...], calls: Sequence[RuleCall], input_paths: Sequence[Path]
    ) -> None:
        plot_path, json_path = self.plot_path, self.json_path
        if plot_path:
            output_files.check_plot_path(plot_path, plot_suffixes)
        if json_path:
            rule_paths = [Path(call.rule.definition.module.source.name) for call in calls]
            output_files.check_output_path(json_path, [*rule_paths, *input_paths])
        if plot_path and json_path and plot_path.resolve() == json_path.resolve():
            raise Error(f"--plot and --json both name `{plot_path}`")

    def save_report(self, report: Report, problem: ProblemOptions) -> None:
        if self.json_path:
            document = {"problem": problem.reference, "noise": problem.noise, **report.to_dict()}
            text = json.dumps(document, allow_nan=False) + "\n"
            output_files.write_file(self.json_path, text.encode())
        if self.plot_path and report.has_plot:
            image = report.render_plot(output_files.get_image_format(self.plot_path))
            output_files.write_file(self.plot_path, image)


def print_report(report: Report) -> None:
    output.print_line((report.ranking.problem.title, "bold"), f"\n{report.format_conditions()}")
    for table in report.build_tables():
        output.print_line()
        output.print_table(table)

"""The progress bar and the report lines of a run. Only rank 0 prints."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from optdsl.api.optimizer import Optimizer
from optdsl.cli import output
from optdsl.integrations.lora.ranks import is_main_rank
from optdsl.integrations.lora.step import UpdateFault
from optdsl.integrations.lora.upstream import lm_callbacks


class TerminalReporter:
    """Prints the reports, and passes the losses on to the services of `report_to`."""

    def __init__(self, settings: SimpleNamespace, first_iteration: int) -> None:
        self._settings, self._is_enabled = settings, is_main_rank()
        self._callback = lm_callbacks.get_reporting_callbacks(
            settings.report_to if self._is_enabled else None,
            project_name=settings.project_name,
            log_dir=settings.adapter_path,
            config=vars(settings),
        )
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            console=output.create_console(),
            auto_refresh=False,
            speed_estimate_period=600,
            disable=not (self._is_enabled and sys.stdout.isatty()),
        )
        self._task = self._progress.add_task("", total=settings.iters, completed=first_iteration)

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        with self._progress:
            yield

    def report_iteration(self, iteration: int) -> None:
        self._progress.update(self._task, completed=iteration, refresh=True)

    def report_training_loss(self, report: dict[str, Any]) -> None:
        rate = f"  lr {report['learning_rate']:.3g}" if "learning_rate" in report else ""
        self._print_report(
            report["iteration"],
            f"train loss {report['train_loss']:.3f}{rate}  {report['tokens_per_second']:,.1f}"
            f" tokens/s  peak memory {decimal(int(report['peak_memory'] * 1e9))}",
        )
        if self._callback:
            self._callback.on_train_loss_report(report)

    def report_validation_loss(self, report: dict[str, Any]) -> None:
        text = f"validation loss {report['val_loss']:.3f}  {report['val_time']:.1f} s"
        self._print_report(report["iteration"], text)
        if self._callback:
            self._callback.on_val_loss_report(report)

    def report_update_fault(self, iteration: int, fault: UpdateFault) -> None:
        self._print_report(iteration, fault.value)

    def report_checkpoint(self, iteration: int) -> None:
        self._print_report(iteration, f"saved to {self._settings.adapter_path}")

    def _print_report(self, iteration: int, text: str) -> None:
        if self._is_enabled:
            line = f"iteration {iteration:>{len(str(self._settings.iters))}}  {text}"
            self._progress.console.print(output.escape_control_characters(line), soft_wrap=True)


def describe_optimizer(optimizer: Optimizer) -> str:
    text = re.sub(r"<function \S+ at 0x\w+>", "lr_schedule", repr(optimizer))
    # MLX's classes round the learning rate to float32, which would print with 17 digits.
    return re.sub(r"\d\.\d{12,}(e-\d+)?", lambda match: f"{float(match[0]):.7g}", text)


def describe_memory(estimate: Mapping[str, int]) -> str:
    parts = ", ".join(f"{purpose} {decimal(size)}" for purpose, size in estimate.items())
    return f"about {decimal(sum(estimate.values()))}: {parts}"

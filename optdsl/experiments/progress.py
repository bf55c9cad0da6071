"""A progress bar for the trials of a search, on a terminal or in a notebook."""

import html
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from optdsl.diagnostics.render import escape_unprintable
from optdsl.experiments.search.trials import ProgressCallback

if TYPE_CHECKING:
    from rich.console import Console


@contextmanager
def show_progress(console: "Console | None" = None) -> Iterator[ProgressCallback]:
    """Yield a callback that moves the bar. The bar is removed afterwards, and a pipe gets none."""
    ipython = sys.modules.get("IPython")
    if sys.stdout.isatty():
        with _show_terminal_bar(console) as update_bar:
            yield update_bar
    elif ipython and hasattr(ipython.get_ipython(), "kernel"):
        with _show_notebook_bar(ipython.display) as update_bar:
            yield update_bar
    else:
        yield lambda *_: None


@contextmanager
def _show_terminal_bar(console: "Console | None") -> Iterator[ProgressCallback]:
    from rich import progress

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        speed_estimate_period=3600,
    )
    task_id = bar.add_task("", total=None)
    is_first = True

    def update_bar(label: str, completed_count: int, total_count: int) -> None:
        nonlocal is_first
        # Trials that were resumed must not count towards the speed.
        update = bar.reset if is_first else bar.update
        update(
            task_id,
            description=escape_unprintable(label),
            completed=completed_count,
            total=total_count,
        )
        is_first = False

    with bar:
        yield update_bar


@contextmanager
def _show_notebook_bar(display: Any) -> Iterator[ProgressCallback]:
    """Unlike rich's bar, this needs no widget library."""
    handle = display.display(display.HTML(""), display_id=True)

    def update_bar(label: str, completed_count: int, total_count: int) -> None:
        bar = f'<progress value="{completed_count}" max="{total_count}"></progress>'
        handle.update(display.HTML(f"{bar} {completed_count}/{total_count} {html.escape(label)}"))

    try:
        yield update_bar
    finally:
        handle.update(display.HTML(""))

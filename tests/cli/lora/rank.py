"""One rank of `mlx.launch`. It runs several commands, to import mlx-lm only once."""

import os
import shlex
import signal
import sys
from pathlib import Path

from optdsl.cli.lora.display import TerminalReporter
from optdsl.cli.main import main
from tests.runtime.distributed.launch import join_group


def interrupt_last_rank(reporter, iteration):
    if rank == 1 and iteration == 2 and reporter._settings.adapter_path == "interrupted":
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    rank = join_group().rank()
    # The ranks share no files, as on separate machines.
    os.chdir(f"rank{rank}")
    report_iteration = TerminalReporter.report_iteration
    for command in sys.argv[1:]:
        is_resumed = "--resume" in command
        TerminalReporter.report_iteration = report_iteration if is_resumed else interrupt_last_rank
        try:
            main(["lora", "-c", "config.yaml", *shlex.split(command)])
        except SystemExit as exit_error:
            with Path("statuses").open("a") as file:
                print(exit_error.code, file=file)

"""Entry point of the `optdsl` command and of `python -m optdsl`."""

# The import runs inside `main`, so Ctrl-C during start-up prints no traceback.
__lazy_modules__ = ["optdsl.cli.main"]

import sys

from optdsl.cli.main import main as run_cli

_EXIT_INTERRUPTED = 130


def main() -> None:
    try:
        run_cli()
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)


if __name__ == "__main__":
    main()

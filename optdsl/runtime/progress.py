"""Tells a user at a terminal why a first step is slow."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NOTICE_DELAY_SECONDS = 2.0


@contextmanager
def announce_slow_compilation(rule_name: str) -> Iterator[None]:
    """Print one line to a terminal's standard error if the block is still running after a delay."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    notice = f"optdsl: compiling `{rule_name}`; later runs load its kernels from the cache"
    timer = threading.Timer(_NOTICE_DELAY_SECONDS, print, [notice], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()

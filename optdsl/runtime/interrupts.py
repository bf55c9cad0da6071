"""Keeps signal handlers, such as that for Ctrl-C, from running in the middle of a step."""

import _signal  # type: ignore[import-not-found]
import ctypes
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# The signals that programs handle to stop, to save a checkpoint or to time out.
_SIGNAL_NUMBERS = tuple(
    int(signal.Signals[f"SIG{name}"]) for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2")
)
_SIGACTION = ctypes.PyDLL(None).sigaction
_SignalAction = ctypes.c_int64 * 32
"""Room for a `struct sigaction`."""


class SignalDeferral:
    """Postpones handlers from `defer_handlers` to the end of the enclosing `run_atomically`.

    It is not a context manager, because a handler can raise on entry to a Python `__exit__`.
    """

    def __init__(self) -> None:
        self._is_active = False
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._pending_signals: list[tuple[int, FrameType | None]] = []

    def run_atomically[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """The caller holds the engine's lock."""
        was_active, was_deferred = self._is_active, bool(self._handlers)
        try:
            self._is_active = True
            return function(*arguments)
        finally:
            self._is_active = was_active
            if self._handlers and not was_deferred:
                self._restore_handlers()

    def defer_handlers(self) -> None:
        """Call this just before the first write, so that compilation stays interruptible."""
        # Python runs handlers only on the main thread.
        is_main_thread = threading.get_ident() == threading.main_thread().ident
        if self._is_active and is_main_thread and not self._handlers:
            # The wrappers in `signal` convert enums, which would double the cost of this.
            for number in _SIGNAL_NUMBERS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _replace_handler(number, self._record_signal)

    def _restore_handlers(self) -> None:
        handlers, self._handlers = self._handlers, {}
        pending_signals = self._pending_signals
        # SIGINT, whose handler raises by default, is restored last.
        for number in reversed(handlers):
            _replace_handler(number, handlers[number])
        while pending_signals:
            number, frame = pending_signals.pop(0)
            handlers[number](number, frame)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        self._pending_signals.append((number, frame))


def _replace_handler(number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
    """Replace only Python's handler. The C handler, which may be `faulthandler`'s, stays."""
    _SIGACTION(number, None, action := _SignalAction())
    _signal.signal(number, handler)
    _SIGACTION(number, action, None)

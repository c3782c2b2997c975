"""Turn a signal into a request to stop after the current update."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

STOPPING = [signal.SIGINT, signal.SIGTERM]
"""The signals that ask a run to save and stop."""
if hasattr(signal, "SIGUSR1"):  # Windows has neither
    STOPPING += [signal.SIGUSR1, signal.SIGUSR2]

_STDERR = 2
_SHOW_CURSOR = b"\x1b[?25h"
_SIGNAL_EXIT_BASE = 128  # a shell reports death by a signal as this plus the signal's number


class StopRequest:
    """A record of the stopping signals received, for a loop to look at when it can stop safely.

    A second Ctrl-C ends the process at once. `notify` is called with the number of each signal.
    """

    def __init__(self, notify: Callable[[int], None] | None = None) -> None:
        self.number = 0
        """The first signal received, or 0 while there has been none."""
        self.received: list[int] = []
        """All the signals received, in order."""
        self._notify = notify
        self._was_interrupted = False

    def handle(self, number: int, frame: FrameType | None) -> None:
        """Record a signal. This is the handler that `listening` installs."""
        if number == signal.SIGINT:
            if self._was_interrupted:
                _exit_at_once(number)
            self._was_interrupted = True
        if not self.number:
            self.number = number
        self.received.append(number)
        if self._notify:
            self._notify(number)

    @contextmanager
    def listening(self) -> Iterator[StopRequest]:
        """Handle the stopping signals inside the block, and then put the earlier handlers back.

        Only the main thread can set handlers, so in any other this does nothing.
        """
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        earlier_handlers = {}
        for number in STOPPING:
            earlier_handlers[number] = signal.signal(number, self.handle)
        try:
            yield self
        finally:
            for number, handler in earlier_handlers.items():
                if handler is None:  # it was not set from Python, and can't be put back
                    handler = signal.SIG_DFL
                signal.signal(number, handler)


def ignore_stopping_signals(worker: int = 0) -> None:
    """Ignore the stopping signals in a worker process. This fits a DataLoader's `worker_init_fn`.

    A signal to the whole process group must leave the workers alive to finish the update.
    """
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)


def _exit_at_once(signal_number: int) -> NoReturn:
    """End the process with no clean-up. Saves are atomic, so it is safe in the middle of one."""
    if os.isatty(_STDERR):
        os.write(_STDERR, _SHOW_CURSOR)  # the progress bar hides it
    os.write(_STDERR, b"\n")
    os._exit(_SIGNAL_EXIT_BASE + signal_number)

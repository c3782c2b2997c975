"""Turn a signal into a request to stop after the current update."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOPPING = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


class StopRequest:
    """`number` is the first signal received, or 0."""

    def __init__(self, notify: Callable[[int], None] | None = None) -> None:
        self.number = 0
        self.received: list[int] = []
        self._notify = notify
        self._interrupted = False

    def handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                # Saves are atomic, so leaving in the middle of one is safe.
                os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"\n")
                os._exit(128 + number)
            self._interrupted = True
        self.number = self.number or number
        self.received.append(number)
        if self._notify:
            self._notify(number)

    @contextmanager
    def listening(self) -> Iterator[StopRequest]:
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        before = {number: signal.signal(number, self.handle) for number in STOPPING}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ignore_stopping_signals(worker: int = 0) -> None:
    """For helper processes: a signal to the whole group must leave them to finish the update."""
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)

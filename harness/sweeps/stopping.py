"""A signal to any process of a sweep stops all of its jobs, each after saving a checkpoint."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.system.process import show_messages
from harness.system.signals import STOPPING, StopRequest

_POLL_SECONDS = 0.1
_PREEMPTION_WAIT_SECONDS = 600

_stop_requests: dict[str, StopRequest] = {}
"""This process's stop request for each sweep that it works for, by the sweep's id."""


class _Interrupted(BaseException):
    """This leaves a launcher's loop, which would catch an Exception and start the next job."""


@dataclass(frozen=True)
class SignalRelay:
    """Passes a stopping signal among the processes of a sweep, through a marker file."""

    marker: Path
    """The file that holds the signal's number, once there is one."""
    sweep_id: str
    parent_pid: int | None
    """The launching process, if jobs run in it or in its children. None if they run elsewhere."""

    def marked_signal(self) -> int:
        """Return the number of the signal that some process has reported, or 0."""
        try:
            return int(self.marker.read_text("ascii"))
        except (OSError, ValueError):
            return 0

    @contextmanager
    def around_sweep(self) -> Iterator[StopRequest]:
        """In the launching process, listen for signals while the jobs run."""
        self.marker.unlink(missing_ok=True)
        stop = StopRequest(self._mark)
        _stop_requests[self.sweep_id] = stop
        try:
            if self.parent_pid is None:  # the cluster signals its jobs itself
                yield stop
            else:
                with stop.listening(), suppress(_Interrupted):
                    yield stop
        finally:
            del _stop_requests[self.sweep_id]

    @contextmanager
    def around_job(self) -> Iterator[StopRequest]:
        """In the process that trains a job, provide the stop request that the job must obey."""
        if self.parent_pid is None:
            show_messages()
            with StopRequest().listening() as stop:
                yield stop
            _raise_again(stop.received)
            return
        if self.sweep_id not in _stop_requests:
            self._set_up_worker()
        stop = _stop_requests[self.sweep_id]
        stop.number = stop.number or self.marked_signal()
        yield stop
        if stop.number and self.parent_pid == os.getpid():
            raise _Interrupted

    def _set_up_worker(self) -> None:
        """Prepare a child process for its first job. It listens for the rest of its life."""
        show_messages()
        stop = StopRequest(self._mark)
        _stop_requests[self.sweep_id] = stop
        for number in STOPPING:
            signal.signal(number, stop.handle)
        threading.Thread(target=self._watch_parent, args=[stop], daemon=True).start()

    def _watch_parent(self, stop: StopRequest) -> None:
        # joblib's workers would outlive a killed parent, and go on taking jobs from its queue.
        while os.getppid() == self.parent_pid:
            stop.number = stop.number or self.marked_signal()
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    def _mark(self, number: int) -> None:
        with suppress(OSError):
            self.marker.write_text(str(number), "ascii")


def _raise_again(received: list[int]) -> None:
    """Now that the checkpoint is saved, let submitit requeue the job, or let the process end.

    A preempted job gets SIGTERM, which submitit passes over, and then the signal to requeue or
    SIGKILL. To return in between would tell SLURM that the job is complete.
    """
    for number in received:
        signal.raise_signal(number)
    if signal.SIGTERM in received and "SUBMITIT_FOLDER" in os.environ:
        time.sleep(_PREEMPTION_WAIT_SECONDS)

"""One job of a sweep, wherever a launcher runs it."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig

from harness.config.plan import Plan
from harness.errors import describe_error
from harness.report.rows import objective
from harness.run.context import Pause, RunContext
from harness.run.start import train
from harness.store.folder import FolderInUse, locked
from harness.store.schema import Config, Result
from harness.store.sweep import SweepFolder
from harness.sweeps.crew import Crew
from harness.sweeps.prefixes import through_forks
from harness.system.files import as_write_error
from harness.system.process import free_memory, show_messages
from harness.system.signals import STOPPING, StopRequest

log = logging.getLogger(__name__)

_SMALL_JOB_SECONDS, _GRACE_SECONDS = 1, 600

_stops: dict[str, StopRequest] = {}
"""This process's stop request for each sweep it works for."""


class Interrupted(BaseException):
    """Leaves Hydra's launcher, which would catch an Exception and start the next job."""


@dataclass(frozen=True)
class Order:
    """What one job is to do. It lies in a file, so that no job is sent all the others'."""

    config: Config
    forks: Sequence[int] = ()
    pause: int | None = None
    """Where a round of halving ends."""
    is_scored: bool = False
    """Whether to evaluate there."""


@dataclass(frozen=True)
class Jobs:
    """Runs a sweep's jobs by folder name. Launchers send it to other processes and machines."""

    sweep: SweepFolder
    cwd: str
    token: str
    """Names this launch of the sweep."""
    parent: int | None
    """The launching process, if jobs run in it or in its children."""
    crew: Crew | None
    """The other ranks, which train each job too."""

    def __call__(self, composed: object) -> Result:
        """Train one job, unless it is over. Its failure is written in its folder, never raised."""
        name = Path(HydraConfig.get().runtime.output_dir).name
        folder = self.sweep.run(name)
        result = folder.result()
        if result.over:
            return result
        began = time.monotonic()
        with self._stop_request() as stop:
            if stop.number:
                return result
            try:
                # First, so that a job that kills its worker can be told from one that never began.
                with locked(folder.path):
                    folder.write_result(
                        replace(result, status="stopped", error=None, pruned=None, signal=0)
                    )
                launch = replace(folder.launch(), cwd=self.cwd)
                order = Order(**yaml.load(self._order_file(name).read_bytes(), yaml.CSafeLoader))
                plan = Plan(order.config, set_by_user=launch.chosen)
                with self._slot() as slot:
                    host = self._host(order, stop, slot)
                    if self.crew:
                        self.crew.announce(order.config, folder.path, launch, host.pause)
                    result, _ = train(plan, folder.path, launch, host)
                if result.signal and not stop.number:  # it came to another rank
                    stop.handle(result.signal, None)
            except FolderInUse as error:
                log.warning("%s", error)
                return result
            except Exception as error:
                if folder.exists():  # it may have failed before training
                    folder.write_failure(folder.result(), error)
                result = replace(folder.result(), status="failed", error=describe_error(error))
            print(f"{name}: {_outcome(result)}", flush=True)
        if time.monotonic() - began > _SMALL_JOB_SECONDS:
            free_memory()  # an engine refers to itself, so its model would outlive it
        return result

    def give(self, name: str, order: Order) -> None:
        with as_write_error(file := self._order_file(name)):
            file.write_text(
                yaml.dump(vars(order), Dumper=yaml.CSafeDumper, sort_keys=False), "utf-8"
            )

    def _order_file(self, name: str) -> Path:
        return self.sweep.scratch / f"{name}.yaml"

    @contextmanager
    def supervised(self) -> Iterator[StopRequest]:
        """In the launching process: pass a signal on to the jobs."""
        self.sweep.stop_marker.unlink(missing_ok=True)
        stop = _stops[self.token] = StopRequest(self._tell_others)
        try:
            if self.parent is None:
                yield stop
            else:
                with stop.listening():
                    yield stop
        finally:
            del _stops[self.token]

    def signalled(self) -> int:
        with suppress(OSError, ValueError):
            return int(self.sweep.stop_marker.read_text("ascii"))
        return 0

    def _host(self, order: Order, stop: StopRequest, slot: int) -> RunContext:
        scratch, steps = self.sweep.scratch, list(order.forks)
        if order.pause and steps and steps[-1] >= order.pause:  # siblings pause at one state
            steps = [*(step for step in steps if step < order.pause), order.pause]
        return RunContext(
            stop=stop,
            slot=slot,
            scratch=scratch,
            quiet=self.parent not in (None, os.getpid()),  # side by side, their bars would collide
            fork_steps=partial(through_forks, steps=steps, scratch=scratch) if steps else None,
            pause=Pause(order.pause, order.is_scored) if order.pause else None,
        )

    @contextmanager
    def _slot(self) -> Iterator[int]:
        """The lowest number that no running job on this machine has, which decides the GPU."""
        from filelock import FileLock, Timeout

        for slot in count():
            claim = FileLock(self.sweep.scratch / f"{socket.gethostname()}-{slot}.lock", timeout=0)
            with suppress(Timeout):
                claim.acquire()
                break
        try:
            yield slot
        finally:
            claim.release()

    @contextmanager
    def _stop_request(self) -> Iterator[StopRequest]:
        if self.parent is None:
            show_messages()
            with StopRequest().listening() as stop:
                yield stop
            _pass_on(stop.received)
            return
        if self.token not in _stops:
            self._become_worker()
        stop = _stops[self.token]
        stop.number = stop.number or self.signalled()
        yield stop
        if stop.number and self.parent == os.getpid():
            raise Interrupted

    def _become_worker(self) -> None:
        show_messages()
        stop = _stops[self.token] = StopRequest(self._tell_others)
        for number in STOPPING:
            signal.signal(number, stop.handle)

        def watch() -> None:
            # joblib's workers would outlive a killed parent, and go on taking jobs from its queue.
            while os.getppid() == self.parent:
                stop.number = stop.number or self.signalled()
                time.sleep(0.1)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def _tell_others(self, number: int) -> None:
        with suppress(OSError):
            self.sweep.stop_marker.write_text(str(number), "ascii")


def _pass_on(received: list[int]) -> None:
    """The state is saved: now let submitit requeue the job, or let the process end.

    A preempted job gets SIGTERM, which submitit passes over, and then the signal to requeue or
    SIGKILL. To return in between would tell SLURM that the job is complete.
    """
    for number in received:
        signal.raise_signal(number)
    if signal.SIGTERM in received and "SUBMITIT_FOLDER" in os.environ:
        time.sleep(_GRACE_SECONDS)


def _outcome(result: Result) -> str:
    if result.status == "finished":
        return f"{(result.monitor or '').partition(':')[0]} {objective(result):.4f}"
    return f"{result.status}: {result.error}" if result.error else f"stopped at step {result.step}"
